// What a tile kernel reads and writes in one step. The addend and padding are dealt with here, so
// that the kernels see x + addend as x, and padding as an edge.

#ifndef KERNELS_CUDA_TILE_STEP_CUH_
#define KERNELS_CUDA_TILE_STEP_CUH_

#include "kernels/cuda/tile/addend.cuh"

namespace normd::internal {

template <typename Move, typename WalkT>
class TileStep {
  static constexpr int kElements = Move::kElements;
  using Values = typename Move::Values;

 public:
  // `first` is the thread's first slot, which holds a small addend.
  NORMD_DEVICE TileStep(const TileArgs& args, const WalkT& walk, const typename WalkT::Cursor& at,
                        Slot slot, Slot first)
      : args_(args),
        op_(args.op),
        offset_(walk.Offset(at)),
        slot_(slot),
        addend_slot_(WalkT::kExtended && op_.addend.data != nullptr ? slot : first),
        mask_(walk.Mask(at)),
        real_(mask_) {
    if (!WalkT::kExtended || args.lines.lengths == nullptr) return;
    int sample = walk.Line(at);
    const int line = args.lines.per_sample.Peel(sample);
    const auto length = static_cast<uint64_t>(args.lines.lengths[sample]);
    const auto extent = static_cast<uint32_t>(args.lines.padding.extent);
    bad_length_ = length > extent;
    const uint32_t steps = bad_length_ ? extent : static_cast<uint32_t>(length);
    real_ = walk.RealMask(
        at, line,
        static_cast<int>(steps) * static_cast<int>(args.lines.padding.positions_per_step));
  }

  // The elements that are ours and are not padding.
  NORMD_DEVICE uint32_t real() const { return real_; }

  NORMD_DEVICE void ReadX(Values& x) const {
    Move::ReadSum(op_, slot_, addend_slot_, x);
    Spoil(x);
  }

  NORMD_DEVICE void ReadDy(Values& dy) const {
    Move::Read(op_.dy, slot_, dy);
    Spoil(dy);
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

  // `certain` says that the launch has a dx to write.
  NORMD_DEVICE void StoreDx(bool certain, Values& dx) const {
    if (WalkT::kExtended && op_.dsum.data != nullptr) Move::Add(op_.dsum, slot_, dx);
    ClearPadding(dx);
    if (certain || op_.out.data != nullptr) Move::Store(op_, op_.out, offset_, mask_, dx);
    if (WalkT::kExtended && op_.daddend.data != nullptr)
      Move::Store(op_, op_.daddend, offset_, mask_, dx);
    AddendSums<WalkT, kElements>::Add(args_, mask_, dx);
  }

 private:
  NORMD_DEVICE void Spoil(Values& values) const {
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

// One element's share of each of a tile's statistics, from the lengths if there is padding.
template <typename WalkT>
class Shares {
 public:
  // Whole warps must construct it.
  NORMD_DEVICE explicit Shares(const TileArgs& args) : args_(args) {
    const TileArgs::Lines& lines = args.lines;
    if (!padded() || !lines.padding.spans_samples) return;
#pragma unroll 1
    for (int sample = static_cast<int>(threadIdx.x % kWarp); sample < lines.padding.samples;
         sample += kWarp) {
      all_steps_ += lines.padding.Steps(lines.lengths[sample]);
    }
    AddLanes(5, all_steps_);
  }

  NORMD_DEVICE float Of(int statistic) const {
    if (!padded()) return args_.op.share;
    const TileArgs::Lines& lines = args_.lines;
    const int64_t steps =
        lines.padding.spans_samples
            ? all_steps_
            : lines.padding.Steps(lines.lengths[lines.statistics_per_sample.Divide(statistic)]);
    return FastReciprocal(fmaxf(static_cast<float>(steps * lines.padding.count_per_step), 1));
  }

 private:
  NORMD_DEVICE bool padded() const { return WalkT::kExtended && args_.lines.lengths != nullptr; }

  const TileArgs& args_;
  int64_t all_steps_ = 0;
};

}  // namespace normd::internal

#endif  // KERNELS_CUDA_TILE_STEP_CUH_
