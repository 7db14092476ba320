// Mail between the blocks of a cluster. Each block has an inbox in its shared
// memory, and a barrier that counts the bytes which have arrived. That needs no
// memory fence, and no block has to outlive another.

#ifndef KERNELS_CUDA_CLUSTER_CUH_
#define KERNELS_CUDA_CLUSTER_CUH_

#include "kernels/cuda/arch.cuh"

namespace normd::internal {

// The planner chooses no cluster where these do nothing.
class Inbox {
 public:
  static constexpr int kLetterBytes = sizeof(float4);

  NORMD_DEVICE Inbox(int letters_offset, int barrier_offset)
      : letters_(SharedAt<float4>(letters_offset)), barrier_(SharedAt<uint64_t>(barrier_offset)) {}

  // All threads call this, and later AwaitOpen before the first Send.
  NORMD_DEVICE void Open() const {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], 1;\n"
          "fence.mbarrier_init.release.cluster;" ::"r"(AddressOf(barrier_))
          : "memory");
    }
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
  }

  NORMD_DEVICE void AwaitOpen() const {
#if __CUDA_ARCH__ >= 900
    asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
  }

  NORMD_DEVICE void Send([[maybe_unused]] int block, [[maybe_unused]] int index,
                         [[maybe_unused]] float4 letter) const {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "{ .reg .b32 to, barrier;\n"
        "  mapa.shared::cluster.u32 to, %0, %2;\n"
        "  mapa.shared::cluster.u32 barrier, %1, %2;\n"
        "  st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, "
        "[barrier]; }" ::"r"(AddressOf(letters_ + index)),
        "r"(AddressOf(barrier_)), "r"(block), "f"(letter.x), "f"(letter.y), "f"(letter.z),
        "f"(letter.w)
        : "memory");
#endif
  }

  // All threads call this, to wait for that many letters.
  NORMD_DEVICE const float4* Receive([[maybe_unused]] int letters) const {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(AddressOf(barrier_)),
          "r"(letters * kLetterBytes)
          : "memory");
    }
    uint32_t done = 0;
    while (done == 0) {
      asm volatile(
          "{ .reg .pred done;\n"
          "  mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%1], 0;\n"
          "  selp.u32 %0, 1, 0, done; }"
          : "=r"(done)
          : "r"(AddressOf(barrier_))
          : "memory");
    }
#endif
    return letters_;
  }

 private:
  float4* letters_;
  [[maybe_unused]] uint64_t* barrier_;
};

}  // namespace normd::internal

#endif  // KERNELS_CUDA_CLUSTER_CUH_
