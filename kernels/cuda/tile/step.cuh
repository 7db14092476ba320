// What a tile kernel reads and writes in one step. The addend and padding are dealt with here, so
// that the kernels see x + addend as x, and padding as an edge.

#ifndef KERNELS_CUDA_TILE_STEP_CUH_
#define KERNELS_CUDA_TILE_STEP_CUH_

#include "kernels/cuda/tile/addend.cuh"
#include "kernels/cuda/tile/lengths.cuh"
#include "kernels/cuda/tile/loop.cuh"

namespace normd::internal {

template <typename Move, bool kBackward, typename WalkT, typename Loop>
class TileStep {
  static constexpr bool kAdds =
      WalkT::kExtended ? Loop::kGeneral : !kBackward || WalkT::kAddsBackward;
  // Whether the addend and what comes with it may have the shape of x.
  static constexpr bool kAddsFull = kAdds && WalkT::kExtended;
  static constexpr int kElements = Move::kElements;
  using Values = typename Move::Values;

 public:
  NORMD_DEVICE TileStep(const TileArgs& args, const WalkT& walk,
                        const RealPositions<WalkT>& positions, const typename WalkT::Cursor& at,
                        Slot slot, Slot small_addend)
      : args_(args),
        op_(args.op),
        offset_(walk.Offset(at)),
        slot_(slot),
        addend_slot_(kAddsFull && op_.addend.data != nullptr ? slot : small_addend),
        mask_(walk.Mask(at)),
        real_(mask_) {
    if (!WalkT::kExtended || (Loop::kGeneral && args.lines.lengths == nullptr)) return;
    int sample = walk.Line(at);
    const int line = args.lines.per_sample.Peel(sample);
    const int real_positions = positions.Of(sample);
    bad_length_ = Loop::kGeneral && real_positions < 0;
    real_ = walk.RealMask(at, line, bad_length_ ? -real_positions : real_positions);
  }

  // The elements that are ours and are not padding.
  NORMD_DEVICE uint32_t real() const { return real_; }

  NORMD_DEVICE void ReadX(Values& x) const {
    if constexpr (kAdds) {
      Move::template ReadSum<Loop::kGeneral>(op_, slot_, addend_slot_, x);
    } else {
      Move::Read(op_.x, slot_, x);
    }
    FillWithNanIfBadLength(x);
  }

  NORMD_DEVICE void ReadDy(Values& dy) const {
    Move::Read(op_.dy, slot_, dy);
    FillWithNanIfBadLength(dy);
  }

  // Zeroes what must stay out of a sum. With a channel for each element, an edge needs none of
  // that, because its sums are thrown away.
  NORMD_DEVICE void KeepReal(Values& first, Values& second) const {
    if ((WalkT::kChannels > 1 && !WalkT::kExtended) || real_ == kFullMask<kElements>) return;
    Blank(real_, 0, first);
    Blank(real_, 0, second);
  }

  NORMD_DEVICE void Store(const FullOperand& output, Values& values) const {
    ClearPadding(values);
    Move::Store(op_, output, offset_, mask_, values);
  }

  NORMD_DEVICE bool WritesSum() const { return kAddsFull && op_.sum.data != nullptr; }

  NORMD_DEVICE void StoreDx(Values& dx, AddendSums<WalkT, kElements>& addend_sums) const {
    if (kAddsFull && op_.dsum.data != nullptr) Move::Add(op_.dsum, slot_, dx);
    ClearPadding(dx);
    if (!Loop::kGeneral || op_.out.data != nullptr) Move::Store(op_, op_.out, offset_, mask_, dx);
    if (kAddsFull && op_.daddend.data != nullptr) Move::Store(op_, op_.daddend, offset_, mask_, dx);
    if (kAdds) addend_sums.Add(mask_, dx);
  }

 private:
  NORMD_DEVICE void FillWithNanIfBadLength(Values& values) const {
    if (WalkT::kExtended && bad_length_) [[unlikely]]
      Blank(0, NAN, values);
  }

  NORMD_DEVICE void ClearPadding(Values& values) const {
    if (WalkT::kExtended && real_ != mask_) Blank(real_, 0, values);
  }

  const TileArgs& args_;
  const Operation& op_;
  const int64_t offset_;
  const Slot slot_;
  const Slot addend_slot_;
  const uint32_t mask_;
  uint32_t real_;
  bool bad_length_ = false;
};

// Makes a thread's steps, from what the block has to load for them.
template <typename Move, bool kBackward, typename WalkT>
class TileSteps {
  static constexpr bool kAdds = !kBackward || WalkT::kAddsBackward;

 public:
  // This comes before the ring starts, so that its small loads do not queue behind the large ones.
  NORMD_DEVICE TileSteps(const Tile& tile, const WalkT& walk)
      : tile_(tile), walk_(walk), usual_(tile.args.usual) {
    if (kAdds) addend_.Ask(tile);
    if (WalkT::kExtended) positions_.Ask(tile, walk);
  }

  // The whole block must call it before the first step. Backward, it ends with a barrier.
  NORMD_DEVICE void Prepare() {
    const bool adds = kAdds && addend_.Keep(tile_, walk_);
    if constexpr (WalkT::kExtended) {
      usual_ &= !positions_.Keep(tile_);
    } else if (kBackward || adds) {
      __syncthreads();
    }
  }

  NORMD_DEVICE PickLoop<WalkT> Loops() const { return {tile_.op, usual_}; }

  template <typename Loop>
  NORMD_DEVICE TileStep<Move, kBackward, WalkT, Loop> At(Loop, const typename WalkT::Cursor& at,
                                                         Slot slot) const {
    return {tile_.args, walk_, positions_, at, slot, addend_.slot()};
  }

 private:
  const Tile& tile_;
  const WalkT& walk_;
  SmallAddend<Move, WalkT> addend_;
  RealPositions<WalkT> positions_;
  bool usual_;  // As in TileArgs, and no length that the block meets is bad.
};

}  // namespace normd::internal

#endif  // KERNELS_CUDA_TILE_STEP_CUH_
