// The two ways to walk a tile. Either way a thread keeps the same channels for
// all its steps, so their coefficients and sums stay in registers.
//
// A walk has:
//   kChannels     how many channels a thread holds: element j of a packet
//                 belongs to number j % kChannels
//   steps         how many packets this thread takes
//   Cursor        a step's place: At, Advance and Retreat make one, Offset says
//                 where its packet lies, and Mask which elements are ours
//   Table         a per-channel value in shared memory, which one thread works
//                 out, and ReadTable copies for all the threads on that channel
//   Gather        turns own(c) of every thread into calls of
//                 post(channel * slices + slice, channel, partial)

#ifndef KERNELS_CUDA_TILE_WALKS_CUH_
#define KERNELS_CUDA_TILE_WALKS_CUH_

#include "kernels/cuda/tile/tile.cuh"

namespace normd::internal {

NORMD_DEVICE float* TableColumn(const WalkArgs& args, int column) {
  return SharedAt<float>(args.tiling.shared.table) + column * args.tiling.shared.table_pitch;
}

// Channels first: `lanes` threads share the runs of one channel.
template <int kElements, bool kIsPlain>
class RunsWalk {
 public:
  static constexpr Walk kWalk = Walk::kRuns;
  static constexpr bool kPlain = kIsPlain;
  static constexpr int kChannels = 1;

  struct Cursor {
    int64_t run;  // Where it starts.
    int packet;
  };

  NORMD_DEVICE explicit RunsWalk(const Tile& tile)
      : args_(tile.args), channel_(static_cast<int>(threadIdx.x)) {
    const Tiling& t = args_.tiling;
    const int lane = args_.lanes.Peel(channel_);
    const int begin = tile.split * t.span;
    first_ = begin + lane;
    steps = channel_ < tile.width
                ? args_.lanes.Divide(min(t.span, args_.total - begin) - lane + t.lanes - 1)
                : 0;
    channel_ = min(channel_, tile.width - 1);
    start_ =
        tile.outer * t.dense.rows * args_.pitch + (tile.first_channel + channel_) * t.dense.length;
  }

  NORMD_DEVICE Cursor At(int step) const {
    int row = first_ + step * args_.tiling.lanes;
    const int packet = args_.packets_per_run.Peel(row);
    return {start_ + row * args_.pitch, packet};
  }

  NORMD_DEVICE void Advance(Cursor& at) const {
    at = {at.run + args_.step_pitch, at.packet + args_.step_packets};
    if (at.packet >= args_.tiling.packets_per_run)
      at = {at.run + args_.pitch, at.packet - args_.tiling.packets_per_run};
  }

  NORMD_DEVICE void Retreat(Cursor& at) const {
    at = {at.run - args_.step_pitch, at.packet - args_.step_packets};
    if (at.packet < 0) at = {at.run - args_.pitch, at.packet + args_.tiling.packets_per_run};
  }

  NORMD_DEVICE int64_t Offset(const Cursor& at) const {
    return (kPlain ? at.run : at.run & -kElements) + int64_t{at.packet} * kElements;
  }

  NORMD_DEVICE uint32_t Mask(const Cursor& at) const {
    const Tiling& t = args_.tiling;
    const int phase = static_cast<int>(at.run) & (kElements - 1);
    // Counted from the run's end, where lengths past 2^31 do not matter.
    const int slack = t.packets_per_run * static_cast<uint32_t>(kElements) -
                      static_cast<uint32_t>(t.dense.length);
    const int left = min(t.packets_per_run - at.packet, 4) * kElements - slack + phase;
    return kPlain ? kFullMask<kElements>
                  : MaskOf<kElements>(0, left) & (at.packet == 0 ? ~0U << phase : ~0U);
  }

  NORMD_DEVICE float& Table(int column, int channel) const {
    return TableColumn(args_, column)[channel];
  }
  NORMD_DEVICE void ReadTable(int column, float (&values)[1]) const {
    values[0] = Table(column, channel_);
  }

