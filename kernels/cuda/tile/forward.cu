// The forward kernel of the runs and interleaved walks, for every kind and
// every tier: reduce, combine, apply.

#include "kernels/cuda/tile/loop.cuh"
#include "kernels/cuda/tile/ring.cuh"
#include "kernels/cuda/tile/step.cuh"
#include "kernels/cuda/tile/walks.cuh"
#include "kernels/general/formulas.h"

namespace normd::internal {
namespace {

// y = activation((x - mean) * gain + bias + residual).
enum Column { kMeanColumn, kGainColumn, kBiasColumn, kOldMeanColumn, kOldVarianceColumn };

// Fills the table with what is known before x is read.
template <typename Move, typename WalkT>
NORMD_DEVICE void KeepChannel(const Tile& tile, const WalkT& walk, const Tile::Channel& channel,
                              const PendingChannel& pending) {
  const Operation& op = tile.op;
  // The size of a step of an int8 x goes inside the gain.
  float gain = Move::Unit(op);
  if (op.mean.data != nullptr) {
    const float inv_variance = pending.InvVariance(op);
    gain *= inv_variance;
    walk.Table(kMeanColumn, channel.index) = Move::InSteps(op, pending.mean);
    if (channel.depth == 0 && tile.split == 0) {
      const Position at = tile.PositionOf(channel);
      Put(op.mean_out, at, pending.mean.Get(op.mean));
      Put(op.inv_variance_out, at, inv_variance);
    }
  } else if (op.old_mean.data != nullptr) {
    walk.Table(kOldMeanColumn, channel.index) = pending.mean.Get(op.old_mean);
    walk.Table(kOldVarianceColumn, channel.index) = pending.spread.Get(op.old_variance);
  }
  walk.Table(kGainColumn, channel.index) = gain * ScaleFrom(op, pending.scale);
  walk.Table(kBiasColumn, channel.index) = pending.bias.Get(op.bias);
}

// What goes under the root, in real units.
template <typename Move, typename WalkT>
NORMD_DEVICE float SpreadOf(const TileArgs& args, const Moments& total) {
  const Operation& op = args.op;
  const bool padded = WalkT::kExtended && args.lines.lengths != nullptr;
  const float share = padded ? FastReciprocal(fmaxf(total.count, 1)) : op.share;
  return total.Spread(op, share) * Move::Unit(op) * Move::Unit(op);
}

// Writes a statistic out, and moves its running values toward it.
template <typename Move, typename WalkT>
NORMD_DEVICE void Report(const Tile& tile, const WalkT& walk, const Tile::Channel& channel,
                         const Moments& total) {
  const Operation& op = tile.op;
  const Position at = tile.PositionOf(channel);
  const float mean = total.mean * Move::Unit(op);
  const float spread = SpreadOf<Move, WalkT>(tile.args, total);
  Put(op.mean_out, at, mean);
  Put(op.inv_variance_out, at, FastInverseDeviation(spread, op.epsilon));
  if (op.partials != nullptr) {
    op.partials[tile.first_statistic + channel.group] = total.Widen(op.x_quant_scale);
  } else if (op.old_mean.data != nullptr) {
    const bool padded = WalkT::kExtended && tile.args.lines.lengths != nullptr;
    const float target =
        padded ? RunningTarget(spread, total.count, tile.args.lines.biased_running_variance)
               : spread * op.unbias;
    const auto update = [&](const SmallOperand& out, Column column, float toward) {
      const float old = walk.Table(column, channel.index);
      PutAnyType(out, at,
                 padded && total.count == 0 ? old : Blend(old, toward, op.keep, op.momentum));
    };
    update(op.new_mean, kOldMeanColumn, mean);
    update(op.new_variance, kOldVarianceColumn, target);
  }
}

template <TileWalk kWalk, Types kTypes, TileCode kCode, RegisterCache kCache>
__global__ void __launch_bounds__(MostThreads(kCache), LeastBlocks(kWalk, kTypes, kCache, false))
    TileForward(const __grid_constant__ TileArgs args) {
  using WalkT = WalkOf<kWalk, kTypes, kCode>;
  using Move = Mover<kTypes, WalkT::kPlain>;
  using Cursor = typename WalkT::Cursor;
  constexpr int kElements = Move::kElements;
  constexpr int kChannels = WalkT::kChannels;
  const Operation& op = args.op;
  const Tile tile(args);
  const WalkT walk(tile);
  Ring<Move, false, WalkT, kCache> ring(args, walk);
  ring.PrefetchToL2();
  tile.Enter();
  TileSteps<Move, false, WalkT> steps(tile, walk);
  tile.LoadChannels(
      op.applies, [&] { ring.Start(); },
      [&](const Tile::Channel& channel, const PendingChannel& pending) {
        KeepChannel<Move>(tile, walk, channel, pending);
      });
  steps.Prepare();

  const Moments* totals = nullptr;
  if (op.reduces) {
    MomentSum<kTypes, kChannels> sum;
    const auto reduce = [&](auto loop, const Cursor& at, Slot slot, Slot /*residual_slot*/) {
      const auto step = steps.At(loop, at, slot);
      float x[kElements];
      step.ReadX(x);
      if (!WalkT::kExtended || step.real() != 0) sum.Add(x, step.real());
    };
    if constexpr (WalkT::kExtended) {
      ring.Down(steps.Loops(), reduce);
    } else {
      ring.Down(OneLoop(), reduce);
    }
    Moments* partials = SharedAt<Moments>(args.shared.partials);
    walk.template Gather<Moments>(
        tile, [&](int c) { return sum.Result(c); },
        [&](int index, int, const Moments& partial) { partials[index] = partial; });
    tile.Post<Moments>(kChannels == 1, [&](int index) { return partials[index]; });
  }
  if (!op.applies) return;
  if (tile.Pools()) {
    totals = tile.Collect<Moments>(kChannels == 1);
    tile.ForEachChannel([&](const Tile::Channel& channel) {
      const Moments total = totals[channel.group];
      walk.Table(kMeanColumn, channel.index) = op.centered ? total.mean : 0;
      walk.Table(kGainColumn, channel.index) *=
          FastInverseDeviation(SpreadOf<Move, WalkT>(args, total), op.epsilon);
    });
  }
  __syncthreads();
  if (totals != nullptr) {
    tile.ForEachOwnStatistic([&](const Tile::Channel& channel) {
      Report<Move>(tile, walk, channel, totals[channel.group]);
    });
  }

  float mean[kChannels], gain[kChannels], bias[kChannels];
  walk.ReadTable(kMeanColumn, mean);
  walk.ReadTable(kGainColumn, gain);
  walk.ReadTable(kBiasColumn, bias);
  const auto apply = [&]<typename Loop>(Loop loop, const Cursor& at, Slot slot,
                                        Slot residual_slot) {
    const auto step = steps.At(loop, at, slot);
    float y[kElements];
    step.ReadX(y);
    if (step.WritesSum()) {
      step.Store(op.sum, y);
      if (op.out.data == nullptr) return;
    }
#pragma unroll
    for (int j = 0; j < kElements; ++j) {
      y[j] = fmaf(y[j] - mean[j % kChannels], gain[j % kChannels], bias[j % kChannels]);
    }
    if (Loop::kGeneral && args.residual_on_way_back) Move::Add(op.residual, residual_slot, y);
    loop.Activate(op, y);
    step.Store(op.out, y);
  };
  ring.Back(steps.Loops(), apply);
}

template <Types kTypes>
const void* Pick(TileWalk walk, TileCode code, RegisterCache cache) {
  using enum TileCode;
  const auto pick = []<typename W, typename C, typename H>(W, C, H) {
    return EntryPoint(TileForward<W::value, kTypes, C::value, H::value>);
  };
  // The extended code leaves int8 to the kernel for mixed types.
  if constexpr (kTypes == Types::kInt8 || kTypes == Types::kFloat16ToInt8) {
    return PickTile<false, kPlain, kEdges>(walk, code, cache, pick);
  } else {
    return PickTile<CanCacheInRegisters(kTypes), kPlain, kEdges, kExtended>(walk, code, cache,
                                                                            pick);
  }
}

}  // namespace

const void* TileForwardKernel(TileWalk walk, Types types, TileCode code, RegisterCache cache) {
  const auto pick = [&]<typename T>(T) { return Pick<T::value>(walk, code, cache); };
  const void* kernel = PickTypes(types, pick);
  return kernel != nullptr ? kernel
                           : PickAmongTypes<Types::kInt8, Types::kFloat16ToInt8>(types, pick);
}

}  // namespace normd::internal
