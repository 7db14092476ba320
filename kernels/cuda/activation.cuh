// Applies the activations of op/activations.h to a packet.

#ifndef KERNELS_CUDA_ACTIVATION_CUH_
#define KERNELS_CUDA_ACTIVATION_CUH_

#include "kernels/cuda/arch.cuh"
#include "kernels/cuda/operation.h"
#include "kernels/op/activations.h"

namespace normd::internal {

template <int kElements>
NORMD_DEVICE void Activate(const Operation& op, float (&z)[kElements]) {
  WithActivation(op.activation, [&](auto function) {
#pragma unroll
    for (float& value : z) value = function.Value(FastMath(), value, op.alpha);
  });
}

// Turns dy into the gradient at the activation's input z.
template <int kElements>
NORMD_DEVICE void ActivationGradient(const Operation& op, const float (&z)[kElements],
                                     float (&dy)[kElements]) {
  WithActivation(op.activation, [&](auto function) {
#pragma unroll
    for (int j = 0; j < kElements; ++j)
      dy[j] = function.Gradient(FastMath(), z[j], dy[j], op.alpha);
  });
}

}  // namespace normd::internal

#endif  // KERNELS_CUDA_ACTIVATION_CUH_
