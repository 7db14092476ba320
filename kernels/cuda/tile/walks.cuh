// The two ways to walk a tile. Either way a thread keeps the same channels for
// all its steps, so their coefficients and sums stay in registers.
//
// A walk has:
//   kChannels     how many channels a thread holds: element j of a packet
//                 belongs to number j % kChannels
//   steps         how many packets this thread takes
//   Cursor        a step's place: At, Advance and Retreat make one, Offset says
//                 where its packet lies, and Mask which elements are ours
//   Line          under padding, the number of a step's line; FirstLine is the block's lowest, and
//                 RealMask says which of our elements lie within so many real positions
//   Table         a per-channel value in shared memory, which one thread works
//                 out, and ReadTable copies for all the threads on that channel
//   Share         which of the tile's channels a thread's number c is, or -1, and which of the
//                 Sharers() of that channel the thread is
//   OwnPacket     a number for the channels of this thread's packets, and whether the thread is
//                 the first of those that have the same
//   Gather        turns own(c) of every thread into calls of
//                 post(channel * slices + slice, channel, partial)

#ifndef KERNELS_CUDA_TILE_WALKS_CUH_
#define KERNELS_CUDA_TILE_WALKS_CUH_

#include "kernels/cuda/tile/tile.cuh"

namespace normd::internal {

struct ChannelShare {
  int channel;
  int sharer;
};

struct ChannelPacket {
  int index;
  bool first;
};

NORMD_DEVICE float* TableColumn(const TileArgs& args, int column) {
  return SharedAt<float>(args.shared.table) + column * args.shared.table_pitch;
}

// In channels first, several threads share the runs of one channel.
template <int kElements, bool kPlain>
class RunsWalk {
 public:
  static constexpr int kChannels = 1;

  struct Cursor {
    int64_t run;  // Where it starts.
    int packet;
  };

  NORMD_DEVICE explicit RunsWalk(const Tile& tile)
      : args_(tile.args), channel_(static_cast<int>(threadIdx.x)) {
    const int lane = shape().threads_per_channel.Peel(channel_);
    const int begin = tile.split * shape().packets_per_split;
    first_ = begin + lane;
    steps = channel_ < tile.width ? shape().threads_per_channel.Divide(
                                        min(shape().packets_per_split, shape().packets - begin) -
                                        lane + shape().threads_per_channel.value - 1)
                                  : 0;
    channel_ = min(channel_, tile.width - 1);
    start_ = tile.outer * args_.outer_pitch + (tile.first_channel + channel_) * shape().length;
  }

  NORMD_DEVICE Cursor At(int step) const {
    int row = first_ + step * shape().threads_per_channel.value;
    const int packet = shape().packets_per_run.Peel(row);
    return {start_ + row * args_.row_pitch, packet};
  }

  NORMD_DEVICE void Advance(Cursor& at) const {
    at = {at.run + args_.step_pitch, at.packet + shape().packets_per_step};
    if (at.packet >= shape().packets_per_run.value)
      at = {at.run + args_.row_pitch, at.packet - shape().packets_per_run.value};
  }

  NORMD_DEVICE void Retreat(Cursor& at) const {
    at = {at.run - args_.step_pitch, at.packet - shape().packets_per_step};
    if (at.packet < 0) at = {at.run - args_.row_pitch, at.packet + shape().packets_per_run.value};
  }

  NORMD_DEVICE int64_t Offset(const Cursor& at) const {
    return (kPlain ? at.run : at.run & -kElements) + int64_t{at.packet} * kElements;
  }

  NORMD_DEVICE uint32_t Mask(const Cursor& at) const {
    const int phase = static_cast<int>(at.run) & (kElements - 1);
    // Counted from the run's end, where lengths past 2^31 do not matter.
    const int slack = shape().packets_per_run.value * static_cast<uint32_t>(kElements) -
                      static_cast<uint32_t>(shape().length);
    const int left = min(shape().packets_per_run.value - at.packet, 4) * kElements - slack + phase;
    return kPlain ? kFullMask<kElements>
                  : MaskOf<kElements>(0, left) & (at.packet == 0 ? ~0U << phase : ~0U);
  }

  NORMD_DEVICE int FirstLine(const Tile& tile) const {
    const int row = shape().packets_per_run.Divide(tile.split * shape().packets_per_split);
    return args_.lines.pitch.Divide(tile.outer * args_.outer_pitch + row * args_.row_pitch) +
           tile.first_channel;
  }
  NORMD_DEVICE int Line(const Cursor& at) const { return args_.lines.pitch.Divide(at.run); }
  NORMD_DEVICE uint32_t RealMask(const Cursor& at, int /*line_in_sample*/, int positions) const {
    const int phase = static_cast<int>(at.run) & (kElements - 1);
    return MaskOf<kElements>(at.packet * kElements - phase, positions);
  }

