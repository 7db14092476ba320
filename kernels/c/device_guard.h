#ifndef KERNELS_C_DEVICE_GUARD_H_
#define KERNELS_C_DEVICE_GUARD_H_

#include "kernels/cuda/context.h"
#include "normd/kernels/cuda_status.h"

namespace normd::internal {

// Returns body(), which runs with `device` current. The caller's context is current again after it.
// A new thread has none, and setting its device back to 0 would make one on that GPU.
template <typename Body>
auto OnDevice(int device, const Body& body) -> decltype(body()) {
  int previous = 0;
  NORMD_CUDA(cudaGetDevice(&previous));
  static auto* const get_context = NORMD_DRIVER(cuCtxGetCurrent, 12000);
  static auto* const set_context = NORMD_DRIVER(cuCtxSetCurrent, 12000);
  CUcontext context = nullptr;
  get_context(&context);
  if (context != nullptr && previous == device) return body();
  NORMD_CUDA(cudaSetDevice(device));
  auto result = body();
  set_context(context);
  return result;
}

}  // namespace normd::internal

#endif  // KERNELS_C_DEVICE_GUARD_H_
