#include "kernels/cpu/halves.h"

#include "normd/kernels/elements.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace normd::internal {

#ifdef __x86_64__
namespace {

// Each returns the index where it stopped. The unmasked AVX-512 forms draw a
// false warning from GCC 12. AVX2 came after F16C, so one check serves for both.

[[gnu::target("avx512f")]] int WidenBy16(const uint16_t* from, int n, float* to) {
  int i = 0;
  for (; i + 16 <= n; i += 16) {
    const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + i));
    _mm512_storeu_ps(to + i, _mm512_maskz_cvtph_ps(0xffff, halves));
  }
  return i;
}

[[gnu::target("avx512f")]] int NarrowBy16(const float* from, int n, uint16_t* to) {
  int i = 0;
  for (; i + 16 <= n; i += 16) {
    _mm256_storeu_si256(
        reinterpret_cast<__m256i*>(to + i),
        _mm512_maskz_cvtps_ph(0xffff, _mm512_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT));
  }
  return i;
}

[[gnu::target("avx2,f16c")]] int WidenBy8(const uint16_t* from, int i, int n, float* to) {
  for (; i + 8 <= n; i += 8) {
    _mm256_storeu_ps(to + i,
                     _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i))));
  }
  return i;
}

[[gnu::target("avx2,f16c")]] int NarrowBy8(const float* from, int i, int n, uint16_t* to) {
  for (; i + 8 <= n; i += 8) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i),
                     _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT));
  }
  return i;
}

}  // namespace
#endif

void WidenHalves(const uint16_t* from, int n, float* to) {
  int i = 0;
#ifdef __x86_64__
  if (n >= 16 && __builtin_cpu_supports("avx512f")) i = WidenBy16(from, n, to);
  if (n - i >= 8 && __builtin_cpu_supports("avx2")) i = WidenBy8(from, i, n, to);
#endif
  for (; i < n; ++i) to[i] = Float16ToFloat(from[i]);
}

void NarrowHalves(const float* from, int n, uint16_t* to) {
  int i = 0;
#ifdef __x86_64__
  if (n >= 16 && __builtin_cpu_supports("avx512f")) i = NarrowBy16(from, n, to);
  if (n - i >= 8 && __builtin_cpu_supports("avx2")) i = NarrowBy8(from, i, n, to);
#endif
  for (; i < n; ++i) to[i] = FloatToFloat16(from[i]);
}

}  // namespace normd::internal
