// The fused activations and their gradients, a packet at a time.

#ifndef KERNELS_CUDA_ACTIVATION_CUH_
#define KERNELS_CUDA_ACTIVATION_CUH_

#include "kernels/cuda/packet.cuh"

namespace normd::internal {

NORMD_DEVICE float Sigmoid(float z) {
  constexpr float kLog2E = 1.4426950408889634F;
  return FastReciprocal(1 + FastExp2(z * -kLog2E));
}

template <typename T, int kElements>
NORMD_DEVICE void AddResidual(SharedAddress slot, float (&z)[kElements]) {
  float residual[kElements];
  Read<T>(slot, residual);
#pragma unroll
  for (int j = 0; j < kElements; ++j) z[j] += residual[j];
}

template <int kElements>
NORMD_DEVICE void Activate(const WalkArgs& args, float (&z)[kElements]) {
  if (args.activation == Activation::kNone) return;
  if (args.activation == Activation::kRelu) {
#pragma unroll
    for (float& value : z) value = PositivePart(value);
  } else if (args.activation == Activation::kLeakyRelu) {
#pragma unroll
    for (float& value : z) value = value < 0 ? value * args.alpha : value;
  } else {
#pragma unroll
    for (float& value : z) value *= Sigmoid(value);
  }
}

// Turns dy into the gradient at the activation's input z.
template <int kElements>
NORMD_DEVICE void Deactivate(const WalkArgs& args, const float (&z)[kElements],
                             float (&dy)[kElements]) {
  if (args.activation == Activation::kRelu) {
#pragma unroll
    for (int j = 0; j < kElements; ++j) dy[j] = z[j] <= 0 ? 0 : dy[j];
  } else if (args.activation == Activation::kLeakyRelu) {
#pragma unroll
    for (int j = 0; j < kElements; ++j) dy[j] = z[j] <= 0 ? dy[j] * args.alpha : dy[j];
  } else {
#pragma unroll
    for (int j = 0; j < kElements; ++j) {
      const float sigmoid = Sigmoid(z[j]);
      const float through = dy[j] * sigmoid;
      dy[j] = fmaf(through, fmaf(-z[j], sigmoid, z[j]), through);
    }
  }
}

}  // namespace normd::internal

#endif  // KERNELS_CUDA_ACTIVATION_CUH_
