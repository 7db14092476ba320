// Messages between the blocks of a cluster. Each block has an inbox in its shared memory, and a
// barrier that counts the bytes which have arrived. That needs no memory fence, and no block has to
// outlive another.

#ifndef KERNELS_CUDA_CLUSTER_CUH_
#define KERNELS_CUDA_CLUSTER_CUH_

#if __CUDA_ARCH__ >= 900
#include <cuda/ptx>
#endif

#include "kernels/cuda/arch.cuh"

namespace normd::internal {

// The planner chooses no cluster where these do nothing.
class Inbox {
 public:
  static constexpr int kMessageBytes = sizeof(float4);

  NORMD_DEVICE Inbox(int messages_offset, int barrier_offset)
      : messages_(SharedAt<float4>(messages_offset)),
        barrier_(SharedAt<uint64_t>(barrier_offset)) {}

  // All threads call this for each inbox, then AnnounceOpen, and AwaitOpen before the first Send.
  NORMD_DEVICE void Open() const {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x != 0) return;
    ::cuda::ptx::mbarrier_init(barrier_, 1);
    ::cuda::ptx::fence_mbarrier_init(::cuda::ptx::sem_release, ::cuda::ptx::scope_cluster);
#endif
  }

  NORMD_DEVICE static void AnnounceOpen() {
#if __CUDA_ARCH__ >= 900
    ::cuda::ptx::barrier_cluster_arrive(::cuda::ptx::sem_relaxed);
#endif
  }

  NORMD_DEVICE static void AwaitOpen() {
#if __CUDA_ARCH__ >= 900
    ::cuda::ptx::barrier_cluster_wait();
#endif
  }

  NORMD_DEVICE void Send([[maybe_unused]] int block, [[maybe_unused]] int index,
                         [[maybe_unused]] float4 message) const {
#if __CUDA_ARCH__ >= 900
    ::cuda::ptx::st_async(
        static_cast<int32_t*>(__cluster_map_shared_rank(messages_ + index, block)),
        {__float_as_int(message.x), __float_as_int(message.y), __float_as_int(message.z),
         __float_as_int(message.w)},
        static_cast<uint64_t*>(__cluster_map_shared_rank(barrier_, block)));
#endif
  }

  // All threads call this, to wait for that many messages. `round` counts this inbox's earlier
  // uses.
  NORMD_DEVICE const float4* Receive([[maybe_unused]] int messages,
                                     [[maybe_unused]] int round = 0) const {
#if __CUDA_ARCH__ >= 900
    namespace ptx = ::cuda::ptx;
    if (threadIdx.x == 0) {
      ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, barrier_,
                                     messages * kMessageBytes);
    }
    while (
        !ptx::mbarrier_try_wait_parity(ptx::sem_acquire, ptx::scope_cluster, barrier_, round & 1)) {
    }
#endif
    return messages_;
  }

 private:
  float4* messages_;
  [[maybe_unused]] uint64_t* barrier_;
};

}  // namespace normd::internal

#endif  // KERNELS_CUDA_CLUSTER_CUH_
