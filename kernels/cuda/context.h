// What only the driver knows of contexts. Its functions are looked up, so that nothing links to it.

#ifndef KERNELS_CUDA_CONTEXT_H_
#define KERNELS_CUDA_CONTEXT_H_

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <optional>

namespace normd::internal {

// Gives null if the driver lacks the function as that version of CUDA had it.
template <typename Function>
Function* DriverFunction(const char* name, unsigned version) {
  void* function = nullptr;
  // The caller's own next check must not find this error.
  if (cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableDefault) != cudaSuccess)
    cudaGetLastError();
  return reinterpret_cast<Function*>(function);
}

#define NORMD_DRIVER(name, version) \
  ::normd::internal::DriverFunction<decltype(name)>(#name, version)

// The multiprocessors of the stream's green context. It is empty for any other stream.
inline std::optional<int> GreenContextSize(cudaStream_t stream) {
  static auto* const get_context = NORMD_DRIVER(cuStreamGetGreenCtx, 12040);
  static auto* const get_resource = NORMD_DRIVER(cuGreenCtxGetDevResource, 12040);
  CUgreenCtx context = nullptr;
  if (get_context == nullptr || get_context(stream, &context) != CUDA_SUCCESS || context == nullptr)
    return std::nullopt;
  CUdevResource resource{};
  get_resource(context, &resource, CU_DEV_RESOURCE_TYPE_SM);
  return resource.sm.smCount;
}

}  // namespace normd::internal

#endif  // KERNELS_CUDA_CONTEXT_H_
