// The forward kernel of the runs and interleaved walks, for every kind and
// every tier: reduce, combine, apply.

#include "kernels/cuda/tile/loop.cuh"
#include "kernels/cuda/tile/ring.cuh"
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
  walk.Table(kGainColumn, channel.index) = gain * pending.scale.Get(op.scale, 1.0F);
  walk.Table(kBiasColumn, channel.index) = pending.bias.Get(op.bias);
}

// Writes a statistic out, and moves its running values toward it.
template <typename Move, typename WalkT>
NORMD_DEVICE void Report(const Tile& tile, const WalkT& walk, const Tile::Channel& channel,
                         const Moments& total) {
  const Operation& op = tile.op;
  const Position at = tile.PositionOf(channel);
  const float mean = total.mean * Move::Unit(op);
  const float spread = total.Spread(op) * Move::Unit(op) * Move::Unit(op);
  Put(op.mean_out, at, mean);
  Put(op.inv_variance_out, at, FastInverseDeviation(spread, op.epsilon));
  if (op.partials != nullptr) {
    op.partials[tile.first_statistic + channel.group] = total.Widen(op.x_quant_scale);
  } else if (op.old_mean.data != nullptr) {
    PutAnyType(op.new_mean, at,
               Blend(walk.Table(kOldMeanColumn, channel.index), mean, op.keep, op.momentum));
    PutAnyType(op.new_variance, at,
               Blend(walk.Table(kOldVarianceColumn, channel.index), spread * op.unbias, op.keep,
                     op.momentum));
  }
}

template <TileWalk kWalk, Types kTypes, bool kPlain, Hold kHold>
__global__ void __launch_bounds__(MostThreads(kHold), LeastBlocks(kWalk, kTypes, kHold, false))
    TileForward(const __grid_constant__ TileArgs args) {
  using Move = Mover<kTypes, kPlain>;
  using WalkT = WalkOf<kWalk, kTypes, kPlain>;
  using Cursor = typename WalkT::Cursor;
  constexpr int kElements = Move::kElements;
  constexpr int kChannels = WalkT::kChannels;
  const Operation& op = args.op;
  const Tile tile(args);
  const WalkT walk(tile);
  Ring<Move, false, WalkT, kHold> ring(args, walk);
  ring.Anticipate();
  tile.Enter();
  tile.LoadChannels(
      op.applies, [&] { ring.Start(); },
      [&](const Tile::Channel& channel, const PendingChannel& pending) {
        KeepChannel<Move>(tile, walk, channel, pending);
      });

  const Moments* totals = nullptr;
  if (op.reduces) {
    MomentSum<kTypes, kChannels> sum;
    ring.Down(OneLoop(), [&](auto /*loop*/, const Cursor& at, Slot slot, Slot /*residual_slot*/) {
      float x[kElements];
      Move::Read(op.x, slot, x);
      sum.Add(x, walk.Mask(at));
    });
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
          FastInverseDeviation(total.Spread(op) * Move::Unit(op) * Move::Unit(op), op.epsilon);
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
  ring.Back(PickLoop<kPlain>{args},
            [&]<typename Loop>(Loop loop, const Cursor& at, Slot slot, Slot residual_slot) {
              float y[kElements];
              Move::Read(op.x, slot, y);
#pragma unroll
              for (int j = 0; j < kElements; ++j) {
                y[j] = fmaf(y[j] - mean[j % kChannels], gain[j % kChannels], bias[j % kChannels]);
              }
              if (Loop::kGeneral && args.residual_on_way_back)
                Move::AddResidual(op, residual_slot, y);
              loop.Activate(op, y);
              Move::Store(op, op.out, walk.Offset(at), walk.Mask(at), y);
            });
}

template <Types kTypes>
const void* Pick(TileWalk walk, bool plain, Hold hold) {
  return PickTile<CanHold(kTypes)>(
      walk, plain, hold, []<typename W, typename P, typename H>(W, P, H) {
        return EntryPoint(TileForward<W::value, kTypes, P::value, H::value>);
      });
}

}  // namespace

const void* TileForwardKernel(TileWalk walk, Types types, bool plain, Hold hold) {
  const auto pick = [&]<typename T>(T) { return Pick<T::value>(walk, plain, hold); };
  const void* kernel = PickTypes(types, pick);
  return kernel != nullptr ? kernel : PickAmong<Types::kInt8, Types::kFloat16ToInt8>(types, pick);
}

}  // namespace normd::internal
