// The instructions that differ between GPU generations.

#ifndef KERNELS_CUDA_ARCH_CUH_
#define KERNELS_CUDA_ARCH_CUH_

#include <cstdint>

#define NORMD_DEVICE __device__ __forceinline__

namespace normd::internal {

NORMD_DEVICE char* SharedMemory() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

// Must come before a kernel touches global memory: it may have been started
// while its predecessor in the stream was still running.
NORMD_DEVICE void AwaitPredecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

NORMD_DEVICE void AdmitSuccessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Starts a copy from global to shared memory. `last_use` lets L2 drop the line
// first, which leaves room for data that will be read again.
template <typename Packet>
NORMD_DEVICE void CopyAsync(Packet* to, const void* from, bool last_use) {
#if __CUDA_ARCH__ >= 800
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(to));
  if constexpr (sizeof(Packet) == 8) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(address), "l"(from) : "memory");
  } else if (last_use) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "l"(policy)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
  }
#else
  *to = *static_cast<const Packet*>(from);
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

NORMD_DEVICE float FastExp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// max(x, 0), but NaN stays NaN.
NORMD_DEVICE float PositivePart(float x) {
#if __CUDA_ARCH__ >= 800
  float result;
  asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(result) : "f"(x));
  return result;
#else
  return x < 0 ? 0 : x;
#endif
}

}  // namespace normd::internal

#endif  // KERNELS_CUDA_ARCH_CUH_