  NORMD_DEVICE float& Table(int column, int channel) const {
    return TableColumn(args_, column)[channel];
  }
  NORMD_DEVICE void ReadTable(int column, float (&values)[1]) const {
    values[0] = Table(column, channel_);
  }

  NORMD_DEVICE int Sharers() const { return shape().threads_per_channel.value; }
  NORMD_DEVICE ChannelShare Share(const Tile& tile, int /*c*/) const {
    int channel = static_cast<int>(threadIdx.x);
    const int lane = shape().threads_per_channel.Peel(channel);
    return {channel < tile.width ? channel : -1, lane};
  }
  NORMD_DEVICE ChannelPacket OwnPacket() const {
    return {channel_, channel_ * Sharers() == static_cast<int>(threadIdx.x)};
  }

  template <typename P, typename Own, typename Post>
  NORMD_DEVICE void Gather(const Tile& tile, Own own, Post post) const {
    const int thread = static_cast<int>(threadIdx.x);
    const int shift = shape().threads_per_channel.value % kWarp == 0 ? 5 : 0;
    const P partial = own(0).MergeLanes(shift);
    if (thread >> shift << shift == thread &&
        thread < tile.width * shape().threads_per_channel.value) {
      post(thread >> shift, channel_, partial);
    }
  }

  int steps;

 private:
  NORMD_DEVICE const TileArgs::Runs& shape() const { return args_.runs; }

  const TileArgs& args_;
  int channel_;
  int first_;
  int64_t start_;
};

// In channels last, some threads lie across a row, and the block moves down
// `rows_per_step` rows at a time.
template <int kElements, bool kPlain, bool kPadded>
class InterleavedWalk {
 public:
  static constexpr int kChannels = kElements;

  using Cursor = int64_t;

  NORMD_DEVICE explicit InterleavedWalk(const Tile& tile)
      : args_(tile.args), row_(static_cast<int>(threadIdx.x)) {
    const int lane = shape().threads_per_row.Peel(row_);
    const int begin = tile.split * shape().rows_per_split;
    const int64_t start =
        (int64_t{tile.outer} * shape().rows + begin + row_) * args_.row_pitch + tile.first_channel;
    column_ = lane * kElements - (kPlain ? 0 : static_cast<int>(start) & (kElements - 1));
    offset_ = start + column_;
    in_line_ = tile.first_channel + column_;
    mask_ = kPlain ? (column_ < tile.width ? kFullMask<kElements> : 0)
                   : MaskOf<kElements>(column_, tile.width * shape().fold);
    if (row_ >= shape().rows_per_step.value) mask_ = 0;
    steps = mask_ == 0 ? 0 : StepsOf(tile, row_);
  }

  NORMD_DEVICE Cursor At(int step) const { return offset_ + step * args_.step_pitch; }
  NORMD_DEVICE void Advance(Cursor& at) const { at += args_.step_pitch; }
  NORMD_DEVICE void Retreat(Cursor& at) const { at -= args_.step_pitch; }
  NORMD_DEVICE int64_t Offset(Cursor at) const { return at; }
  NORMD_DEVICE uint32_t Mask(Cursor) const { return mask_; }

  NORMD_DEVICE int FirstLine(const Tile& tile) const {
    return tile.outer * shape().rows + tile.split * shape().rows_per_split;
  }
  NORMD_DEVICE int Line(Cursor at) const { return args_.lines.pitch.Divide(at - in_line_); }
  NORMD_DEVICE uint32_t RealMask(Cursor, int line_in_sample, int positions) const {
    return line_in_sample < positions ? mask_ : 0;
  }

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

  NORMD_DEVICE int Sharers() const { return shape().rows_per_step.value * shape().fold; }
  NORMD_DEVICE ChannelShare Share(const Tile& /*tile*/, int c) const {
    if ((mask_ >> c & 1) == 0) return {-1, 0};
    if (kPlain) return {column_ + c, row_};
    int folded = column_ + c;
    const int channel = args_.width.Peel(folded);
    return {channel, row_ * shape().fold + folded};
  }
  NORMD_DEVICE ChannelPacket OwnPacket() const {
    int earlier = static_cast<int>(threadIdx.x);
    const int index = shape().channel_packets.Peel(earlier);
    return {index, earlier == 0};
  }

