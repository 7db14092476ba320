#ifndef KERNELS_CUDA_TILE_RING_CUH_
#define KERNELS_CUDA_TILE_RING_CUH_

#include "kernels/cuda/packet.cuh"
#include "kernels/cuda/tile/stash.cuh"

namespace normd::internal {

// One thread's own packets in shared memory: its prefetch queue on the way
// down the data, and its cache on the way back. The way down leaves the last
// `slots` steps on chip. The way back starts with those, and refills each slot
// with an earlier step, which is the order in which L2 still has them. The first
// `held` steps wait in registers, and are not read again either.
//
// fetch(offset, slot, stays) starts a step's copies; `stays` says that it will
// not be fetched again. use(cursor, slot) is called once they have landed. A
// slot's packets, one for each tensor, lie kStreamBytes apart.
template <typename T, bool kBackward, typename WalkT, Hold kHold>
class Ring {
  static constexpr int kDepth = kBackward ? kBackwardDepth : kForwardDepth;
  using StashT = Stash<MostHeldSteps(kHold, kBackward), kBackward ? 2 : 1>;

 public:
  static constexpr int kStreamBytes = kWarp * sizeof(Packet<T>);

  NORMD_DEVICE Ring(const WalkArgs& args, const WalkT& walk)
      : args_(args),
        walk_(walk),
        stride_(args.tiling.streams * args.tiling.threads * static_cast<int>(sizeof(Packet<T>))),
        first_(AddressOf(SharedAt<Packet<T>>(0) +
                         threadIdx.x / kWarp * kWarp * args.tiling.streams + threadIdx.x % kWarp)),
        last_(first_ + (args.tiling.slots - 1) * stride_),
        top_(last_),
        first_kept_(args.applies ? walk.steps - args.tiling.slots : walk.steps),
        ahead_(walk.At(args.reduces ? 0 : max(walk.steps - 1, 0))) {}

  // May come before AwaitPredecessor.
  NORMD_DEVICE void Anticipate() const {
    if (!IsEarly(args_) || !args_.reduces) return;
    auto at = ahead_;
#pragma unroll 1
    for (int i = min(walk_.steps, kEarlySteps); i > 0; --i) {
      internal::Anticipate<T>(args_, walk_.Offset(at));
      walk_.Advance(at);
    }
  }

  // Starts the first copies: of the way down, or if there is none, of the way
  // back.
  template <typename Fetch>
  NORMD_DEVICE void Start(Fetch fetch) {
    const int count = min(walk_.steps, kDepth);
    if (args_.reduces) {
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        fetch(walk_.Offset(ahead_), first_ + i * stride_, Stays(i));
        CommitCopies();
        walk_.Advance(ahead_);
      }
    } else {
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        fetch(walk_.Offset(ahead_), last_ - i * stride_, true);
        CommitCopies();
        walk_.Retreat(ahead_);
      }
    }
#pragma unroll
    for (int i = 1; i < kDepth; ++i) {
      if (i >= count) CommitCopies();
    }
  }

  template <typename Fetch, typename Use>
  NORMD_DEVICE void Down(Fetch fetch, Use use) {
    SharedAddress vacant = kDepth < args_.tiling.slots ? first_ + kDepth * stride_ : first_;
    auto here = walk_.At(0);
#pragma unroll 1
    for (int next = kDepth; next < walk_.steps + kDepth; ++next) {
      top_ = After(top_);
      AwaitCopies<kDepth - 1>();
      use(here, top_);
      walk_.Advance(here);
      if (next < walk_.steps) {
        if (StashT::kExists && next == args_.tiling.slots) stash_.Save(HeldSlots());
        fetch(walk_.Offset(ahead_), vacant, Stays(next));
        walk_.Advance(ahead_);
        vacant = After(vacant);
      }
      CommitCopies();
    }
  }

  template <typename Fetch, typename Use>
  NORMD_DEVICE void Back(Fetch fetch, Use use) {
    const int slots = args_.tiling.slots;
    auto here = walk_.At(max(walk_.steps - 1, 0));
    if (walk_.steps > slots) ahead_ = walk_.At(walk_.steps - 1 - slots);
#pragma unroll 1
    for (int left = walk_.steps; left > 0; --left) {
      if (StashT::kExists && left == held() && walk_.steps > slots) stash_.Restore(HeldSlots());
      AwaitCopies<kDepth - 1>();
      use(here, top_);
      walk_.Retreat(here);
      if (left > slots + held()) {
        fetch(walk_.Offset(ahead_), top_, true);
        walk_.Retreat(ahead_);
      }
      CommitCopies();
      top_ = top_ == first_ ? last_ : top_ - stride_;
    }
  }

 private:
  NORMD_DEVICE int held() const { return StashT::kExists ? args_.tiling.held : 0; }
  NORMD_DEVICE typename StashT::Slots HeldSlots() const {
    return {first_, held(), stride_, kStreamBytes};
  }
  NORMD_DEVICE bool Stays(int step) const {
    return step >= first_kept_ || (StashT::kExists && step < held());
  }

  NORMD_DEVICE SharedAddress After(SharedAddress slot) const {
    return slot == last_ ? first_ : slot + stride_;
  }

  const WalkArgs& args_;
  const WalkT& walk_;
  const int stride_;
  const SharedAddress first_;
  const SharedAddress last_;
  SharedAddress top_;  // The slot of the latest step.
  const int first_kept_;
  typename WalkT::Cursor ahead_;  // The next step to fetch.
  StashT stash_;
};

}  // namespace normd::internal

#endif  // KERNELS_CUDA_TILE_RING_CUH_
