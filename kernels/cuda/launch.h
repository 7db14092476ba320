#ifndef KERNELS_CUDA_LAUNCH_H_
#define KERNELS_CUDA_LAUNCH_H_

#include <cuda_runtime_api.h>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "kernels/cuda/plan/schedule.h"

namespace normd::internal {

// Enqueues a schedule's launches. The buffers and workspace are not checked.
absl::Status Launch(const Schedule& schedule, const Buffers& buffers, void* workspace,
                    cudaStream_t stream);

// `what` is the call that returned `error`.
inline absl::Status ToStatus(cudaError_t error, const char* what) {
  if (error == cudaSuccess) return absl::OkStatus();
  const auto code = error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                                       : absl::StatusCode::kInternal;
  return {code, absl::StrCat(what, ": ", cudaGetErrorString(error))};
}

}  // namespace normd::internal

#define NORMD_CUDA(call) NORMD_RETURN_IF_ERROR(::normd::internal::ToStatus((call), #call))

#endif  // KERNELS_CUDA_LAUNCH_H_
