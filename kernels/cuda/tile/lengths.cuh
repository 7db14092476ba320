// What a tile kernel learns from the lengths of a padded batch.

#ifndef KERNELS_CUDA_TILE_LENGTHS_CUH_
#define KERNELS_CUDA_TILE_LENGTHS_CUH_

#include "kernels/cuda/tile/tile.cuh"

namespace normd::internal {

// The real positions of the samples that a block meets. They are kept in shared memory, because a
// load from global memory in each step would wait behind all the copies that are in flight.
template <typename WalkT>
class RealPositions {
 public:
  // Starts to load the length of this thread's first sample.
  NORMD_DEVICE void Ask(const Tile& tile, const WalkT& walk) {
    const TileArgs::Lines& lines = tile.args.lines;
    const int first = lines.per_sample.Divide(walk.FirstLine(tile));
    table_ = SharedAt<int>(tile.args.shared.positions) - first;
    sample_ = first + static_cast<int>(threadIdx.x);
    end_ = min(first + lines.tile_samples, static_cast<int>(lines.padding.samples));
    if (sample_ < end_) length_ = lines.lengths[sample_];
  }

  // Fills the table, and returns whether it holds a bad length. The whole block must call it.
  NORMD_DEVICE bool Keep(const Tile& tile) {
    const TileArgs::Lines& lines = tile.args.lines;
    bool bad = false;
#pragma unroll 1
    while (sample_ < end_) {
      const auto positions = static_cast<int>(lines.padding.Positions(length_));
      bad |= !lines.padding.Allows(length_);
      table_[sample_] = lines.padding.Allows(length_) ? positions : -positions;
      sample_ += Threads();
      if (sample_ < end_) length_ = lines.lengths[sample_];
    }
    return __syncthreads_or(bad) != 0;
  }

  // This is negated for a sample whose length is bad.
  NORMD_DEVICE int Of(int sample) const { return table_[sample]; }

 private:
  int* table_ = SharedAt<int>(0);
  int sample_ = 0;
  int end_ = 0;
  int64_t length_ = 0;
};

// One element's share of each of a tile's statistics, from the lengths if there is padding.
template <typename V>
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
  NORMD_DEVICE bool padded() const { return V::Has(args_.op, kLengths); }

  const TileArgs& args_;
  int64_t all_steps_ = 0;
};

}  // namespace normd::internal

#endif  // KERNELS_CUDA_TILE_LENGTHS_CUH_
