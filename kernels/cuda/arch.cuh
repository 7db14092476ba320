// The instructions that differ between GPU generations, or that C++ cannot express. Inline PTX is
// only for those that neither the runtime nor cuda::ptx offers.

#ifndef KERNELS_CUDA_ARCH_CUH_
#define KERNELS_CUDA_ARCH_CUH_

#include <cstdint>
#include <type_traits>

#define NORMD_DEVICE __device__ __forceinline__

namespace normd::internal {

NORMD_DEVICE int Threads() { return static_cast<int>(blockDim.x); }

template <typename T>
NORMD_DEVICE T* SharedAt(int offset) {
  extern __shared__ __align__(16) char memory[];
  return reinterpret_cast<T*>(memory + offset);
}

// Must come before a kernel reads or writes global memory: it may have been started
// while its predecessor in the stream was still running.
NORMD_DEVICE void AwaitPredecessor() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

NORMD_DEVICE void AdmitSuccessor() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// Keeps the compiler from holding on to what it has worked out from `word`, which takes registers.
template <typename Word>
NORMD_DEVICE void OptimizationBarrier(Word& word) {
  asm volatile("" : "+r"(word));
}

// An address in shared memory. As plain numbers, these cost one register and
// no conversion in the inner loops.
using SharedAddress = uint32_t;

NORMD_DEVICE SharedAddress AddressOf(const void* shared) {
  auto address = static_cast<SharedAddress>(__cvta_generic_to_shared(shared));
  // Otherwise the address is worked out again at every use.
  OptimizationBarrier(address);
  return address;
}

// The address of the block's first byte.
NORMD_DEVICE SharedAddress SharedBase() {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(SharedAt<char>(0)));
}

template <int kWords>
NORMD_DEVICE void LoadShared(SharedAddress from, uint32_t (&words)[kWords]) {
  if constexpr (kWords == 4) {
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(from)
                 : "memory");
  } else if constexpr (kWords == 1) {
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(words[0]) : "r"(from) : "memory");
  } else {
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "r"(from)
                 : "memory");
  }
}

template <int kWords>
NORMD_DEVICE void StoreShared(SharedAddress to, const uint32_t (&words)[kWords]) {
  if constexpr (kWords == 4) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(words[0]), "r"(words[1]),
                 "r"(words[2]), "r"(words[3])
                 : "memory");
  } else {
    asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(to), "r"(words[0]), "r"(words[1])
                 : "memory");
  }
}

#if __CUDA_ARCH__ >= 800
NORMD_DEVICE uint64_t EvictFirst() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}
#endif

// Asks L2 for the data at an address. Unlike a read, this may come before AwaitPredecessor, since a
// later write still shows.
NORMD_DEVICE void Prefetch(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Starts a copy from global to shared memory. `last_use` lets L2 drop the line
// first, which leaves room for data that will be read again.
template <int kBytes>
NORMD_DEVICE void CopyAsync(SharedAddress to, const void* from, [[maybe_unused]] bool last_use) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kBytes < 16) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(kBytes)
                 : "memory");
  } else if (last_use) {
    // The mask changes nothing. It keeps ptxas 13.0 from folding a uniform
    // offset into this instruction, which it then encodes illegally.
    to &= 0x7fffffffU;
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(to),
                 "l"(from), "l"(EvictFirst())
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
  }
#else
  using Words =
      std::conditional_t<kBytes == 16, uint4, std::conditional_t<kBytes == 8, uint2, uint32_t> >;
  *static_cast<Words*>(__cvta_shared_to_generic(to)) = *static_cast<const Words*>(from);
#endif
}

// Closes a group of this thread's copies, even an empty one.
NORMD_DEVICE void CommitCopies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most the latest kPending groups are still under way.
template <int kPending>
NORMD_DEVICE void AwaitCopies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

NORMD_DEVICE float FastReciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// As InverseDeviation of general/formulas.h, to within 2 ulp.
NORMD_DEVICE float FastInverseDeviation(float variance, float epsilon) {
  const float sum = variance + epsilon;
  float result;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(sum));
  return sum > 0 && sum < INFINITY ? result : NAN;
}

// The activations' arithmetic, on the special function unit.
struct FastMath {
  static constexpr bool kFuses = true;

  NORMD_DEVICE static float Exp(float x) {
    constexpr float kLog2E = 1.4426950408889634F;
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * kLog2E));
    return result;
  }

  NORMD_DEVICE static float Divide(float a, float b) { return a * FastReciprocal(b); }

  // This is max(x, 0), except that NaN stays NaN.
  NORMD_DEVICE static float PositivePart(float x) {
#if __CUDA_ARCH__ >= 800
    float result;
    asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(result) : "f"(x));
    return result;
#else
    return x < 0 ? 0 : x;
#endif
  }
};

// This is for a forward pass with 16-bit outputs. SiLU is otherwise bound by its two special
// functions, and this takes one. PTX promises only 11 bits of tanh, so it is for the GPUs on which
// GpuTest has tried every input against the error bound.
struct RoughMath : FastMath {
#if __CUDA_ARCH__ == 900
  NORMD_DEVICE static float Tanh(float x) {
    float result;
    asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
  }
#endif
};

// Packs four integers into bytes, each clamped to the range of int8.
NORMD_DEVICE uint32_t PackBytes(const int (&values)[4]) {
  uint32_t high, word;
  asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;" : "=r"(high) : "r"(values[3]), "r"(values[2]));
  asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %3;"
      : "=r"(word)
      : "r"(values[1]), "r"(values[0]), "r"(high));
  return word;
}

// Loads into the register that has `size` bytes, or into none. It has no branch, so that several
// such loads can be in flight before any is waited for.
NORMD_DEVICE void LoadBySize(const void* from, int size, uint16_t& two, float& four,
                             double& eight) {
  asm volatile(
      "{ .reg .pred is2, is4, is8;\n"
      "  setp.eq.s32 is2, %4, 2; setp.eq.s32 is4, %4, 4; setp.eq.s32 is8, %4, 8;\n"
      "  @is2 ld.global.b16 %0, [%3];\n"
      "  @is4 ld.global.f32 %1, [%3];\n"
      "  @is8 ld.global.f64 %2, [%3]; }"
      : "+h"(two), "+f"(four), "+d"(eight)
      : "l"(from), "r"(size));
}

}  // namespace normd::internal

#endif  // KERNELS_CUDA_ARCH_CUH_
