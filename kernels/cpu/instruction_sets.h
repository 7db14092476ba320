// Builds plain loops once for each instruction set, and chooses among them at run time. The sets
// differ by hand only in converting float16, which the compiler does not vectorize.

#ifndef KERNELS_CPU_INSTRUCTION_SETS_H_
#define KERNELS_CPU_INSTRUCTION_SETS_H_

#include <cstdint>

#include "normd/kernels/elements.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace normd::internal {

struct Baseline {
  static void WidenHalves(const uint16_t* from, int n, float* to) {
    for (int i = 0; i < n; ++i) to[i] = Float16ToFloat(from[i]);
  }
  static void NarrowHalves(const float* from, int n, uint16_t* to) {
    for (int i = 0; i < n; ++i) to[i] = FloatToFloat16(from[i]);
  }

  template <typename Body>
  [[gnu::flatten, gnu::noinline]] static void Run(const Body& body) {
    body(Baseline());
  }
};

#ifdef __x86_64__

#define NORMD_AVX2 gnu::target("avx2,f16c")
#define NORMD_AVX512 gnu::target("avx512bw,avx512dq,avx512vl,f16c")

struct Avx2 {
  // Every processor with AVX2 has F16C.
  static bool IsThere() { return __builtin_cpu_supports("avx2"); }

  [[NORMD_AVX2]] static void WidenHalves(const uint16_t* from, int n, float* to) {
    int i = 0;
    for (; i + 8 <= n; i += 8) {
      const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i));
      _mm256_storeu_ps(to + i, _mm256_cvtph_ps(halves));
    }
    for (; i < n; ++i) to[i] = _cvtsh_ss(from[i]);
  }
  [[NORMD_AVX2]] static void NarrowHalves(const float* from, int n, uint16_t* to) {
    int i = 0;
    for (; i + 8 <= n; i += 8) {
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i),
                       _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT));
    }
    for (; i < n; ++i) to[i] = _cvtss_sh(from[i], _MM_FROUND_TO_NEAREST_INT);
  }

  template <typename Body>
  [[NORMD_AVX2, gnu::flatten]] static void Run(const Body& body) {
    body(Avx2());
  }
};

// The unmasked conversions draw a false warning from GCC 12.
struct Avx512 {
  static bool IsThere() {
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl");
  }

  [[NORMD_AVX512]] static void WidenHalves(const uint16_t* from, int n, float* to) {
    int i = 0;
    for (; i + 16 <= n; i += 16) {
      const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + i));
      _mm512_storeu_ps(to + i, _mm512_maskz_cvtph_ps(0xffff, halves));
    }
    Avx2::WidenHalves(from + i, n - i, to + i);
  }
  [[NORMD_AVX512]] static void NarrowHalves(const float* from, int n, uint16_t* to) {
    int i = 0;
    for (; i + 16 <= n; i += 16) {
      _mm256_storeu_si256(
          reinterpret_cast<__m256i*>(to + i),
          _mm512_maskz_cvtps_ph(0xffff, _mm512_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT));
    }
    Avx2::NarrowHalves(from + i, n - i, to + i);
  }

  template <typename Body>
  [[NORMD_AVX512, gnu::flatten]] static void Run(const Body& body) {
    body(Avx512());
  }
};

#undef NORMD_AVX2
#undef NORMD_AVX512

#endif  // __x86_64__

// Calls body(set) with the widest set that this processor has. All that `body` calls is inlined,
// and so built for that set.
template <typename Body>
void WithInstructionSet(const Body& body) {
#ifdef __x86_64__
  if (Avx512::IsThere()) return Avx512::Run(body);
  if (Avx2::IsThere()) return Avx2::Run(body);
#endif
  Baseline::Run(body);
}

}  // namespace normd::internal

#endif  // KERNELS_CPU_INSTRUCTION_SETS_H_
