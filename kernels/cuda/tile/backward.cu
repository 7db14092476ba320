// The backward kernel of the runs and interleaved walks, for every kind and
// every tier: reduce, combine, apply.

#include "kernels/cuda/tile/loop.cuh"
#include "kernels/cuda/tile/ring.cuh"
#include "kernels/cuda/tile/step.cuh"
#include "kernels/cuda/tile/walks.cuh"

namespace normd::internal {
namespace {

// With g the gradient at the activation's input,
//   dx = g * gain + offset + (x - mean) * slope.
// Offset and slope take over the columns of scale and inv_variance.
enum Column {
  kMeanColumn,
  kGainColumn,
  kBiasColumn,
  kScaleColumn,
  kInvVarianceColumn,
  kOffsetColumn = kScaleColumn,
  kSlopeColumn = kInvVarianceColumn,
};

// A slice of a channel, as dscale and dbias need it and as dx does.
struct alignas(16) SlicePartial {
  Sums own;
  Sums weighted;
};

// The slope holds inv_variance squared, which for wide types could underflow.
template <Types kTypes>
constexpr float kSlopeScale = kIsWide<kTypes> ? 0x1p30F : 1;

template <typename WalkT>
NORMD_DEVICE void KeepChannel(const Operation& op, const WalkT& walk, const Tile::Channel& channel,
                              const PendingChannel& pending) {
  const float inv_variance = pending.InvVariance(op);
  const float scale = ScaleFrom(op, pending.scale);
  walk.Table(kBiasColumn, channel.index) = pending.bias.Get(op.bias);
  walk.Table(kMeanColumn, channel.index) = pending.mean.Get(op.mean);
  walk.Table(kGainColumn, channel.index) = scale * inv_variance;
  walk.Table(kScaleColumn, channel.index) = scale;
  walk.Table(kInvVarianceColumn, channel.index) = inv_variance;
}

// `total` is this launch's own sums over the channel's statistic.
template <Types kTypes, typename WalkT>
NORMD_DEVICE void FinishChannel(const Tile& tile, const WalkT& walk, const Tile::Channel& channel,
                                Sums total, float share) {
  const Operation& op = tile.op;
  if (op.given_sums != nullptr) {
    const Partial given = op.given_sums[tile.first_statistic + channel.group];
    total = {static_cast<float>(given.first), static_cast<float>(given.second)};
    share = FastReciprocal(static_cast<float>(given.count));
  }
  const float inv_variance = walk.Table(kInvVarianceColumn, channel.index);
  const float weight = op.uniform_scale ? -walk.Table(kGainColumn, channel.index) : -inv_variance;
  walk.Table(kOffsetColumn, channel.index) = op.centered ? total.gradient * share * weight : 0;
  walk.Table(kSlopeColumn, channel.index) =
      total.moment * share * weight * (inv_variance * kSlopeScale<kTypes>);
}

// Leaves the block's sum for each channel, for ParameterSum to add up.
NORMD_DEVICE void ReportChannels(const Tile& tile, const SlicePartial* partials) {
  const Operation& op = tile.op;
  if (op.parameter_sums == nullptr) return;
  const TileArgs& args = tile.args;
  const int slices = args.slices.value;
  Sums* out = static_cast<Sums*>(op.parameter_sums) + tile.FirstParameterSum();
  MergeMany<Sums>(
      args.channel_shift, tile.width, slices,
      [&](int channel, int i) { return partials[channel * slices + i].own; },
      [&](int channel, int lane, const Sums& total) {
        if (lane == 0) out[channel] = total;
      });
}

// Turns a step's packets into the distances from the mean, and the gradient at the activation's
// input.
template <typename Move, int kChannels>
struct StepReader {
  float mean[kChannels], gain[kChannels], bias[kChannels];

