#ifndef KERNELS_CUDA_TILE_RING_CUH_
#define KERNELS_CUDA_TILE_RING_CUH_

#include "kernels/cuda/element.cuh"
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
// Both ways call use(loop, cursor, slot, residual slot) once a step's packets have landed. They get
// `loop` from loops.WithLoop.
template <typename V, bool kBackward, typename WalkT, RegisterCache kCache>
class Ring {
  using Move = Mover<V>;
  static constexpr int kInFlight = StepsInFlight(kBackward);
  using StashT = Stash<MostHeldSteps(kCache, kBackward), kBackward ? 2 : 1>;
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
        first_kept_(V::Always(kGlobalSums) ? 0 : walk.steps - (op_.applies ? args.slots : 0)),
        ahead_(walk.At(op_.reduces ? 0 : max(walk.steps - 1, 0))) {}

  // This comes before Enter. Asking for more steps gains nothing.
  NORMD_DEVICE void PrefetchToL2() const {
    if (!IsEarly(op_) || !op_.reduces) return;
    auto at = ahead_;
#pragma unroll
    for (int i = 0; i < 2; ++i, walk_.Advance(at)) {
      if (i < walk_.steps) internal::PrefetchToL2(op_[kX], walk_.Offset(at));
    }
  }

  // Starts the first copies of the way down or, if there is none, of the way back.
  NORMD_DEVICE void Start() {
    const int count = min(walk_.steps, kInFlight);
    int groups = 0;
    if (op_.reduces) {
      // Down closes the last group.
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        FetchDown<V>(i, first_ + i * stride_);
        if (i < kInFlight - 1) CommitCopies();
      }
      groups = min(count + 1, kInFlight);
    } else {
#pragma unroll 1
      for (; groups < count; ++groups) {
        if (args_.residual_on_way_back && groups < kResidualSlots)
          FetchResidual(walk_.steps - 1 - groups, walk_.Offset(ahead_), true);
        FetchBack<V>(last_ - groups * stride_);
        CommitCopies();
      }
    }
#pragma unroll 1
    for (; groups < kInFlight; ++groups) CommitCopies();
  }

  template <typename Loops, typename Use>
  NORMD_DEVICE void Down(const Loops& loops, Use use) {
    Slot vacant = kInFlight < args_.slots ? first_ + kInFlight * stride_ : first_;
    auto here = walk_.At(0);
    int next = kInFlight - 1;
    const int last = walk_.steps + next;
    // The first slots go to the registers just before the ring wraps.
#pragma unroll 1
    for (int end = Stashes() ? args_.slots : last;; end = last) {
      loops.WithLoop([&]<typename Loop>(Loop loop) {
#pragma unroll 1
        for (; next < end; ++next) {
          if (next >= kInFlight && next < walk_.steps) {
            FetchDown<Loop>(next, vacant);
            vacant = After(vacant);
          }
          CommitCopies();
          top_ = After(top_);
          AwaitCopies<kInFlight - 1>();
          use(loop, here, top_, ResidualSlot(next + 1));
          walk_.Advance(here);
        }
      });
      if (!StashT::kExists || end == last) break;
      stash_.Save(HeldSlots());
    }
    // Forward needs the residual only on the way back, which starts with the last steps.
    if (!kBackward && args_.residual_on_way_back) FetchLastResiduals(here);
  }

  template <typename Loops, typename Use>
  NORMD_DEVICE void Back(const Loops& loops, Use use) {
    const int kept = args_.slots + held();
    auto here = walk_.At(max(walk_.steps - 1, 0));
    if (walk_.steps > args_.slots) ahead_ = walk_.At(walk_.steps - 1 - args_.slots);
    int left = walk_.steps;
#pragma unroll 1
    for (int end = Stashes() ? held() : 0;; end = 0) {
      loops.WithLoop([&]<typename Loop>(Loop loop) {
        const bool residual = Loop::Can(kResidual) && args_.residual_on_way_back;
#pragma unroll 1
        for (; left > end; --left) {
          AwaitCopies<kInFlight - 1>();
          if (!kBackward && residual) AwaitCopies<kResidualSlots - 1>();
          use(loop, here, top_, ResidualSlot(left - 1));
          walk_.Retreat(here);
          if (residual && left > kResidualSlots) {
            auto earlier = here;
#pragma unroll
            for (int i = 1; i < kResidualSlots; ++i) walk_.Retreat(earlier);
            FetchResidual(left - 1, walk_.Offset(earlier), true);
          }
          if (left > kept) FetchBack<Loop>(top_);
          CommitCopies();
          top_ = top_ == first_ ? last_ : top_ - stride_;
        }
      });
      if (!StashT::kExists || end == 0) break;
      stash_.Restore(HeldSlots());
    }
  }

 private:
  template <typename Loop>
  NORMD_DEVICE void FetchDown(int step, Slot slot) {
    const int64_t offset = walk_.Offset(ahead_);
    // A step that stays on the chip is not fetched again, so L2 can drop it.
    const bool stays = step >= first_kept_ || (StashT::kExists && step < held());
    ForEachInput<Loop, kBackward>(op_, [&](Operand input) {
      const bool replaced = input == kDy && Loop::Has(op_, kStoresGradient);
      Mover<Loop>::Fetch(op_, input, offset, slot, stays || replaced);
    });
    if (kBackward && Loop::Has(op_, kResidual)) {
      FetchResidual(step, offset,
                    step >= walk_.steps - kResidualSlots || !args_.residual_on_way_back);
    }
    walk_.Advance(ahead_);
  }

  template <typename Loop>
  NORMD_DEVICE void FetchBack(Slot slot) {
    ForEachInput<Loop, kBackward>(op_, [&](Operand input) {
      const void* data = input == kDy ? args_.dy_on_way_back : op_[input].data;
      Mover<Loop>::FetchFrom(data, op_, input, walk_.Offset(ahead_), slot, true);
    });
    walk_.Retreat(ahead_);
  }

  NORMD_DEVICE void FetchLastResiduals(typename WalkT::Cursor past_end) const {
#pragma unroll 1
    for (int step = walk_.steps - 1; step >= walk_.steps - kResidualSlots; --step) {
      walk_.Retreat(past_end);
      if (step >= 0) FetchResidual(step, walk_.Offset(past_end), true);
      CommitCopies();
    }
  }

  NORMD_DEVICE void FetchResidual(int step, int64_t offset, bool last_use) const {
    Move::Fetch(op_, kResidual, offset, ResidualSlot(step), last_use);
  }

  NORMD_DEVICE Slot ResidualSlot(int step) const {
    return first_ + (step & (kResidualSlots - 1)) * stride_;
  }

  NORMD_DEVICE int held() const { return StashT::kExists ? args_.held : 0; }
  NORMD_DEVICE bool Stashes() const { return held() > 0 && walk_.steps > args_.slots; }
  NORMD_DEVICE typename StashT::Slots HeldSlots() const {
    return {first_, held(), stride_, op_[kDy].shared_offset};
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
