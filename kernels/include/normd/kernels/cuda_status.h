// Turns the CUDA runtime's errors into statuses.

#ifndef NORMD_KERNELS_CUDA_STATUS_H_
#define NORMD_KERNELS_CUDA_STATUS_H_

#include <cuda_runtime_api.h>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "normd/kernels/status.h"

namespace normd::cuda {

// `what` is the call that returned `error`.
inline absl::Status ToStatus(cudaError_t error, const char* what) {
  if (error == cudaSuccess) return absl::OkStatus();
  const auto code = error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                                       : absl::StatusCode::kInternal;
  return {code, absl::StrCat(what, ": ", cudaGetErrorString(error))};
}

}  // namespace normd::cuda

#define NORMD_CUDA(call) NORMD_RETURN_IF_ERROR(::normd::cuda::ToStatus((call), #call))

#endif  // NORMD_KERNELS_CUDA_STATUS_H_
