#ifndef KERNELS_CUDA_DIVISOR_H_
#define KERNELS_CUDA_DIVISOR_H_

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

}  // namespace normd::internal

#endif  // KERNELS_CUDA_DIVISOR_H_
