// Reads and writes single elements of any type on the host.

#ifndef NORMD_KERNELS_ELEMENTS_H_
#define NORMD_KERNELS_ELEMENTS_H_

#include <bit>
#include <cmath>
#include <cstdint>

#include "normd/kernels/types.h"

namespace normd {

inline float Float16ToFloat(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t rest = bits & 0x7fffU;
  if (rest >= 0x7c00) {
    return std::bit_cast<float>(sign | 0x7f800000U | (rest << 13));
  }
  // The product moves the exponent's bias, and normalizes subnormals.
  const float magnitude = std::bit_cast<float>(rest << 13) * 0x1p112F;
  return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(magnitude));
}

inline uint16_t FloatToFloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t sign = (bits >> 16) & 0x8000U;
  const uint32_t rest = bits & 0x7fffffffU;
  uint32_t half = 0;
  if (rest > 0x7f800000U) {
    half = 0x7e00U | ((rest >> 13) & 0x3ffU);
  } else if (rest >= 0x47800000U) {
    half = 0x7c00;
  } else if (rest < 0x38800000U) {
    // Floats near 0.5 are spaced as float16's subnormals, so the sum rounds.
    half = std::bit_cast<uint32_t>(std::fabs(value) + 0.5F) - 0x3f000000U;
  } else {
    half = (rest - 0x38000000U + 0xfffU + ((rest >> 13) & 1U)) >> 13;
  }
  return static_cast<uint16_t>(sign | half);
}

inline float BFloat16ToFloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

inline uint16_t FloatToBFloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t rounded = (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16;
  return static_cast<uint16_t>(std::isnan(value) ? 0x7fc0U : rounded);
}

// `data` must be aligned for the type. int8 is taken as a plain integer.
inline double LoadElement(const void* data, DType dtype, int64_t offset) {
  switch (dtype) {
    case DType::kFloat32:
      return static_cast<const float*>(data)[offset];
    case DType::kFloat16:
      return Float16ToFloat(static_cast<const uint16_t*>(data)[offset]);
    case DType::kBFloat16:
      return BFloat16ToFloat(static_cast<const uint16_t*>(data)[offset]);
    case DType::kFloat64:
      return static_cast<const double*>(data)[offset];
    case DType::kInt64:
      return static_cast<double>(static_cast<const int64_t*>(data)[offset]);
    default:
      return static_cast<const int8_t*>(data)[offset];
  }
}

inline void StoreElement(void* data, DType dtype, int64_t offset, double value) {
  const auto narrow = static_cast<float>(value);
  switch (dtype) {
    case DType::kFloat32:
      static_cast<float*>(data)[offset] = narrow;
      break;
    case DType::kFloat16:
      static_cast<uint16_t*>(data)[offset] = FloatToFloat16(narrow);
      break;
    case DType::kBFloat16:
      static_cast<uint16_t*>(data)[offset] = FloatToBFloat16(narrow);
      break;
    case DType::kFloat64:
      static_cast<double*>(data)[offset] = value;
      break;
    case DType::kInt64:
      static_cast<int64_t*>(data)[offset] = static_cast<int64_t>(value);
      break;
    default:
      static_cast<int8_t*>(data)[offset] = RoundToInt8(value);
  }
}

}  // namespace normd

#endif  // NORMD_KERNELS_ELEMENTS_H_