  template <typename P, typename Own, typename Post>
  NORMD_DEVICE void Gather(const Tile& tile, Own own, Post post) const {
    const int thread = static_cast<int>(threadIdx.x);
    const int shift = args_.tiling.lanes % kWarp == 0 ? 5 : 0;
    const P partial = own(0).MergeLanes(shift);
    if (thread >> shift << shift == thread && thread < tile.width * args_.tiling.lanes) {
      post(thread >> shift, channel_, partial);
    }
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
template <int kElements, bool kIsPlain>
class InterleavedWalk {
 public:
  static constexpr Walk kWalk = Walk::kInterleaved;
  static constexpr bool kPlain = kIsPlain;
  static constexpr int kChannels = kElements;

  using Cursor = int64_t;

  NORMD_DEVICE explicit InterleavedWalk(const Tile& tile)
      : args_(tile.args), row_(static_cast<int>(threadIdx.x)) {
    const Tiling& t = args_.tiling;
    const int lane = args_.lanes.Peel(row_);
    const int begin = tile.split * t.span;
    const int64_t start =
        (int64_t{tile.outer} * args_.total + begin + row_) * args_.pitch + tile.first_channel;
    column_ = lane * kElements - (kPlain ? 0 : static_cast<int>(start) & (kElements - 1));
    offset_ = start + column_;
    mask_ = kPlain ? (column_ < tile.width ? kFullMask<kElements> : 0)
                   : MaskOf<kElements>(column_, tile.width * t.fold);
    if (row_ >= t.rows_per_step) mask_ = 0;
    steps = mask_ == 0 ? 0 : StepsOf(tile, row_);
  }

  NORMD_DEVICE Cursor At(int step) const { return offset_ + step * args_.step_pitch; }
  NORMD_DEVICE void Advance(Cursor& at) const { at += args_.step_pitch; }
  NORMD_DEVICE void Retreat(Cursor& at) const { at -= args_.step_pitch; }
  NORMD_DEVICE int64_t Offset(Cursor at) const { return at; }
  NORMD_DEVICE uint32_t Mask(Cursor) const { return mask_; }

  // Where a thread reads one value at a time, gaps keep it off others' banks.
  NORMD_DEVICE float& Table(int column, int channel) const {
    return TableColumn(args_,
                       column)[channel + (kPlain ? 0 : static_cast<uint32_t>(channel) / kElements)];
  }

  NORMD_DEVICE void ReadTable(int column, float (&values)[kElements]) const {
    if constexpr (kPlain) {
      const auto all = *reinterpret_cast<const Floats*>(&Table(column, column_));
      all.Unpack(values);
    } else {
#pragma unroll
      for (int j = 0; j < kElements; ++j) {
        int place = mask_ >> j & 1 ? column_ + j : 0;
        values[j] = Table(column, args_.width.Peel(place));
      }
    }
  }

  // A transposition: a thread gives one row of several channels, and takes
  // several rows of one channel.
  template <typename P, typename Own, typename Post>
  NORMD_DEVICE void Gather(const Tile& tile, Own own, Post post) const {
    const Tiling& t = args_.tiling;
    float* scratch = SharedAt<float>(t.shared.scratch);
    const int pitch = t.shared.scratch_pitch;
    const int plane = t.shared.scratch_plane;
    float firsts[kElements], seconds[kElements];
#pragma unroll
    for (int j = 0; j < kElements; ++j) {
      const float2 pair = own(j).Pair();
      firsts[j] = pair.x;
      seconds[j] = pair.y;
      if (kPlain || (mask_ >> j & 1) == 0) continue;
      int folded = column_ + j;
      const int channel = args_.width.Peel(folded);
      float* to = scratch + (row_ * t.fold + folded) * pitch + channel;
      to[0] = pair.x;
      to[plane] = pair.y;
    }
    if (kPlain && mask_ != 0) {
      *reinterpret_cast<Floats*>(scratch + row_ * pitch + column_) = Floats::Pack(firsts);
      *reinterpret_cast<Floats*>(scratch + row_ * pitch + column_ + plane) = Floats::Pack(seconds);
    }
    // The first rows may have had one more step than the rest.
    const int first_steps = StepsOf(tile, 0);
    const auto most = static_cast<float>(first_steps);
    const int longer = (Rows(tile) - (first_steps - 1) * t.rows_per_step) * t.fold;
    const int rows = t.rows_per_step * t.fold;
    __syncthreads();
#pragma unroll 1
    for (int item = static_cast<int>(threadIdx.x); item < tile.width * t.slices;
         item += t.threads) {
      int channel = item;
      const int slice = args_.slices.Peel(channel);
      // Counted from this slice's first row, which always exists.
      const int left = rows - slice;
      const int longer_left = longer - slice;
      const float* from = scratch + slice * pitch + channel;
      typename P::Merger merger;
      merger.Start(P::FromPair(longer_left > 0 ? most : most - 1, {from[0], from[plane]}));
#pragma unroll
      for (int k = 1; k < kRowsPerSlice; ++k) {
        if (k * t.slices >= left) break;
        from += t.slices * pitch;
        merger.AddAfterStart(
            P::FromPair(k * t.slices < longer_left ? most : most - 1, {from[0], from[plane]}));
      }
      post(item, channel, merger.Result());
    }
  }

  int steps;

 private:
  using Floats = Packet<float, kElements>;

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

template <typename AWalk, Hold kAHold>
struct TileShape {
  using WalkT = AWalk;
  static constexpr Hold kHold = kAHold;
};

// Turns the run-time choice of a tile kernel into a TileShape.
template <typename T, bool kCanHold, typename Pick>
const void* PickTile(Walk walk, bool plain, Hold hold, Pick pick) {
  constexpr int kElements = kPacketElements<T>;
  const auto by_hold = [&]<typename WalkT>(std::type_identity<WalkT>) {
    if constexpr (kCanHold && WalkT::kPlain) {
      if (hold == Hold::kWideBlock) return pick(TileShape<WalkT, Hold::kWideBlock>());
      if (hold == Hold::kNarrowBlock) return pick(TileShape<WalkT, Hold::kNarrowBlock>());
    }
    return pick(TileShape<WalkT, Hold::kNone>());
  };
  if (walk == Walk::kRuns) {
    return plain ? by_hold(std::type_identity<RunsWalk<kElements, true>>())
                 : by_hold(std::type_identity<RunsWalk<kElements, false>>());
  }
  return plain ? by_hold(std::type_identity<InterleavedWalk<kElements, true>>())
               : by_hold(std::type_identity<InterleavedWalk<kElements, false>>());
}

}  // namespace normd::internal

#endif  // KERNELS_CUDA_TILE_WALKS_CUH_
