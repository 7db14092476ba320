#ifndef KERNELS_CUDA_DIVISOR_H_
#define KERNELS_CUDA_DIVISOR_H_

#include <bit>
#include <cstdint>

#include "normd/kernels/types.h"

namespace normd::internal {

// Divides numbers below 2^31 by a fixed divisor, with a multiply and a shift.
struct Divisor {
  int32_t value;
  uint32_t multiplier;
  uint32_t shift;

  static Divisor Of(int64_t divisor) {
    uint32_t shift = 0;
    while ((int64_t{1} << shift) < divisor) ++shift;
    const int64_t multiplier = (((int64_t{1} << shift) - divisor) << 32) / divisor + 1;
    return {static_cast<int32_t>(divisor), static_cast<uint32_t>(multiplier), shift};
  }

  NORMD_HOST_DEVICE int Divide(int n) const {
    const auto u = static_cast<uint32_t>(n);
    return static_cast<int>((static_cast<uint32_t>((uint64_t{u} * multiplier) >> 32) + u) >> shift);
  }

  // Returns the remainder, and leaves the quotient in `n`.
  NORMD_HOST_DEVICE int Peel(int& n) const {
    const int whole = n;
    n = Divide(whole);
    return whole - n * value;
  }
};

// Divides multiples of a fixed divisor, where the quotient is below 2^31. An odd number has an
// inverse modulo 2^32, so this takes a shift and a multiply.
struct ExactDivisor {
  uint32_t inverse;
  uint32_t shift;

  static ExactDivisor Of(int64_t divisor) {
    const auto shift = static_cast<uint32_t>(std::countr_zero(static_cast<uint64_t>(divisor)));
    const auto odd = static_cast<uint32_t>(divisor >> shift);
    uint32_t inverse = odd;
    // Each of Newton's steps doubles the bits that are right, and three are right at the start.
    for (int i = 0; i < 4; ++i) inverse *= 2 - odd * inverse;
    return {inverse, shift};
  }

  NORMD_HOST_DEVICE int Divide(int64_t multiple) const {
    return static_cast<int>(static_cast<uint32_t>(multiple >> shift) * inverse);
  }
};

}  // namespace normd::internal

#endif  // KERNELS_CUDA_DIVISOR_H_
