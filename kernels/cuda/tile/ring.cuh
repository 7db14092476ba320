#ifndef KERNELS_CUDA_TILE_RING_CUH_
#define KERNELS_CUDA_TILE_RING_CUH_

#include "kernels/cuda/move.cuh"
#include "kernels/cuda/tile/args.h"
#include "kernels/cuda/tile/stash.cuh"

namespace normd::internal {

// One thread's own packets in shared memory: its prefetch queue on the way
// down the data, and its cache on the way back. The way down leaves the last
// `slots` steps on chip. The way back starts with those, and refills each slot
// with an earlier step, which is the order in which L2 still has them. The first
// `held` steps wait in registers, and are not read again either.
//
// fetch(offset, slot, stays) starts a step's copies; `stays` says that it will
// not be fetched again. use(cursor, slot) is called once they have landed.
template <typename Move, bool kBackward, typename WalkT, Hold kHold>
class Ring {
  static constexpr int kInFlight = StepsInFlight(kBackward);
  using StashT = Stash<MostHeldSteps(kHold, kBackward), kBackward ? 2 : 1>;

 public:
  NORMD_DEVICE Ring(const TileArgs& args, const WalkT& walk)
      : args_(args),
        walk_(walk),
        stride_(Threads() * Move::kSlotPitch),
        first_(Move::FirstSlot()),
        last_(first_ + (args.slots - 1) * stride_),
        top_(last_),
        first_kept_(args.op.applies ? walk.steps - args.slots : walk.steps),
        ahead_(walk.At(args.op.reduces ? 0 : max(walk.steps - 1, 0))) {}

  // May come before AwaitPredecessor.
  NORMD_DEVICE void Anticipate() const {
    if (!IsEarly(args_.op) || !args_.op.reduces) return;
    auto at = ahead_;
#pragma unroll 1
    for (int i = min(walk_.steps, kEarlySteps); i > 0; --i) {
      Move::Anticipate(args_.op, walk_.Offset(at));
      walk_.Advance(at);
    }
  }

  // Starts the first copies: of the way down, or if there is none, of the way
  // back.
  template <typename Fetch>
  NORMD_DEVICE void Start(Fetch fetch) {
    const int count = min(walk_.steps, kInFlight);
    if (args_.op.reduces) {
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
    for (int i = 1; i < kInFlight; ++i) {
      if (i >= count) CommitCopies();
    }
  }

  template <typename Fetch, typename Use>
  NORMD_DEVICE void Down(Fetch fetch, Use use) {
    Slot vacant = kInFlight < args_.slots ? first_ + kInFlight * stride_ : first_;
    auto here = walk_.At(0);
#pragma unroll 1
    for (int next = kInFlight; next < walk_.steps + kInFlight; ++next) {
      top_ = After(top_);
      AwaitCopies<kInFlight - 1>();
      use(here, top_);
      walk_.Advance(here);
      if (next < walk_.steps) {
        if (StashT::kExists && next == args_.slots) stash_.Save(HeldSlots());
        fetch(walk_.Offset(ahead_), vacant, Stays(next));
        walk_.Advance(ahead_);
        vacant = After(vacant);
      }
      CommitCopies();
    }
  }

  template <typename Fetch, typename Use>
  NORMD_DEVICE void Back(Fetch fetch, Use use) {
    const int slots = args_.slots;
    auto here = walk_.At(max(walk_.steps - 1, 0));
    if (walk_.steps > slots) ahead_ = walk_.At(walk_.steps - 1 - slots);
#pragma unroll 1
    for (int left = walk_.steps; left > 0; --left) {
      if (StashT::kExists && left == held() && walk_.steps > slots) stash_.Restore(HeldSlots());
      AwaitCopies<kInFlight - 1>();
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
  NORMD_DEVICE int held() const { return StashT::kExists ? args_.held : 0; }
  NORMD_DEVICE typename StashT::Slots HeldSlots() const {
    return {first_, held(), stride_, args_.op.dy.shared_offset};
  }
  NORMD_DEVICE bool Stays(int step) const {
    return step >= first_kept_ || (StashT::kExists && step < held());
  }

  NORMD_DEVICE Slot After(Slot slot) const { return slot == last_ ? first_ : slot + stride_; }

  const TileArgs& args_;
  const WalkT& walk_;
  const int stride_;
  const Slot first_;
  const Slot last_;
  Slot top_;  // The slot of the latest step.
  const int first_kept_;
  typename WalkT::Cursor ahead_;  // The next step to fetch.
  StashT stash_;
};

}  // namespace normd::internal

#endif  // KERNELS_CUDA_TILE_RING_CUH_
