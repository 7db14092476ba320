// The forward kernel of the runs and interleaved walks, for every kind and
// every tier: reduce, combine, apply.

#include "kernels/cuda/tile/ring.cuh"
#include "kernels/cuda/tile/step.cuh"
#include "kernels/cuda/tile/walks.cuh"
#include "kernels/general/formulas.h"

namespace normd::internal {
namespace {

// y = activation((x - mean) * gain + bias + residual).
enum Column { kMeanColumn, kGainColumn, kBiasColumn, kOldMeanColumn, kOldVarianceColumn };

// Fills the table with what is known before x is read.
template <typename V, typename WalkT>
NORMD_DEVICE void KeepChannel(const Tile& tile, const WalkT& walk, const Tile::Channel& channel,
                              const PendingChannel& pending) {
  const Operation& op = tile.op;
  // The size of a step of an int8 x goes inside the gain.
  float gain = Mover<V>::Unit(op);
  if (op.mean.data != nullptr) {
    const float inv_variance = pending.InvVariance(op);
    gain *= inv_variance;
    walk.Table(kMeanColumn, channel.index) = Mover<V>::InSteps(op, pending.mean);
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
template <typename V>
NORMD_DEVICE float SpreadOf(const TileArgs& args, const Moments& total) {
  const Operation& op = args.op;
  const bool padded = V::Has(op, kLengths);
  const float share = padded ? FastReciprocal(fmaxf(total.count, 1)) : op.share;
  return total.Spread(op, share) * Mover<V>::Unit(op) * Mover<V>::Unit(op);
}

// Writes a statistic out, and moves its running values toward it.
template <typename V, typename WalkT>
NORMD_DEVICE void Report(const Tile& tile, const WalkT& walk, const Tile::Channel& channel,
                         const Moments& total) {
  const Operation& op = tile.op;
  const Position at = tile.PositionOf(channel);
  const float mean = total.mean * Mover<V>::Unit(op);
  const float spread = SpreadOf<V>(tile.args, total);
  Put(op.mean_out, at, mean);
  Put(op.inv_variance_out, at, FastInverseDeviation(spread, op.epsilon));
  if (op.partials != nullptr) {
    op.partials[tile.first_statistic + channel.group] = total.Widen(op.x_quant_scale);
  } else if (op.old_mean.data != nullptr) {
    const bool padded = V::Has(op, kLengths);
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

template <typename V, TileWalk kWalk, RegisterCache kCache>
__global__ void __launch_bounds__(MostThreads(kCache),
                                  LeastBlocks(kWalk, V::kElements, kCache, false))
    TileForward(const __grid_constant__ TileArgs args) {
  using WalkT = WalkOf<V, kWalk>;
  using Cursor = typename WalkT::Cursor;
  constexpr int kElements = V::kElements;
  constexpr int kChannels = WalkT::kChannels;
  const Operation& op = args.op;
  const Tile tile(args);
  const WalkT walk(tile);
  Ring<V, false, WalkT, kCache> ring(args, walk);
  ring.PrefetchToL2();
  tile.Enter();
  TileSteps<V, false, WalkT> steps(tile, walk);
  tile.LoadChannels(
      op.applies, [&] { ring.Start(); },
      [&](const Tile::Channel& channel, const PendingChannel& pending) {
        KeepChannel<V>(tile, walk, channel, pending);
      });
  steps.Prepare();

  const Moments* totals = nullptr;
  if (op.reduces) {
    MomentSum<V::kTypes, kChannels> sum;
    const auto reduce = [&]<typename Loop>(Loop, const Cursor& at, Slot slot, Slot residual_slot) {
      const auto step = steps.template At<Loop>(at, slot, residual_slot);
      float x[kElements];
      step.ReadX(x);
      if (!V::Can(kLengths) || step.real() != 0) sum.Add(x, step.real());
    };
    if constexpr (V::Can(kLengths)) {
      ring.Down(steps, reduce);
    } else {
      ring.Down(OneLoop<V>(), reduce);
    }
    Moments* partials = SharedAt<Moments>(args.shared.partials);
    walk.template Gather<Moments>(
        tile, [&](int c) { return sum.Result(c); },
        [&](int index, int, const Moments& partial) { partials[index] = partial; });
    tile.Post<Moments>(kChannels == 1, [&](int index) { return partials[index]; });
  }
  if (tile.Pools()) totals = tile.Collect<Moments>(kChannels == 1);
  if (!op.applies) return tile.WriteShard(totals);
  if (totals != nullptr) {
    tile.ForEachChannel([&](const Tile::Channel& channel) {
      const Moments total = totals[channel.group];
      walk.Table(kMeanColumn, channel.index) = V::Has(op, kCentered) ? total.mean : 0;
      walk.Table(kGainColumn, channel.index) *=
          FastInverseDeviation(SpreadOf<V>(args, total), op.epsilon);
    });
  }
  __syncthreads();
  if (totals != nullptr) {
    tile.ForEachOwnStatistic([&](const Tile::Channel& channel) {
      Report<V>(tile, walk, channel, totals[channel.group]);
    });
  }

  float mean[kChannels], gain[kChannels], bias[kChannels];
  walk.ReadTable(kMeanColumn, mean);
  walk.ReadTable(kGainColumn, gain);
  walk.ReadTable(kBiasColumn, bias);
  ring.Back(steps, [&]<typename Loop>(Loop, const Cursor& at, Slot slot, Slot residual_slot) {
    const auto step = steps.template At<Loop>(at, slot, residual_slot);
    float x[kElements];
    step.ReadX(x);
    WriteForward<Loop>(op, step, x, mean, 1.0F, gain, bias);
  });
}

}  // namespace

const KernelList& TileForwardKernels() {
  return ListKernels<kTileForwardVariants>([]<typename V>(V, auto add) {
    ForEachTileShape<V>([&]<TileWalk kWalk, RegisterCache kCache>() {
      add(TileShape(kWalk, kCache), TileForward<V, kWalk, kCache>);
    });
  });
}

}  // namespace normd::internal
