// Turns run-time choices into template arguments, to find a kernel.

#ifndef KERNELS_CUDA_PICK_H_
#define KERNELS_CUDA_PICK_H_

#include <type_traits>

#include "kernels/cuda/limits.h"

namespace normd::internal {

// Returns pick(constant) for the one of kValues that equals `value`, and otherwise null.
template <auto... kValues, typename Value, typename Pick>
const void* PickAmong(Value value, const Pick& pick) {
  const void* kernel = nullptr;
  ((value == kValues ? kernel = pick(std::integral_constant<Value, kValues>()) : nullptr), ...);
  return kernel;
}

template <typename Pick>
const void* PickBool(bool value, const Pick& pick) {
  return PickAmong<false, true>(value, pick);
}

template <Types... kTypes, typename Pick>
const void* PickAmongTypes(Types types, const Pick& pick) {
#ifdef NORMD_FEW_KERNELS
  return PickAmong<Types::kBFloat16>(types, pick);
#else
  return PickAmong<kTypes...>(types, pick);
#endif
}

// Every family is built for these. Only forward tiles have kernels of their own for int8.
template <typename Pick>
const void* PickTypes(Types types, const Pick& pick) {
  return PickAmongTypes<Types::kFloat32, Types::kFloat16, Types::kBFloat16, Types::kMixed>(types,
                                                                                           pick);
}

// The form in which cudaLaunchKernel takes a kernel.
template <typename... Args>
const void* EntryPoint(void (*kernel)(Args...)) {
  return reinterpret_cast<const void*>(kernel);
}

}  // namespace normd::internal

#endif  // KERNELS_CUDA_PICK_H_
