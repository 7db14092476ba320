#ifndef KERNELS_C_DEVICE_GUARD_H_
#define KERNELS_C_DEVICE_GUARD_H_

#include "normd/kernels/cuda_status.h"

namespace normd::internal {

// Returns body(), which runs with `device` current. The caller's device is current again after it.
template <typename Body>
auto OnDevice(int device, const Body& body) -> decltype(body()) {
  int previous = 0;
  NORMD_CUDA(cudaGetDevice(&previous));
  if (previous == device) return body();
  NORMD_CUDA(cudaSetDevice(device));
  auto result = body();
  NORMD_CUDA(cudaSetDevice(previous));
  return result;
}

}  // namespace normd::internal

#endif  // KERNELS_C_DEVICE_GUARD_H_
