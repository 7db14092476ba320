// Applies the activations of op/activations.h to a packet.

#ifndef KERNELS_CUDA_ACTIVATION_CUH_
#define KERNELS_CUDA_ACTIVATION_CUH_

#include "kernels/cuda/arch.cuh"
#include "kernels/cuda/operation.h"
#include "kernels/op/activations.h"

namespace normd::internal {

template <typename Function, int kElements>
NORMD_DEVICE void Activate(Function function, const Operation& op, float (&z)[kElements]) {
#pragma unroll
  for (float& value : z) value = function.Value(FastMath(), value, op.alpha);
}

template <int kElements>
NORMD_DEVICE void Activate(const Operation& op, float (&z)[kElements]) {
  WithActivation(op.activation, [&](auto function) { Activate(function, op, z); });
}

// Turns dy into the gradient at the activation's input z.
template <typename Function, int kElements>
NORMD_DEVICE void ActivationGradient(Function function, const Operation& op,
                                     const float (&z)[kElements], float (&dy)[kElements]) {
#pragma unroll
  for (int j = 0; j < kElements; ++j) dy[j] = function.Gradient(FastMath(), z[j], dy[j], op.alpha);
}

template <int kElements>
NORMD_DEVICE void ActivationGradient(const Operation& op, const float (&z)[kElements],
                                     float (&dy)[kElements]) {
  WithActivation(op.activation, [&](auto function) { ActivationGradient(function, op, z, dy); });
}

}  // namespace normd::internal

#endif  // KERNELS_CUDA_ACTIVATION_CUH_
