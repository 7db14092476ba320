#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "normd/kernels/cpu.h"
#include "normd/kernels/status.h"
#include "server/base/cores.h"
#include "server/device/device.h"

namespace normd::device {
namespace {

struct CpuKernel : Kernel {
  explicit CpuKernel(Problem from) : problem(std::move(from)) {
    workspace_bytes = cpu::WorkspaceBytes(problem);
  }
  std::unique_ptr<Kernel> WithMomentum(double momentum) const override {
    return std::make_unique<CpuKernel>(problem.WithMomentum(momentum));
  }
  std::string Describe() const override { return "cpu"; }

  Problem problem;
};

void Copy(const char* from, char* to, size_t bytes) {
  if (from != to) std::copy_n(from, bytes, to);
}

class CpuStream : public Stream {
 public:
  explicit CpuStream(int threads) : threads_(threads) {}

  absl::Status Run(const Batch& batch) override {
    for (const Mirror& in : batch.in) Copy(in.host, in.device, in.bytes);
    for (const Mirror& gaps : batch.zeroed) std::fill_n(gaps.device, gaps.bytes, 0);
    bool any = batch.launches.empty();
    for (const Launch& launch : batch.launches) {
      const Problem& problem = static_cast<const CpuKernel*>(launch.kernel)->problem;
      *launch.failure =
          cpu::RunUnlessStopped(problem, launch.buffers, launch.workspace, threads_, *launch.stop);
      any |= launch.failure->ok();
    }
    for (const Mirror& out : batch.out) Copy(out.device, out.host, any ? out.bytes : 0);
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

  absl::StatusOr<Block> Allocate(size_t bytes) override {
    void* memory = std::aligned_alloc(Pool::kAlignment, Pool::Padded(bytes + 1));
    if (memory == nullptr)
      return absl::ResourceExhaustedError(absl::StrCat("cpu has no room for ", bytes, " bytes"));
    return Block(static_cast<char*>(memory), std::free);
  }

 private:
  const int threads_;
};

// The machine's memory, or the container's if that is less.
size_t UsableBytes() {
  size_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const char* path :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (size_t limit = 0; std::ifstream(path) >> limit) bytes = std::min(bytes, limit);
  }
  return bytes;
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
  device->total_bytes = UsableBytes();
  device->description = absl::StrCat("CPU, ", threads, threads == 1 ? " thread" : " threads");
  device->host_pool = std::make_shared<Pool>(
      Block(static_cast<char*>(memory), [bytes](char* start) { munmap(start, bytes); }), bytes);
  return device;
}

}  // namespace normd::device