  template <typename Loop, typename Step>
  NORMD_DEVICE void Read(Loop loop, const Operation& op, const Step& step, Slot residual_slot,
                         bool activates, typename Move::Values& gap,
                         typename Move::Values& gradient) const {
    step.ReadX(gap);
    step.ReadDy(gradient);
#pragma unroll
    for (int j = 0; j < Move::kElements; ++j) gap[j] -= mean[j % kChannels];
    if (!activates || !loop.Activates(op)) return;
    typename Move::Values z;
#pragma unroll
    for (int j = 0; j < Move::kElements; ++j)
      z[j] = fmaf(gap[j], gain[j % kChannels], bias[j % kChannels]);
    if (Loop::kGeneral && op.residual.data != nullptr) Move::Add(op.residual, residual_slot, z);
    loop.ActivationGradient(op, z, gradient);
  }
};

template <TileWalk kWalk, Types kTypes, TileCode kCode, RegisterCache kCache>
__global__ void __launch_bounds__(MostThreads(kCache), LeastBlocks(kWalk, kTypes, kCache, true))
    TileBackward(const __grid_constant__ TileArgs args) {
  using WalkT = WalkOf<kWalk, kTypes, kCode>;
  using Move = Mover<kTypes, WalkT::kPlain>;
  using Cursor = typename WalkT::Cursor;
  constexpr int kElements = Move::kElements;
  constexpr int kChannels = WalkT::kChannels;
  const Operation& op = args.op;
  const Tile tile(args);
  const WalkT walk(tile);
  Ring<Move, true, WalkT, kCache> ring(args, walk);
  ring.PrefetchToL2();
  tile.Enter();
  TileSteps<Move, true, WalkT> steps(tile, walk);
  tile.LoadChannels(
      true, [&] { ring.Start(); },
      [&](const Tile::Channel& channel, const PendingChannel& pending) {
        KeepChannel(op, walk, channel, pending);
      });
  steps.Prepare();

  StepReader<Move, kChannels> reader;
  walk.ReadTable(kMeanColumn, reader.mean);
  walk.ReadTable(kGainColumn, reader.gain);
  walk.ReadTable(kBiasColumn, reader.bias);

  SlicePartial* partials = SharedAt<SlicePartial>(args.shared.partials);
  const Sums* totals = nullptr;
  if (op.reduces) {
    Sums sums[kChannels] = {};
    const auto reduce = [&]<typename Loop>(Loop loop, const Cursor& at, Slot slot,
                                           Slot residual_slot) {
      float gap[kElements], gradient[kElements];
      const auto step = steps.At(loop, at, slot);
      reader.Read(loop, op, step, residual_slot, true, gap, gradient);
      if (Loop::kGeneral && args.stores_gradient) {
        step.Store(op.dresidual, gradient);
        Move::Replace(op.dy, slot, gradient);
      }
      step.KeepReal(gap, gradient);
      Sums subtotal{};
#pragma unroll
      for (int j = 0; j < kElements; ++j) {
        Sums& into = kChannels == 1 ? subtotal : sums[j % kChannels];
        into = {into.gradient + gradient[j], fmaf(gradient[j], gap[j], into.moment)};
      }
      if (kChannels == 1)
        sums[0] = {sums[0].gradient + subtotal.gradient, sums[0].moment + subtotal.moment};
    };
    ring.Down(steps.Loops(), reduce);
    walk.template Gather<Sums>(
        tile, [&](int c) { return sums[c]; },
        [&](int index, int channel, Sums own) {
          own.moment *= walk.Table(kInvVarianceColumn, channel);
          const float weight = op.uniform_scale ? 1 : walk.Table(kScaleColumn, channel);
          partials[index] = {own, {own.gradient * weight, own.moment * weight}};
        });
    tile.Post<Sums>(false, [&](int index) { return partials[index].weighted; });
  }
  if (tile.Pools()) totals = tile.Collect<Sums>(false);

  if (op.applies) {
    const Shares<WalkT> shares(args);
    tile.ForEachChannel([&](const Tile::Channel& channel) {
      FinishChannel<kTypes>(tile, walk, channel, totals != nullptr ? totals[channel.group] : Sums{},
                            shares.Of(tile.first_statistic + channel.group));
    });
    __syncthreads();
    AddendSums<WalkT, kElements> addend_sums;
    float offset[kChannels], slope[kChannels];
    walk.ReadTable(kOffsetColumn, offset);
    walk.ReadTable(kSlopeColumn, slope);
    const auto apply = [&]<typename Loop>(Loop loop, const Cursor& at, Slot slot,
                                          Slot residual_slot) {
      float gap[kElements], gradient[kElements];
      const bool stored = Loop::kGeneral && args.stores_gradient;
      const auto step = steps.At(loop, at, slot);
      reader.Read(loop, op, step, residual_slot, !stored, gap, gradient);
      if (Loop::kGeneral && op.dresidual.data != nullptr && !stored)
        step.Store(op.dresidual, gradient);
      if (Loop::kGeneral && op.frozen) {
#pragma unroll
        for (int j = 0; j < kElements; ++j) gradient[j] *= reader.gain[j % kChannels];
      } else {
#pragma unroll
        for (int j = 0; j < kElements; ++j) {
          const float pull =
              fmaf(gap[j] * (1 / kSlopeScale<kTypes>), slope[j % kChannels], offset[j % kChannels]);
          gradient[j] = fmaf(gradient[j], reader.gain[j % kChannels], pull);
        }
      }
      step.StoreDx(gradient, addend_sums);
    };
    ring.Back(steps.Loops(), apply);
    addend_sums.Report(tile, walk);
  }
  ReportChannels(tile, partials);
  if (totals == nullptr) return;
  tile.ForEachOwnStatistic([&](const Tile::Channel& channel) {
    Put(op.dscale, tile.PositionOf(channel), totals[channel.group].moment);
    Put(op.dbias, tile.PositionOf(channel), totals[channel.group].gradient);
  });
}

template <Types kTypes>
const void* Pick(TileWalk walk, TileCode code, RegisterCache cache) {
  using enum TileCode;
  return PickTile<CanCacheInRegisters(kTypes), kPlain, kEdges, kPlainWithAddend, kEdgesWithAddend,
                  kExtended>(walk, code, cache, []<typename W, typename C, typename H>(W, C, H) {
    return EntryPoint(TileBackward<W::value, kTypes, C::value, H::value>);
  });
}

}  // namespace

const void* TileBackwardKernel(TileWalk walk, Types types, TileCode code, RegisterCache cache) {
  return PickTypes(types, [&]<typename T>(T) { return Pick<T::value>(walk, code, cache); });
}

}  // namespace normd::internal
