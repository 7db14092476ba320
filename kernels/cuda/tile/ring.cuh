#ifndef KERNELS_CUDA_TILE_RING_CUH_
#define KERNELS_CUDA_TILE_RING_CUH_

#include "kernels/cuda/move.cuh"
#include "kernels/cuda/tile/args.h"
#include "kernels/cuda/tile/stash.cuh"

namespace normd::internal {

// One thread's own packets in shared memory: its prefetch queue on the way down the data, and its
// cache on the way back. The way down leaves the last `slots` steps on the chip. The way back
// starts with those, and refills each slot with an earlier step, which is the order in which L2
// still has them. The first `held` steps wait in registers, and are not read again either.
//
// The residual passes through a short ring of its own, so that it takes no room from the cache.
//
// Both ways call use(cursor, slot, residual slot) once a step's packets have landed.
template <typename Move, bool kBackward, typename WalkT, Hold kHold>
class Ring {
  static constexpr int kInFlight = StepsInFlight(kBackward);
  using StashT = Stash<MostHeldSteps(kHold, kBackward), kBackward ? 2 : 1>;
  static_assert(StepsInFlight(true) == kResidualSlots);

 public:
  NORMD_DEVICE Ring(const TileArgs& args, const WalkT& walk)
      : args_(args),
        op_(args.op),
        walk_(walk),
        stride_(Threads() * Move::kSlotPitch),
        first_(Move::FirstSlot()),
        last_(first_ + (args.slots - 1) * stride_),
        top_(last_),
        first_kept_(op_.applies ? walk.steps - args.slots : walk.steps),
        ahead_(walk.At(op_.reduces ? 0 : max(walk.steps - 1, 0))) {}

  // Starts the first copies of the way down or, if there is none, of the way back.
  NORMD_DEVICE void Start() {
    const int count = min(walk_.steps, kInFlight);
    if (op_.reduces) {
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        FetchDown(i, first_ + i * stride_);
        CommitCopies();
      }
    } else {
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        if (args_.residual_on_way_back && i < kResidualSlots)
          FetchResidual(walk_.steps - 1 - i, walk_.Offset(ahead_), true);
        FetchBack(last_ - i * stride_);
        CommitCopies();
      }
    }
#pragma unroll
    for (int i = 1; i < kInFlight; ++i) {
      if (i >= count) CommitCopies();
    }
  }

  template <typename Use>
  NORMD_DEVICE void Down(Use use) {
    Slot vacant = kInFlight < args_.slots ? first_ + kInFlight * stride_ : first_;
    auto here = walk_.At(0);
#pragma unroll 1
    for (int next = kInFlight; next < walk_.steps + kInFlight; ++next) {
      top_ = After(top_);
      AwaitCopies<kInFlight - 1>();
      use(here, top_, ResidualSlot(next));
      walk_.Advance(here);
      if (next < walk_.steps) {
        if (StashT::kExists && next == args_.slots) stash_.Save(HeldSlots());
        FetchDown(next, vacant);
        vacant = After(vacant);
      }
      CommitCopies();
    }
  }

  template <typename Use>
  NORMD_DEVICE void Back(Use use) {
    const int slots = args_.slots;
    auto here = walk_.At(max(walk_.steps - 1, 0));
    if (walk_.steps > slots) ahead_ = walk_.At(walk_.steps - 1 - slots);
#pragma unroll 1
    for (int left = walk_.steps; left > 0; --left) {
      if (StashT::kExists && left == held() && walk_.steps > slots) stash_.Restore(HeldSlots());
      AwaitCopies<kInFlight - 1>();
      if (!kBackward && args_.residual_on_way_back) AwaitCopies<kResidualSlots - 1>();
      use(here, top_, ResidualSlot(left - 1));
      walk_.Retreat(here);
      if (args_.residual_on_way_back && left > kResidualSlots) {
        auto earlier = here;
#pragma unroll
        for (int i = 1; i < kResidualSlots; ++i) walk_.Retreat(earlier);
        FetchResidual(left - 1, walk_.Offset(earlier), true);
      }
      if (left > slots + held()) FetchBack(top_);
      CommitCopies();
      top_ = top_ == first_ ? last_ : top_ - stride_;
    }
  }

 private:
  NORMD_DEVICE void FetchDown(int step, Slot slot) {
    const int64_t offset = walk_.Offset(ahead_);
    // A step that stays on the chip is not fetched again, so L2 can drop it.
    const bool stays = step >= first_kept_ || (StashT::kExists && step < held());
    Move::Fetch(op_, op_.x, offset, slot, stays);
    if (kBackward) Move::Fetch(op_, op_.dy, offset, slot, stays || args_.stores_gradient);
    if (op_.residual.data != nullptr) {
      // Forward needs the residual only on the way back, which starts with the last steps.
      const bool last = step >= walk_.steps - kResidualSlots;
      if (kBackward || last) FetchResidual(step, offset, last || !args_.residual_on_way_back);
    }
    walk_.Advance(ahead_);
  }

  NORMD_DEVICE void FetchBack(Slot slot) {
    Move::Fetch(op_, op_.x, walk_.Offset(ahead_), slot, true);
    if (kBackward) Move::Fetch(op_, args_.dy_on_way_back, walk_.Offset(ahead_), slot, true);
    walk_.Retreat(ahead_);
  }

  NORMD_DEVICE void FetchResidual(int step, int64_t offset, bool last_use) const {
    Move::Fetch(op_, op_.residual, offset, ResidualSlot(step), last_use);
  }

  NORMD_DEVICE Slot ResidualSlot(int step) const {
    return first_ + (step & (kResidualSlots - 1)) * stride_;
  }

  NORMD_DEVICE int held() const { return StashT::kExists ? args_.held : 0; }
  NORMD_DEVICE typename StashT::Slots HeldSlots() const {
    return {first_, held(), stride_, op_.dy.shared_offset};
  }

  NORMD_DEVICE Slot After(Slot slot) const { return slot == last_ ? first_ : slot + stride_; }

  const TileArgs& args_;
  const Operation& op_;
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
