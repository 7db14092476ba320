#ifndef KERNELS_CUDA_RING_CUH_
#define KERNELS_CUDA_RING_CUH_

#include "kernels/cuda/packet.cuh"

namespace normd::internal {

// One thread's own packets in shared memory: its prefetch queue on the way
// down the data, and its cache on the way back. The way down leaves the last
// `slots` steps on chip. The way back starts with those, and refills each slot
// with an earlier step, which is the order in which L2 still has them.
//
// fetch(step, slot, stays) starts a step's copies; `stays` says that it will
// not be fetched again. use(step, slot) is called once they have landed.
// slot[stream * blockDim.x] is the packet of each tensor that is read.
template <typename T, int kDepth, typename FetchStep>
class Ring {
 public:
  // Starts the first copies: of the way down, or if there is none, of the way
  // back.
  NORMD_DEVICE Ring(const WalkArgs& args, int steps, FetchStep fetch)
      : fetch_(fetch),
        steps_(steps),
        slots_(args.tiling.slots),
        stride_(args.tiling.streams * args.tiling.threads),
        first_(reinterpret_cast<Packet<T>*>(SharedMemory()) + threadIdx.x),
        last_((slots_ - 1) * stride_),
        top_(last_),
        first_kept_(args.applies ? steps - slots_ : steps) {
#pragma unroll 1
    for (int i = 0; i < kDepth; ++i) {
      if (i < steps_) {
        fetch_(args.reduces ? i : steps_ - 1 - i, first_ + (args.reduces ? i * stride_ : last_ - i * stride_),
               !args.reduces || i >= first_kept_);
      }
      CommitCopies();
    }
  }

  template <typename Use>
  NORMD_DEVICE void Down(Use use) {
    int ahead = kDepth < slots_ ? kDepth * stride_ : 0;
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      top_ = Next(top_);
      AwaitCopies<kDepth - 1>();
      use(step, first_ + top_);
      if (step + kDepth < steps_) fetch_(step + kDepth, first_ + ahead, step + kDepth >= first_kept_);
      CommitCopies();
      ahead = Next(ahead);
    }
  }

  template <typename Use>
  NORMD_DEVICE void Back(Use use) {
#pragma unroll 1
    for (int step = steps_ - 1; step >= 0; --step) {
      AwaitCopies<kDepth - 1>();
      use(step, first_ + top_);
      if (step >= slots_) fetch_(step - slots_, first_ + top_, true);
      CommitCopies();
      top_ = top_ == 0 ? last_ : top_ - stride_;
    }
  }

 private:
  NORMD_DEVICE int Next(int slot) const { return slot == last_ ? 0 : slot + stride_; }

  FetchStep fetch_;
  const int steps_;
  const int slots_;
  const int stride_;
  Packet<T>* const first_;
  const int last_;
  int top_;  // The slot of the latest step.
  const int first_kept_;
};

}  // namespace normd::internal

#endif  // KERNELS_CUDA_RING_CUH_
