// The unit in which the tuned kernels move tensors.
//
// Packets are aligned to the start of the tensor, not to its rows. Where a row
// has an odd length, the packets at its edges also hold neighbours' elements,
// and a mask says which ones are ours. So any shape gets full-width accesses,
// and which thread sums which element never depends on an address.

#ifndef KERNELS_CUDA_PACKET_CUH_
#define KERNELS_CUDA_PACKET_CUH_

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/arch.cuh"
#include "kernels/cuda/operation.h"

namespace normd::internal {

template <int kElements>
inline constexpr uint32_t kFullMask = (1U << kElements) - 1;

// Whether squares of x can leave float32's range.
template <Types kTypes>
inline constexpr bool kIsWide =
    kTypes == Types::kFloat32 || kTypes == Types::kBFloat16 || kTypes == Types::kMixed;

// The elements j of a packet for which 0 <= first + j < length.
template <int kElements>
NORMD_DEVICE uint32_t MaskOf(int first, int length) {
  const int begin = min(max(-first, 0), kElements);
  const int end = min(max(length - first, 0), kElements);
  return ((1U << end) - 1) & ~((1U << begin) - 1);
}

template <typename T, int kElements>
struct alignas(sizeof(T) * kElements < 16 ? sizeof(T) * kElements : 16) Packet {
  static constexpr int kWords = sizeof(T) * kElements / 4;
  uint32_t word[kWords];

  NORMD_DEVICE void Unpack(float (&values)[kElements]) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const uint32_t bits = word[i];
      if constexpr (std::is_same_v<T, float>) {
        values[i] = __uint_as_float(bits);
      } else if constexpr (std::is_same_v<T, __half>) {
        const float2 pair = __half22float2(reinterpret_cast<const __half2&>(bits));
        values[2 * i] = pair.x;
        values[2 * i + 1] = pair.y;
      } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
        values[2 * i] = __uint_as_float(bits << 16);
        values[2 * i + 1] = __uint_as_float(bits & 0xffff0000U);
      } else {
        // Places q + 128 in the mantissa of 2^23: faster than a conversion.
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const uint32_t placed = __byte_perm(bits ^ 0x80808080U, 0x4b000000U, 0x7650 + j);
          values[4 * i + j] = __uint_as_float(placed) - (0x1p23F + 128);
        }
      }
    }
  }

  // A 16-bit add gives the same bits as a float32 one whose result is rounded.
  NORMD_DEVICE void Add(const Packet& other) {
    using Word =
        std::conditional_t<sizeof(T) == 4, float,
                           std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>>;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const Word sum =
          reinterpret_cast<const Word&>(word[i]) + reinterpret_cast<const Word&>(other.word[i]);
      word[i] = reinterpret_cast<const uint32_t&>(sum);
    }
  }

  NORMD_DEVICE static Packet Pack(const float (&values)[kElements]) {
    Packet packet;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (std::is_same_v<T, float>) {
        packet.word[i] = __float_as_uint(values[i]);
      } else if constexpr (std::is_same_v<T, __half>) {
        const __half2 pair = __floats2half2_rn(values[2 * i], values[2 * i + 1]);
        packet.word[i] = reinterpret_cast<const uint32_t&>(pair);
      } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
        const __nv_bfloat162 pair = __floats2bfloat162_rn(values[2 * i], values[2 * i + 1]);
        packet.word[i] = reinterpret_cast<const uint32_t&>(pair);
      } else {
        // The conversion takes NaN to 0, and the packing clamps at 127.
        int q[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) q[j] = max(__float2int_rn(values[4 * i + j]), -127);
        packet.word[i] = PackBytes(q);
      }
    }
    return packet;
  }
};

// Replaces the elements that are not ours, which may be anything, even NaN.
template <int kElements>
NORMD_DEVICE void Blank(uint32_t mask, float blank, float (&values)[kElements]) {
#pragma unroll
  for (int j = 0; j < kElements; ++j) values[j] = mask >> j & 1 ? values[j] : blank;
}

}  // namespace normd::internal

#endif  // KERNELS_CUDA_PACKET_CUH_