  // A transposition: a thread gives one row of several channels, and takes
  // several rows of one channel.
  template <typename P, typename Own, typename Post>
  NORMD_DEVICE void Gather(const Tile& tile, Own own, Post post) const {
    float* scratch = SharedAt<float>(args_.shared.scratch);
    float* counts = SharedAt<float>(args_.shared.counts);
    const int pitch = args_.shared.scratch_pitch;
    const int plane = args_.shared.scratch_plane;
    float firsts[kElements], seconds[kElements];
#pragma unroll
    for (int j = 0; j < kElements; ++j) {
      const float2 pair = own(j).Pair();
      firsts[j] = pair.x;
      seconds[j] = pair.y;
      if (kPlain || (mask_ >> j & 1) == 0) continue;
      const auto [channel, sharer] = Share(tile, j);
      float* to = scratch + sharer * pitch + channel;
      to[0] = pair.x;
      to[plane] = pair.y;
      if (kPadded) counts[sharer] = own(j).Count();
    }
    if (kPlain && mask_ != 0) {
      *reinterpret_cast<Floats*>(scratch + row_ * pitch + column_) = Floats::Pack(firsts);
      *reinterpret_cast<Floats*>(scratch + row_ * pitch + column_ + plane) = Floats::Pack(seconds);
    }
    // The first rows may have had one more step than the rest.
    const int first_steps = StepsOf(tile, 0);
    const auto most = static_cast<float>(first_steps);
    const int longer =
        (Rows(tile) - (first_steps - 1) * shape().rows_per_step.value) * shape().fold;
    const int rows = Sharers();
    __syncthreads();
#pragma unroll 1
    for (int item = static_cast<int>(threadIdx.x); item < tile.width * args_.slices.value;
         item += Threads()) {
      int channel = item;
      const int slice = args_.slices.Peel(channel);
      // Counted from this slice's first row, which always exists.
      const int left = rows - slice;
      const int longer_left = longer - slice;
      const float* from = scratch + slice * pitch + channel;
      typename P::Merger merger;
      const auto part = [&](int k) {
        const int row = k * args_.slices.value;
        const float count = kPadded ? counts[slice + row] : row < longer_left ? most : most - 1;
        return P::FromPair(count, {from[0], from[plane]});
      };
      merger.Start(part(0));
#pragma unroll
      for (int k = 1; k < kRowsPerSlice; ++k) {
        if (k * args_.slices.value >= left) break;
        from += args_.slices.value * pitch;
        // Padding can leave the first rows empty.
        if (kPadded) {
          merger.Add(part(k));
        } else {
          merger.AddAfterStart(part(k));
        }
      }
      post(item, channel, merger.Result());
    }
  }

  int steps;

 private:
  using Floats = Packet<float, kElements>;

  NORMD_DEVICE const TileArgs::Interleaved& shape() const { return args_.interleaved; }

  NORMD_DEVICE int Rows(const Tile& tile) const {
    return min(shape().rows_per_split, shape().rows - tile.split * shape().rows_per_split);
  }

  NORMD_DEVICE int StepsOf(const Tile& tile, int row) const {
    return shape().rows_per_step.Divide(Rows(tile) - row + shape().rows_per_step.value - 1);
  }

  const TileArgs& args_;
  int row_;
  int column_;   // Of the packet's first element; negative if that is not ours.
  int in_line_;  // The same, counted from the start of the whole row.
  uint32_t mask_;
  int64_t offset_;
};

template <typename V, TileWalk kWalk>
using WalkOf = std::conditional_t<kWalk == TileWalk::kRuns, RunsWalk<V::kElements, !V::Can(kEdges)>,
                                  InterleavedWalk<V::kElements, !V::Can(kEdges), V::Can(kLengths)>>;

// A tile kernel's launch bounds ask for this many blocks on a multiprocessor.
constexpr int LeastBlocks(TileWalk walk, int packet, RegisterCache cache, bool backward) {
  if (cache != RegisterCache::kNone) return 1;
  return TileResidentThreads(walk, backward, packet) / kMaxThreads;
}

// Calls visit<walk, cache>() for each shape in which a variant is built.
template <typename V, typename Visit>
void ForEachTileShape(const Visit& visit) {
  const auto both_walks = [&]<RegisterCache kCache>() {
    visit.template operator()<TileWalk::kRuns, kCache>();
    visit.template operator()<TileWalk::kInterleaved, kCache>();
  };
  both_walks.template operator()<RegisterCache::kNone>();
  if constexpr (CanCacheInRegisters(V::kTypes) && !V::Can(kEdges) && !V::Always(kGlobalSums)) {
    both_walks.template operator()<RegisterCache::kWideBlock>();
    both_walks.template operator()<RegisterCache::kNarrowBlock>();
  }
}

}  // namespace normd::internal

#endif  // KERNELS_CUDA_TILE_WALKS_CUH_
