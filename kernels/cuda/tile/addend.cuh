// An addend that has one value for each channel, and its gradient. A thread keeps its packet of
// the addend in shared memory, where it takes no registers.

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

// Whether a backward kernel can take a small addend.
template <typename WalkT>
inline constexpr bool kAddsBackward = WalkT::kWithAddend || WalkT::kExtended;

// Sums dx for each channel.
template <typename WalkT, int kElements>
class AddendSums {
  static constexpr int kChannels = WalkT::kChannels;

 public:
  NORMD_DEVICE void Add(uint32_t mask, float (&dx)[kElements]) {
    if (kChannels == 1 && mask != kFullMask<kElements>) Blank(mask, 0, dx);
#pragma unroll
    for (int j = kChannels; j < kElements; ++j) dx[0] += dx[j];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) sums_[c] += dx[c];
  }

  // Leaves the block's sums for ParameterSum to add up, through the scratch memory, which must be
  // free. The whole block must call it.
  NORMD_DEVICE void Report(const Tile& tile, const WalkT& walk) const {
    const TileArgs& args = tile.args;
    if (!kAddsBackward<WalkT> || args.addend_sums == nullptr) return;
    float* area = SharedAt<float>(args.shared.scratch);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      if (const auto [channel, sharer] = walk.Share(tile, c); channel >= 0)
        area[sharer * tile.width + channel] = sums_[c];
    }
    __syncthreads();
    float* out = args.addend_sums + tile.FirstParameterSum();
    MergeMany<Sums>(
        args.addend_shift, tile.width, walk.Sharers(),
        [&](int channel, int sharer) { return Sums{area[sharer * tile.width + channel], 0}; },
        [&](int channel, int lane, const Sums& total) {
          if (lane == 0) out[channel] = total.gradient;
        });
  }

 private:
  float sums_[kChannels] = {};
};

}  // namespace normd::internal

#endif  // KERNELS_CUDA_TILE_ADDEND_CUH_
