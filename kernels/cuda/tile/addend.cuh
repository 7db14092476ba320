// An addend that has one value for each channel, and its gradient.

#ifndef KERNELS_CUDA_TILE_ADDEND_CUH_
#define KERNELS_CUDA_TILE_ADDEND_CUH_

#include "kernels/cuda/tile/tile.cuh"

namespace normd::internal {

// The addend as packets in shared memory, where it takes no registers. Threads with the same
// channels share a packet, which leaves nearly all the room to x.
template <typename V, typename WalkT>
class SmallAddend {
  using Move = Mover<V>;

 public:
  // Starts to load the value of this thread's first channel.
  NORMD_DEVICE void Ask(const Tile& tile) {
    const int index = static_cast<int>(threadIdx.x);
    if (V::Has(tile.op, kSmallAddend) && index < tile.width)
      pending_ = {tile.op.small_addend, tile.PositionOf(tile.ChannelAt(index))};
  }

  // Returns whether there are packets, which can be read after the next barrier. The whole block
  // must call it.
  NORMD_DEVICE bool Keep(const Tile& tile, const WalkT& walk) {
    const SmallOperand& addend = tile.op.small_addend;
    if (!V::Has(tile.op, kSmallAddend)) return false;
    tile.ForEachChannel([&](const Tile::Channel& channel) {
      if (channel.index >= Threads()) pending_ = {addend, tile.PositionOf(channel)};
      walk.Table(kAddendColumn, channel.index) = pending_.Get(addend);
    });
    __syncthreads();
    const auto [index, first] = walk.OwnPacket();
    slot_ = Move::SlotAt(index);
    if (!first) return true;
    float own[WalkT::kChannels];
    walk.ReadTable(kAddendColumn, own);
    typename Move::Values values;
#pragma unroll
    for (int j = 0; j < V::kElements; ++j) values[j] = own[j % WalkT::kChannels];
    Move::Replace(tile.op, kAddend, slot_, values);
    return true;
  }

  NORMD_DEVICE Slot slot() const { return slot_; }

 private:
  Pending pending_;
  Slot slot_ = 0;
};

// Sums dx for each channel.
template <typename V, typename WalkT>
class AddendSums {
  static constexpr int kElements = V::kElements;
  static constexpr int kChannels = WalkT::kChannels;

 public:
  NORMD_DEVICE void Add(const auto& step, float (&dx)[kElements]) {
    if (!V::Can(kSmallAddend)) return;
    step.KeepReal(dx);
#pragma unroll
    for (int j = kChannels; j < kElements; ++j) dx[0] += dx[j];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) sums_[c] += dx[c];
  }

  // Leaves the block's sums for ParameterSum to add up, through the memory of its packets. The
  // whole block must call it.
  NORMD_DEVICE void Report(const Tile& tile, const WalkT& walk) const {
    const TileArgs& args = tile.args;
    if (!V::Can(kSmallAddend) || args.addend_sums == nullptr) return;
    const auto place = [&](int channel, int sharer) {
      return SharedAt<float>(0) + sharer * args.shared.scratch_pitch + channel;
    };
    __syncthreads();
    if constexpr (!V::Can(kEdges) && kChannels > 1) {
      using Floats = Packet<float, kChannels>;
      if (const auto [channel, sharer] = walk.Share(tile, 0); channel >= 0)
        *reinterpret_cast<Floats*>(place(channel, sharer)) = Floats::Pack(sums_);
    } else {
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        if (const auto [channel, sharer] = walk.Share(tile, c); channel >= 0)
          *place(channel, sharer) = sums_[c];
      }
    }
    __syncthreads();
    float* out = args.addend_sums + tile.FirstParameterSum();
    MergeMany<Sums>(
        args.addend_shift, tile.width, walk.Sharers(),
        [&](int channel, int sharer) { return Sums{*place(channel, sharer), 0}; },
        [&](int channel, int lane, const Sums& total) {
          if (lane == 0) out[channel] = total.gradient;
        });
  }

 private:
  float sums_[kChannels] = {};
};

}  // namespace normd::internal

#endif  // KERNELS_CUDA_TILE_ADDEND_CUH_
