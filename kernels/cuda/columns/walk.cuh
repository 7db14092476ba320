#ifndef KERNELS_CUDA_COLUMNS_WALK_CUH_
#define KERNELS_CUDA_COLUMNS_WALK_CUH_

#include "kernels/cuda/columns/args.h"
#include "kernels/cuda/element.cuh"
#include "kernels/cuda/reduce.cuh"

namespace normd::internal {

// The walk for statistics that lie side by side and each run down a column, as in layer norm over
// the C of NCHW. A tile is `width` positions at their whole depth, and it fits shared memory. A
// thread holds a packet of positions and moves down the depth. A block takes tiles in turn, and
// fetches the next into each slot that the current one is done with.
template <typename V, bool kBackward>
class ColumnsWalk {
  using Move = Mover<V>;
  static constexpr bool kPlain = !V::Can(kEdges);
  static constexpr int kElements = V::kElements;
  using Floats = Packet<float, kElements>;

 public:
  // A thread's share of one tile.
  struct Tile {
    int first_statistic;
    int width;      // 0 past the last tile.
    int column;     // The position of the packet's first element, which is negative if that is not
                    // ours.
    uint32_t mask;  // The elements that are ours.
    int64_t offset;
  };

  NORMD_DEVICE explicit ColumnsWalk(const ColumnsArgs& args)
      : args_(args), op_(args.op), row_(static_cast<int>(threadIdx.x)) {
    lane_ = args.threads_per_row.Peel(row_);
    steps_ = row_ < args.rows_per_step.value ? args.steps - (row_ < args.longer_rows ? 0 : 1) : 0;
  }

  NORMD_DEVICE Tile TileAt(int index) const {
    if (index >= args_.tiles) return {};
    int outer = index;
    const int first = args_.tiles_per_outer.Peel(outer) * args_.width;
    Tile tile{outer * args_.inner + first, min(args_.width, args_.inner - first)};
    const int64_t start = (int64_t{outer} * args_.depth + row_) * args_.inner + first;
    tile.column = lane_ * kElements - (kPlain ? 0 : static_cast<int>(start) & (kElements - 1));
    tile.offset = start + tile.column;
    tile.mask = kPlain ? (tile.column < tile.width ? kFullMask<kElements> : 0)
                       : MaskOf<kElements>(tile.column, tile.width);
    if (steps_ == 0) tile.mask = 0;
    return tile;
  }

  // This comes before any other access to global memory. It leaves the parameters in shared memory
  // for after the next barrier, and returns the block's first tile.
  NORMD_DEVICE Tile Start() const {
    const Tile first = TileAt(static_cast<int>(blockIdx.x));
    Enter(op_);
    ForEachStep([&](int step, Slot slot) { Fetch(first, step, slot); });
    CommitCopies();
#pragma unroll 1
    for (int depth = static_cast<int>(threadIdx.x); depth < args_.depth; depth += Threads()) {
      const Pending scale(op_.scale, depth * op_.scale.depth_stride);
      const Pending bias(op_.bias, depth * op_.bias.depth_stride);
      SharedAt<float2>(args_.shared.parameters)[depth] = {ScaleFrom(op_, scale),
                                                          bias.Get(op_.bias)};
    }
    return first;
  }

  template <typename Visit>
  NORMD_DEVICE void ForEachStep(Visit visit) const {
    Slot slot = first_;
#pragma unroll 1
    for (int step = 0; step < steps_; ++step, slot += Threads() * Move::kSlotPitch)
      visit(step, slot);
  }

  NORMD_DEVICE StagedStep<V> StepAt(const Tile& tile, int step, Slot slot) const {
    return {op_, slot, tile.offset + step * args_.step_pitch, tile.mask};
  }

  NORMD_DEVICE void Fetch(const Tile& tile, int step, Slot slot) const {
    if (tile.mask == 0) return;
    const auto fetch = [&](Operand input) {
      Move::Fetch(op_, input, StepAt(tile, step, slot).offset, slot, applies());
    };
    ForEachInput<V, kBackward>(op_, fetch);
    if (V::Has(op_, kResidual)) fetch(kResidual);
  }

  NORMD_DEVICE bool applies() const { return !V::Can(kPartOfCall) || op_.applies; }

  // The scale and the bias of a step.
  NORMD_DEVICE float2 Parameters(int step) const {
    return SharedAt<float2>(args_.shared.parameters)[row_ + step * args_.rows_per_step.value];
  }

  // A value for each position, which one thread works out for all the threads on that position.
  NORMD_DEVICE float& Table(int column, int position) const {
    return SharedAt<float>(args_.shared.table)[column * args_.shared.table_pitch + position];
  }

  NORMD_DEVICE void ReadTable(const Tile& tile, int column, float (&values)[kElements]) const {
    if constexpr (kPlain) {
      reinterpret_cast<const Floats*>(&Table(column, tile.column))->Unpack(values);
    } else {
#pragma unroll
      for (int j = 0; j < kElements; ++j)
        values[j] = Table(column, tile.mask >> j & 1 ? tile.column + j : 0);
    }
  }

  // Merges own(j) of all the threads on each position, and calls finish(position, total). It has a
  // barrier before the merge and one after it, and every thread calls between() in between.
  template <typename P, typename Own, typename Finish, typename Between>
  NORMD_DEVICE void Merge(const Tile& tile, Own own, Finish finish, Between between) const {
    float* scratch = SharedAt<float>(args_.shared.scratch);
    const int pitch = args_.shared.scratch_pitch;
    const int plane = args_.shared.scratch_plane;
    float* to = scratch + row_ * pitch + tile.column;
    float firsts[kElements], seconds[kElements];
#pragma unroll
    for (int j = 0; j < kElements; ++j) {
      const float2 pair = own(j).Pair();
      firsts[j] = pair.x;
      seconds[j] = pair.y;
      if (kPlain || (tile.mask >> j & 1) == 0) continue;
      to[j] = pair.x;
      to[j + plane] = pair.y;
    }
    if (kPlain && tile.mask != 0) {
      *reinterpret_cast<Floats*>(to) = Floats::Pack(firsts);
      *reinterpret_cast<Floats*>(to + plane) = Floats::Pack(seconds);
    }
    __syncthreads();
    const auto most = static_cast<float>(args_.steps);
    MergeMany<P>(
        args_.position_shift, tile.width, args_.rows_per_step.value,
        [&](int position, int row) {
          const float* from = scratch + row * pitch + position;
          return P::FromPair(row < args_.longer_rows ? most : most - 1, {from[0], from[plane]});
        },
        [&](int position, int lane, const P& total) {
          if (lane == 0) finish(position, total);
        });
    between();
    __syncthreads();
  }

 private:
  const ColumnsArgs& args_;
  const Operation& op_;
  const Slot first_ = Move::FirstSlot();
  int row_;
  int lane_;
  int steps_;
};

}  // namespace normd::internal

#endif  // KERNELS_CUDA_COLUMNS_WALK_CUH_
