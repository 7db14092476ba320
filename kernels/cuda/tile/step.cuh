// What a tile kernel reads and writes in one step. The addend and padding are dealt with here, so
// that the kernels see x + addend as x, and padding as an edge.

#ifndef KERNELS_CUDA_TILE_STEP_CUH_
#define KERNELS_CUDA_TILE_STEP_CUH_

#include "kernels/cuda/tile/addend.cuh"
#include "kernels/cuda/tile/lengths.cuh"

namespace normd::internal {

// A step for element.cuh, in the loop whose variant is V.
template <typename V, typename WalkT>
class TileStep {
  using Move = Mover<V>;
  using Values = typename Move::Values;

 public:
  NORMD_DEVICE TileStep(const TileArgs& args, const WalkT& walk,
                        const RealPositions<WalkT>& positions, const typename WalkT::Cursor& at,
                        Slot slot, Slot residual_slot, Slot small_addend)
      : op_(args.op),
        offset_(walk.Offset(at)),
        slot_(slot),
        residual_slot_(residual_slot),
        addend_slot_(V::Has(op_, kAddend) ? slot : small_addend),
        mask_(walk.Mask(at)),
        real_(mask_) {
    if (!V::Has(op_, kLengths)) return;
    int sample = walk.Line(at);
    const int line = args.lines.per_sample.Peel(sample);
    const int real_positions = positions.Of(sample);
    bad_length_ = V::Can(kBadLength) && real_positions < 0;
    real_ = walk.RealMask(at, line, bad_length_ ? -real_positions : real_positions);
  }

  // The elements that are ours and are not padding.
  NORMD_DEVICE uint32_t real() const { return real_; }

  NORMD_DEVICE void ReadX(Values& x) const {
    Move::ReadSum(op_, slot_, addend_slot_, x);
    if (bad_length_) [[unlikely]]
      Blank(0, NAN, x);
  }

  NORMD_DEVICE void Read(Operand input, Values& values) const {
    Move::Read(op_, input, input == kResidual ? residual_slot_ : slot_, values);
    if (input == kDy && bad_length_) [[unlikely]]
      Blank(0, NAN, values);
  }

  // Zeroes what must stay out of a sum. With a channel for each element, an edge needs none of
  // that, because its sums are thrown away.
  NORMD_DEVICE void KeepReal(Values& values) const {
    if ((WalkT::kChannels == 1 || V::Can(kLengths)) && real_ != kFullMask<V::kElements>)
      Blank(real_, 0, values);
  }

  NORMD_DEVICE void Store(Operand output, Values& values) const {
    if (V::Can(kLengths) && real_ != mask_) Blank(real_, 0, values);
    Move::Store(op_, output, offset_, mask_, values);
  }

 private:
  const Operation& op_;
  const int64_t offset_;
  const Slot slot_;
  const Slot residual_slot_;
  const Slot addend_slot_;
  const uint32_t mask_;
  uint32_t real_;
  bool bad_length_ = false;
};

// Makes a thread's steps, from what the block has to load for them.
template <typename V, bool kBackward, typename WalkT>
class TileSteps {
 public:
  // This comes before the ring starts, so that its small loads do not queue behind the large ones.
  NORMD_DEVICE TileSteps(const Tile& tile, const WalkT& walk) : tile_(tile), walk_(walk) {
    addend_.Ask(tile);
    if (V::Has(tile.op, kLengths)) positions_.Ask(tile, walk);
  }

  // The whole block must call it before the first step. Backward, it ends with a barrier.
  NORMD_DEVICE void Prepare() {
    const bool adds = addend_.Keep(tile_, walk_);
    if constexpr (V::Can(kLengths)) {
      bad_length_ = positions_.Keep(tile_);
    } else if (kBackward || adds) {
      __syncthreads();
    }
  }

  // Calls body with the first of kTileLoopVariants that can run the launch, or else with V.
  template <size_t kRow = 0, typename Body>
  NORMD_DEVICE void WithLoop(const Body& body) const {
    if constexpr (kRow == std::extent_v<decltype(kTileLoopVariants)>) {
      body(V());
    } else {
      constexpr Variant kLoop = kTileLoopVariants[kRow];
      constexpr Features kLeast = kLoop.always | Features(V::kAlways);
      if constexpr (kLoop.Runs(V::kTypes, kLeast) && V::Row().Runs(V::kTypes, kLeast)) {
        using Loop = VariantOf<V::kTypes, kLeast.bits, kLoop.maybe.bits & V::kMaybe>;
        if ((tile_.op.features.bits & ~Loop::kMaybe) == Loop::kAlways && !bad_length_)
          return body(Loop());
      }
      WithLoop<kRow + 1>(body);
    }
  }

  template <typename Loop>
  NORMD_DEVICE TileStep<Loop, WalkT> At(const typename WalkT::Cursor& at, Slot slot,
                                        Slot residual_slot) const {
    return {tile_.args, walk_, positions_, at, slot, residual_slot, addend_.slot()};
  }

 private:
  const Tile& tile_;
  const WalkT& walk_;
  SmallAddend<V, WalkT> addend_;
  RealPositions<WalkT> positions_;
  bool bad_length_ = false;
};

// This stands in for TileSteps where a loop of its own would gain nothing.
template <typename V>
struct OneLoop {
  template <typename Body>
  NORMD_DEVICE void WithLoop(const Body& body) const {
    body(V());
  }
};

}  // namespace normd::internal

#endif  // KERNELS_CUDA_TILE_STEP_CUH_
