// An addend that has one value for each channel, and its gradient. A thread keeps its share of both
// in shared memory, so that calls without them lose no registers.

#ifndef KERNELS_CUDA_TILE_ADDEND_CUH_
#define KERNELS_CUDA_TILE_ADDEND_CUH_

#include "kernels/cuda/tile/tile.cuh"

namespace normd::internal {

// Starts to load the addend of this thread's first channel.
NORMD_DEVICE Pending AskForAddend(const Tile& tile) {
  const int index = static_cast<int>(threadIdx.x);
  if (tile.op.small_addend.data == nullptr || index >= tile.width) return {};
  return {tile.op.small_addend, tile.PositionOf(tile.ChannelAt(index))};
}

// Leaves each thread's packet of the addend in its first slot. The whole block must call it.
template <typename Move, typename WalkT>
NORMD_DEVICE void KeepAddend(const Tile& tile, const WalkT& walk, Slot first, Pending pending) {
  const SmallOperand& addend = tile.op.small_addend;
  if (addend.data == nullptr) return;
  tile.ForEachChannel([&](const Tile::Channel& channel) {
    if (channel.index >= Threads()) pending = {addend, tile.PositionOf(channel)};
    walk.Table(kAddendColumn, channel.index) = pending.Get(addend);
  });
  __syncthreads();
  float own[WalkT::kChannels];
  walk.ReadTable(kAddendColumn, own);
  typename Move::Values values;
#pragma unroll
  for (int j = 0; j < Move::kElements; ++j) values[j] = own[j % WalkT::kChannels];
  Move::Replace(tile.op.addend, first, values);
}

// Sums dx for each channel. It uses the scratch memory, which must be free.
template <typename WalkT, int kElements>
class AddendSums {
  static constexpr int kChannels = WalkT::kChannels;
  // A thread moves this many of its sums at once.
  static constexpr int kWidth = kChannels == 1 ? 1 : 4;
  using Floats = Packet<float, kWidth>;

 public:
  NORMD_DEVICE static void Start(const TileArgs& args) {
    if (args.op.addend_sums == nullptr) return;
#pragma unroll
    for (int c = 0; c < kChannels; c += kWidth) Own(args, c) = {};
  }

  NORMD_DEVICE static void Add(const TileArgs& args, uint32_t mask, float (&dx)[kElements]) {
    if (args.op.addend_sums == nullptr) return;
    if (kChannels == 1 && mask != kFullMask<kElements>) Blank(mask, 0, dx);
#pragma unroll
    for (int j = kChannels; j < kElements; ++j) dx[0] += dx[j];
#pragma unroll
    for (int c = 0; c < kChannels; c += kWidth) {
      float sums[kWidth];
      Floats(Own(args, c)).Unpack(sums);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) sums[i] += dx[c + i];
      Own(args, c) = Floats::Pack(sums);
    }
  }

  // Leaves the block's sums for ParameterSum to add up. The whole block must call it.
  NORMD_DEVICE static void Report(const Tile& tile, const WalkT& walk) {
    const TileArgs& args = tile.args;
    if (args.op.addend_sums == nullptr) return;
    float sums[kChannels / kWidth][kWidth];
#pragma unroll
    for (int c = 0; c < kChannels; c += kWidth) Floats(Own(args, c)).Unpack(sums[c / kWidth]);
    __syncthreads();
    float* area = SharedAt<float>(args.shared.scratch);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      if (const auto [channel, sharer] = walk.Share(tile, c); channel >= 0)
        area[sharer * tile.width + channel] = sums[c / kWidth][c % kWidth];
    }
    __syncthreads();
    float* out = args.op.addend_sums + tile.FirstParameterSum();
    MergeMany<Sums>(
        args.addend_shift, tile.width, walk.Sharers(),
        [&](int channel, int sharer) { return Sums{area[sharer * tile.width + channel], 0}; },
        [&](int channel, int lane, const Sums& total) {
          if (lane == 0) out[channel] = total.gradient;
        });
  }

 private:
  NORMD_DEVICE static Floats& Own(const TileArgs& args, int c) {
    return SharedAt<Floats>(args.shared.scratch)[c / kWidth * Threads() + threadIdx.x];
  }
};

}  // namespace normd::internal

#endif  // KERNELS_CUDA_TILE_ADDEND_CUH_
