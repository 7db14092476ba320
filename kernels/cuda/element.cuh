// The work on one element, for every family. A family decides which packets a thread takes and how
// their sums meet, and hands each packet to these functions as a step.
//
// A step has ReadX(values), which gives x + addend, Read(input, values) and Store(output, values).
// A coefficient is a float, or an array in which element j of a packet finds number j % size. The
// compiler drops one that is the constant 0 or 1.

#ifndef KERNELS_CUDA_ELEMENT_CUH_
#define KERNELS_CUDA_ELEMENT_CUH_

#include "kernels/cuda/move.cuh"
#include "kernels/op/activations.h"

namespace normd::internal {

NORMD_DEVICE float At(float coefficient, int /*j*/) { return coefficient; }

template <int kSize>
NORMD_DEVICE float At(const float (&coefficient)[kSize], int j) {
  return coefficient[j % kSize];
}

// The step of a family whose inputs all lie in one slot of shared memory.
template <typename V>
struct StagedStep {
  using Values = typename Mover<V>::Values;

  const Operation& op;
  Slot slot;
  int64_t offset;
  uint32_t mask;  // The elements that are ours.

  NORMD_DEVICE void ReadX(Values& x) const { Mover<V>::ReadSum(op, slot, slot, x); }
  NORMD_DEVICE void Read(Operand input, Values& values) const {
    Mover<V>::Read(op, input, slot, values);
  }
  NORMD_DEVICE void Store(Operand output, const Values& values) const {
    Mover<V>::Store(op, output, offset, mask, values);
  }
};

// Calls visit(input) for each tensor of the shape of x that the launch reads, but for the residual.
template <typename V, bool kBackward, typename Visit>
NORMD_DEVICE void ForEachInput(const Operation& op, const Visit& visit) {
  visit(kX);
  if (kBackward) visit(kDy);
  if (V::Has(op, kAddend)) visit(kAddend);
  if (kBackward && V::Has(op, kDsum)) visit(kDsum);
}

template <typename V>
NORMD_DEVICE bool Activates(const Operation& op) {
  constexpr uint64_t kBits = kAnyActivation.bits;
  return V::HasAny(op, kBits);
}

// Calls body(function) for a launch that Activates.
template <typename V, typename Body>
NORMD_DEVICE void WithOwnActivation(const Operation& op, const Body& body) {
  WithActivation(op.activation, [&]<typename Function>(Function function) {
    if constexpr (V::Can(Function::kActivation)) {
      body(function);
    } else {
      __builtin_unreachable();
    }
  });
}

template <typename V>
NORMD_DEVICE void AddIfGiven(const Operation& op, const auto& step, Operand input,
                             float (&values)[V::kElements]) {
  if (!V::Has(op, input)) return;
  float other[V::kElements];
  step.Read(input, other);
#pragma unroll
  for (int j = 0; j < V::kElements; ++j) values[j] += other[j];
}

// Turns x into x_hat. A family with a gain for each channel puts inv_variance into that instead.
template <int kElements>
NORMD_DEVICE void Standardize(float (&x)[kElements], const auto& mean, const auto& inv_variance) {
#pragma unroll
  for (int j = 0; j < kElements; ++j) x[j] = (x[j] - At(mean, j)) * At(inv_variance, j);
}

// Finds z, the activation's input.
template <typename V>
NORMD_DEVICE void Affine(const Operation& op, const auto& step, const float (&x_hat)[V::kElements],
                         const auto& scale, const auto& bias, float (&z)[V::kElements]) {
#pragma unroll
  for (int j = 0; j < V::kElements; ++j) z[j] = fmaf(x_hat[j], At(scale, j), At(bias, j));
  AddIfGiven<V>(op, step, kResidual, z);
}

// Writes the forward pass's outputs.
template <typename V>
NORMD_DEVICE void WriteForward(const Operation& op, const auto& step, float (&x)[V::kElements],
                               const auto& mean, const auto& inv_variance, const auto& scale,
                               const auto& bias) {
  if (V::Has(op, kSum)) step.Store(kSum, x);
  if (V::Has(op, kOmitsOutput)) return;
  Standardize(x, mean, inv_variance);
  float y[V::kElements];
  Affine<V>(op, step, x, scale, bias, y);
  using Math = std::conditional_t<V::kTypes == Types::kFloat16 || V::kTypes == Types::kBFloat16,
                                  RoughMath, FastMath>;
  if (Activates<V>(op)) {
    WithOwnActivation<V>(op, [&](auto function) {
#pragma unroll
      for (float& value : y) value = function.Value(Math(), value, op.alpha);
    });
  }
  step.Store(kY, y);
}

// Finds the gradient at the activation's input.
template <typename V>
NORMD_DEVICE void ReadGradient(const Operation& op, const auto& step,
                               const float (&x_hat)[V::kElements], const auto& scale,
                               const auto& bias, float (&gradient)[V::kElements]) {
  step.Read(kDy, gradient);
  if (!Activates<V>(op)) return;
  float z[V::kElements];
  if (V::Has(op, kSlopeFromY)) {
    step.Read(kResidual, z);
  } else {
    Affine<V>(op, step, x_hat, scale, bias, z);
  }
  WithOwnActivation<V>(op, [&](auto function) {
#pragma unroll
    for (int j = 0; j < V::kElements; ++j)
      gradient[j] = function.Gradient(FastMath(), z[j], gradient[j], op.alpha);
  });
}

// Writes the backward pass's outputs, and turns `gradient` into
//   dx = (gradient * scale + x_hat * slope + offset) * inv_variance + dsum.
template <typename V>
NORMD_DEVICE void WriteBackward(const Operation& op, const auto& step,
                                const float (&x_hat)[V::kElements], const auto& scale,
                                const auto& slope, const auto& offset, const auto& inv_variance,
                                float (&gradient)[V::kElements]) {
  if (V::Has(op, kDresidual) && !V::Has(op, kStoresGradient)) step.Store(kDresidual, gradient);
  if (V::Has(op, kFrozen)) {
#pragma unroll
    for (int j = 0; j < V::kElements; ++j) gradient[j] *= At(scale, j) * At(inv_variance, j);
  } else {
#pragma unroll
    for (int j = 0; j < V::kElements; ++j) {
      const float pull = fmaf(x_hat[j], At(slope, j), At(offset, j));
      gradient[j] = fmaf(gradient[j], At(scale, j), pull) * At(inv_variance, j);
    }
  }
  AddIfGiven<V>(op, step, kDsum, gradient);
  if (!V::Has(op, kOmitsOutput)) step.Store(kDx, gradient);
  if (V::Has(op, kDaddend)) step.Store(kDaddend, gradient);
}

}  // namespace normd::internal

#endif  // KERNELS_CUDA_ELEMENT_CUH_
