#include <chrono>
#include <thread>

#include "kernels/cuda/launch.h"
#include "normd/kernels/cuda.h"
#include "normd/kernels/status.h"
#include "server/device/device.h"

namespace normd::device {
namespace {

using internal::ToStatus;
using StreamHandle = std::unique_ptr<CUstream_st, cudaError_t (*)(cudaStream_t)>;

struct CudaKernel : Kernel {
  explicit CudaKernel(cuda::Plan from) : plan(std::move(from)) {
    workspace_bytes = plan.workspace_bytes();
    table_bytes = plan.tier() == cuda::Tier::kSmall ? cuda::Plan::table_entry_bytes() : 0;
  }
  cuda::Plan plan;
};

const cuda::Plan& PlanOf(const Launch& launch) {
  return static_cast<const CudaKernel*>(launch.kernel)->plan;
}

class CudaStream : public Stream {
 public:
  CudaStream(int index, StreamHandle stream) : index_(index), stream_(std::move(stream)) {}

  absl::Status Run(const Batch& batch) override {
    NORMD_CUDA(cudaSetDevice(index_));
    const auto in_table = [&](const Launch& launch) {
      return batch.table.bytes > 0 && launch.kernel->table_bytes > 0;
    };
    int entries = 0;
    for (const Launch& launch : batch.launches) {
      if (!in_table(launch)) continue;
      char* entry = batch.table.host + entries++ * cuda::Plan::table_entry_bytes();
      NORMD_RETURN_IF_ERROR(
          PlanOf(launch).WriteTableEntry(launch.buffers, launch.workspace, entry));
    }
    cudaStream_t stream = stream_.get();
    NORMD_CUDA(cudaMemcpyAsync(batch.in.device, batch.in.host, batch.in.bytes,
                               cudaMemcpyHostToDevice, stream));
    for (const Mirror& gaps : batch.zeroed)
      NORMD_CUDA(cudaMemsetAsync(gaps.device, 0, gaps.bytes, stream));
    NORMD_RETURN_IF_ERROR(cuda::Plan::LaunchTable(batch.table.device, entries, stream));
    for (const Launch& launch : batch.launches) {
      if (!in_table(launch))
        NORMD_RETURN_IF_ERROR(PlanOf(launch).Launch(launch.buffers, launch.workspace, stream));
    }
    for (const Mirror& out : batch.out) {
      NORMD_CUDA(cudaMemcpyAsync(out.host, out.device, out.bytes, cudaMemcpyDeviceToHost, stream));
    }
    return Await();
  }

 private:
  // Polls: a blocking wait wakes late, and host callbacks never run once the
  // context has failed. Past the time of a small batch it naps between polls.
  absl::Status Await() const {
    const auto patience = std::chrono::steady_clock::now() + std::chrono::microseconds(300);
    while (true) {
      const cudaError_t state = cudaStreamQuery(stream_.get());
      if (state != cudaErrorNotReady) return ToStatus(state, "the stream");
      if (std::chrono::steady_clock::now() > patience)
        std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
  }

  const int index_;
  const StreamHandle stream_;
};

class CudaDevice : public Device {
 public:
  CudaDevice(int index, const cuda::DeviceInfo& info) : index_(index), info_(info) {}

  absl::StatusOr<std::unique_ptr<Kernel>> Plan(const Problem& problem) const override {
    NORMD_ASSIGN_OR_RETURN(cuda::Plan plan, cuda::Plan::Create(problem, info_));
    return std::make_unique<CudaKernel>(std::move(plan));
  }

  absl::StatusOr<std::unique_ptr<Stream>> NewStream(bool urgent) override {
    NORMD_CUDA(cudaSetDevice(index_));
    int lowest = 0;
    int highest = 0;
    NORMD_CUDA(cudaDeviceGetStreamPriorityRange(&lowest, &highest));
    cudaStream_t stream = nullptr;
    NORMD_CUDA(
        cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, urgent ? highest : lowest));
    return std::make_unique<CudaStream>(index_, StreamHandle(stream, cudaStreamDestroy));
  }

 private:
  const int index_;
  const cuda::DeviceInfo info_;
};

}  // namespace

absl::StatusOr<int> CountGpus() {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0)
    return absl::NotFoundError("there is no NVIDIA driver");
  int count = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&count); error != cudaSuccess) {
    return absl::NotFoundError(cudaGetErrorString(error));
  }
  return count;
}

absl::StatusOr<std::unique_ptr<Device>> OpenGpu(int index, const DeviceOptions& options) {
  NORMD_ASSIGN_OR_RETURN(const int count, CountGpus());
  if (index >= count)
    return absl::NotFoundError(
        absl::StrCat("this machine has ", count, count == 1 ? " GPU" : " GPUs"));
  NORMD_CUDA(cudaSetDevice(index));
  cudaDeviceProp properties{};
  NORMD_CUDA(cudaGetDeviceProperties(&properties, index));
  const absl::StatusOr<cuda::DeviceInfo> info = cuda::Initialize();
  if (!info.ok()) {
    return absl::FailedPreconditionError(
        absl::StrCat("the kernels do not load on compute ", properties.major, ".", properties.minor,
                     "; build with NORMD_CUDA_ARCHS=release (", info.status().message(), ")"));
  }
  auto device = std::make_unique<CudaDevice>(index, *info);
  device->name = absl::StrCat("cuda:", index);
  device->description = properties.name;
  void* memory = nullptr;
  NORMD_RETURN_IF_ERROR(
      ToStatus(cudaMalloc(&memory, options.device_bytes), "allocating --device-memory"));
  device->device_pool =
      std::make_shared<Pool>(Block(static_cast<char*>(memory), cudaFree), options.device_bytes);
  NORMD_RETURN_IF_ERROR(
      ToStatus(cudaMallocHost(&memory, options.host_bytes), "pinning --host-memory"));
  device->host_pool =
      std::make_shared<Pool>(Block(static_cast<char*>(memory), cudaFreeHost), options.host_bytes);
  return device;
}

}  // namespace normd::device
