#include <sched.h>
#include <sys/mman.h>

#include <cstring>

#include "normd/kernels/cpu.h"
#include "normd/kernels/status.h"
#include "server/device/device.h"

namespace normd::device {
namespace {

struct CpuKernel : Kernel {
  explicit CpuKernel(Problem from) : problem(std::move(from)) {
    workspace_bytes = cpu::WorkspaceBytes(problem);
  }
  Problem problem;
};

class CpuStream : public Stream {
 public:
  explicit CpuStream(int threads) : threads_(threads) {}

  absl::Status Run(const Batch& batch) override {
    for (const Mirror& gaps : batch.zeroed) std::memset(gaps.host, 0, gaps.bytes);
    for (const Launch& launch : batch.launches) {
      const Problem& problem = static_cast<const CpuKernel*>(launch.kernel)->problem;
      NORMD_RETURN_IF_ERROR(cpu::Run(problem, launch.buffers, launch.workspace, threads_));
    }
    return absl::OkStatus();
  }

 private:
  const int threads_;
};

class CpuDevice : public Device {
 public:
  explicit CpuDevice(int threads) : threads_(threads) {}

  absl::StatusOr<std::unique_ptr<Kernel>> Plan(const Problem& problem) const override {
    return std::make_unique<CpuKernel>(problem);
  }

  absl::StatusOr<std::unique_ptr<Stream>> NewStream(bool urgent) override {
    return std::make_unique<CpuStream>(urgent ? 1 : threads_);
  }

 private:
  const int threads_;
};

int UsableCores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> OpenCpu(const DeviceOptions& options) {
  // Pages cost nothing until a request first touches them.
  const size_t bytes = options.host_bytes;
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) {
    return absl::ResourceExhaustedError(
        absl::StrCat("cannot reserve ", bytes, " bytes for --host-memory"));
  }
  const int threads = options.cpu_threads > 0 ? options.cpu_threads : UsableCores();
  auto device = std::make_unique<CpuDevice>(threads);
  device->name = "cpu";
  device->description = absl::StrCat("CPU, ", threads, threads == 1 ? " thread" : " threads");
  device->host_pool = std::make_shared<Pool>(
      Block(static_cast<char*>(memory), [bytes](char* start) { munmap(start, bytes); }), bytes);
  return device;
}

}  // namespace normd::device
