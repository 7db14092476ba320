// The two ways to walk a tile. Either way a thread keeps the same channels for
// all its steps, so their coefficients and sums stay in registers.
//
// A walk has:
//   kChannels       how many channels a thread holds: element j of a packet
//                   belongs to number j % kChannels
//   steps           how many packets this thread takes
//   Find(step)      where one lies, and which of its elements are ours
//   Channel(c)      the index in the tile of the thread's c-th channel
//   Gather(...)     merges the threads' partials into one for each channel

#ifndef KERNELS_CUDA_WALKS_CUH_
#define KERNELS_CUDA_WALKS_CUH_

#include "kernels/cuda/tile.cuh"

namespace normd::internal {

struct Spot {
  int64_t offset;
  uint32_t mask;
};

// Channels first: `lanes` threads share the runs of one channel.
template <int kElements>
class RunsWalk {
 public:
  static constexpr Walk kWalk = Walk::kRuns;
  static constexpr int kChannels = 1;

  NORMD_DEVICE explicit RunsWalk(const Tile& tile) : args_(tile.args), channel_(static_cast<int>(threadIdx.x)) {
    const Tiling& t = args_.tiling;
    const int lane = args_.lanes.Peel(channel_);
    const int begin = tile.split * t.span;
    first_ = begin + lane;
    steps = channel_ < tile.width ? args_.lanes.Divide(min(t.span, args_.total - begin) - lane + t.lanes - 1) : 0;
    channel_ = min(channel_, tile.width - 1);
    start_ = tile.outer * t.dense.rows * args_.pitch + (tile.first_channel + channel_) * t.dense.length;
  }

  NORMD_DEVICE Spot Find(int step) const {
    const Tiling& t = args_.tiling;
    int row = first_ + step * t.lanes;
    const int packet = args_.packets_per_run.Peel(row);
    const int64_t start = start_ + row * args_.pitch;
    const int phase = static_cast<int>(start) & (kElements - 1);
    Spot spot{start - phase + int64_t{packet} * kElements, kFullMask<kElements>};
    if (!t.aligned) {
      // Counted from the run's end, where lengths past 2^31 do not matter.
      const int slack = (t.packets_per_run * static_cast<uint32_t>(kElements)) - static_cast<uint32_t>(t.dense.length);
      const int left = min(t.packets_per_run - packet, 4) * kElements - slack + phase;
      spot.mask = MaskOf<kElements>(0, left) & (packet == 0 ? ~0U << phase : ~0U);
    }
    return spot;
  }

  NORMD_DEVICE int Channel(int) const { return channel_; }

  template <typename P, typename Own, typename Store>
  NORMD_DEVICE void Gather(const Tile& tile, Own own, Store store) const {
    P* scratch = SharedAt<P>(args_.tiling.shared.scratch);
    P partial = own(0);
    int inputs = args_.tiling.lanes;
    if (inputs % kWarp == 0) {
      MergeLanes(kWarp, partial);
      if (threadIdx.x % kWarp == 0) scratch[threadIdx.x / kWarp] = partial;
      inputs /= kWarp;
    } else {
      scratch[threadIdx.x] = partial;
    }
    __syncthreads();
    MergeMany<P>(tile.width, inputs, [&](int channel, int i) { return scratch[channel * inputs + i]; }, store);
  }

  int steps;

 private:
  const WalkArgs& args_;
  int channel_;
  int first_;
  int64_t start_;
};

// Channels last: `lanes` threads lie across a row, and the block moves down
// `rows_per_step` rows at a time.
template <int kElements>
class InterleavedWalk {
 public:
  static constexpr Walk kWalk = Walk::kInterleaved;
  static constexpr int kChannels = kElements;

  NORMD_DEVICE explicit InterleavedWalk(const Tile& tile) : args_(tile.args), row_(static_cast<int>(threadIdx.x)) {
    const Tiling& t = args_.tiling;
    const int lane = args_.lanes.Peel(row_);
    const int begin = tile.split * t.span;
    const int64_t start = (int64_t{tile.outer} * args_.total + begin + row_) * args_.pitch + tile.first_channel;
    const int phase = static_cast<int>(start) & (kElements - 1);
    column_ = lane * kElements - phase;
    offset_ = start + column_;
    mask_ = row_ < t.rows_per_step ? MaskOf<kElements>(column_, tile.width * t.fold) : 0;
    steps = mask_ == 0 ? 0 : StepsOf(tile, row_);
  }

  NORMD_DEVICE Spot Find(int step) const { return {offset_ + step * args_.step_pitch, mask_}; }

  NORMD_DEVICE int Channel(int j) const {
    int column = mask_ >> j & 1 ? column_ + j : 0;
    return args_.tiling.fold > 1 ? args_.width.Peel(column) : column;
  }

  template <typename P, typename Own, typename Store>
  NORMD_DEVICE void Gather(const Tile& tile, Own own, Store store) const {
    const Tiling& t = args_.tiling;
    float2* scratch = SharedAt<float2>(t.shared.scratch);
    const auto at = [&](int channel, int row) -> float2& {
      return scratch[channel * t.shared.scratch_pitch + static_cast<uint32_t>(channel) / kElements + row];
    };
#pragma unroll
    for (int j = 0; j < kElements; ++j) {
      int folded = t.fold > 1 ? column_ + j : 0;
      const int channel = t.fold > 1 ? args_.width.Peel(folded) : column_ + j;
      if (mask_ >> j & 1) at(channel, row_ * t.fold + folded) = own(j).Pair();
    }
    __syncthreads();
    // The first rows may have had one more step than the rest.
    const int most = StepsOf(tile, 0);
    const int longer = (Rows(tile) - (most - 1) * t.rows_per_step) * t.fold;
    MergeMany<P>(
        tile.width, t.shared.scratch_pitch,
        [&](int channel, int row) {
          return P::FromPair(static_cast<float>(most) - (row < longer ? 0.0F : 1.0F), at(channel, row));
        },
        store);
  }

  int steps;

 private:
  NORMD_DEVICE int Rows(const Tile& tile) const {
    return min(args_.tiling.span, args_.total - tile.split * args_.tiling.span);
  }

  NORMD_DEVICE int StepsOf(const Tile& tile, int row) const {
    return args_.rows_per_step.Divide(Rows(tile) - row + args_.tiling.rows_per_step - 1);
  }

  const WalkArgs& args_;
  int row_;
  int column_;  // Of the packet's first element; negative if that is not ours.
  uint32_t mask_;
  int64_t offset_;
};

// Copies a column of the table for the thread's channels.
template <int kElements, typename WalkT>
NORMD_DEVICE void ReadTable(const WalkArgs& args, const WalkT& walk, int column, float (&values)[WalkT::kChannels]) {
#pragma unroll
  for (int c = 0; c < WalkT::kChannels; ++c) values[c] = Table<kElements>(args, column, walk.Channel(c));
}

}  // namespace normd::internal

#endif  // KERNELS_CUDA_WALKS_CUH_
