#ifndef SERVER_DEVICE_CUDA_STREAM_H_
#define SERVER_DEVICE_CUDA_STREAM_H_

#include <cuda_runtime_api.h>

#include "normd/kernels/cuda.h"
#include "server/device/device.h"

namespace normd::device {

using StreamHandle = std::unique_ptr<CUstream_st, cudaError_t (*)(cudaStream_t)>;

struct CudaKernel : Kernel {
  explicit CudaKernel(cuda::Plan from) : plan(std::move(from)) {
    workspace_bytes = plan.workspace_bytes();
    table_bytes = plan.tier() == cuda::Tier::kSmall ? cuda::Plan::table_entry_bytes() : 0;
  }
  std::unique_ptr<Kernel> WithMomentum(double momentum) const override {
    return std::make_unique<CudaKernel>(plan.WithMomentum(momentum));
  }
  std::string Describe() const override { return plan.Describe(); }

  cuda::Plan plan;
};

// On the current device.
absl::StatusOr<StreamHandle> OpenStream(bool urgent);

// Kernels can reach the memory of `staging`.
absl::StatusOr<std::unique_ptr<Stream>> NewCudaStream(int index, bool urgent,
                                                      std::shared_ptr<const Pool> staging);

// (const uint4* from, uint4* to, unsigned count), a thread for each.
const void* CopyKernel();

}  // namespace normd::device

#endif  // SERVER_DEVICE_CUDA_STREAM_H_
