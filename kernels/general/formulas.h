// The scalar mathematics that every back end and every tier shares.

#ifndef KERNELS_GENERAL_FORMULAS_H_
#define KERNELS_GENERAL_FORMULAS_H_

#include <bit>
#include <cmath>

#include "normd/kernels/types.h"

namespace normd::internal {

template <typename Int>
NORMD_HOST_DEVICE constexpr Int CeilDiv(Int a, Int b) {
  return (a + b - 1) / b;
}

template <typename Int>
NORMD_HOST_DEVICE constexpr Int RoundUp(Int a, Int multiple) {
  return CeilDiv(a, multiple) * multiple;
}

NORMD_HOST_DEVICE Partial MergeMoments(const Partial& a, const Partial& b) {
  if (b.count == 0) return a;
  if (a.count == 0) return b;
  const double count = a.count + b.count;
  const double gap = b.first - a.first;
  const double step = gap * (b.count / count);
  return {count, a.first + step, a.second + b.second + gap * step * a.count};
}

NORMD_HOST_DEVICE Partial MergeSums(const Partial& a, const Partial& b) {
  return {a.count + b.count, a.first + b.first, a.second + b.second};
}

// Rounds toward 0 and marks any loss in the last bit, so that rounding the result to 16 bits gives
// what rounding `value` itself would.
NORMD_HOST_DEVICE float RoundToOdd(double value) {
  const auto narrow = static_cast<float>(value);
  if (!std::isfinite(narrow) || narrow == value) return narrow;
  const uint32_t toward_zero = std::abs(narrow) > std::abs(value) ? 1 : 0;
  return std::bit_cast<float>((std::bit_cast<uint32_t>(narrow) - toward_zero) | 1U);
}

// An overflowed variance must give NaN: its inverse of 0 would turn into
// outputs that look right.
template <typename Real>
NORMD_HOST_DEVICE Real InverseDeviation(Real variance, Real epsilon) {
  const Real sum = variance + epsilon;
  return sum > 0 && sum < static_cast<Real>(INFINITY) ? 1 / std::sqrt(sum) : static_cast<Real>(NAN);
}

// The variance that the running one moves toward.
template <typename Real>
NORMD_HOST_DEVICE Real RunningTarget(Real variance, Real count, bool biased) {
  return biased || count < 2 ? variance : variance * (count / (count - 1));
}

// `keep` is 1 - momentum, which loses digits if it is worked out in float32.
template <typename Real>
NORMD_HOST_DEVICE Real Blend(Real old, Real target, Real keep, Real momentum) {
  return keep * old + momentum * target;
}

}  // namespace normd::internal

#endif  // KERNELS_GENERAL_FORMULAS_H_
