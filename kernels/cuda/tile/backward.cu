// The backward kernel of the runs and interleaved walks, for every kind and
// every tier: reduce, combine, apply.

#include "kernels/cuda/tile/ring.cuh"
#include "kernels/cuda/tile/step.cuh"
#include "kernels/cuda/tile/walks.cuh"

namespace normd::internal {
namespace {

// With g the gradient at the activation's input,
//   dx = g * gain + offset + (x - mean) * slope.
// Offset and slope take over the columns of scale and mean.
enum Column {
  kMeanColumn,
  kGainColumn,
  kBiasColumn,
  kScaleColumn,
  kInvVarianceColumn,
  kOffsetColumn = kScaleColumn,
  kSlopeColumn = kMeanColumn,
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
template <typename V, typename WalkT>
NORMD_DEVICE void FinishChannel(const Tile& tile, const WalkT& walk, const Tile::Channel& channel,
                                Sums total, float share) {
  const Operation& op = tile.op;
  if (op.shard.data != nullptr) {
    const Partial given = ShardOf(op, tile.first_statistic + channel.group);
    total = {static_cast<float>(given.first), static_cast<float>(given.second)};
    share = FastReciprocal(static_cast<float>(given.count));
  }
  const float inv_variance = walk.Table(kInvVarianceColumn, channel.index);
  const float weight = op.uniform_scale ? -walk.Table(kGainColumn, channel.index) : -inv_variance;
  walk.Table(kOffsetColumn, channel.index) =
      V::Has(op, kCentered) ? total.gradient * share * weight : 0;
  walk.Table(kSlopeColumn, channel.index) =
      total.moment * share * weight * (inv_variance * kSlopeScale<V::kTypes>);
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

template <typename V, TileWalk kWalk, RegisterCache kCache>
__global__ void __launch_bounds__(MostThreads(kCache),
                                  LeastBlocks(kWalk, V::kElements, kCache, true))
    TileBackward(const __grid_constant__ TileArgs args) {
  using WalkT = WalkOf<V, kWalk>;
  using Cursor = typename WalkT::Cursor;
  constexpr int kElements = V::kElements;
  constexpr int kChannels = WalkT::kChannels;
  constexpr bool kOnePass = V::Always(kGlobalSums);
  const Operation& op = args.op;
  const Tile tile(args);
  const WalkT walk(tile);
  Ring<V, true, WalkT, kCache> ring(args, walk);
  ring.PrefetchToL2();
  tile.Enter();
  TileSteps<V, true, WalkT> steps(tile, walk);
  tile.LoadChannels(
      true, [&] { ring.Start(); },
      [&](const Tile::Channel& channel, const PendingChannel& pending) {
        KeepChannel(op, walk, channel, pending);
      });
  steps.Prepare();

  float mean[kChannels], gain[kChannels], bias[kChannels];
  walk.ReadTable(kMeanColumn, mean);
  walk.ReadTable(kGainColumn, gain);
  walk.ReadTable(kBiasColumn, bias);

  float offset[kChannels], slope[kChannels];
  const auto finish = [&](const Sums* totals) {
    // Every thread must have read the means, whose column the slopes take.
    if (totals == nullptr) __syncthreads();
    const Shares<V> shares(args);
    tile.ForEachChannel([&](const Tile::Channel& channel) {
      FinishChannel<V>(tile, walk, channel, totals != nullptr ? totals[channel.group] : Sums{},
                       shares.Of(tile.first_statistic + channel.group));
    });
    __syncthreads();
    walk.ReadTable(kOffsetColumn, offset);
    walk.ReadTable(kSlopeColumn, slope);
  };
  AddendSums<V, WalkT> addend_sums;
  const auto write = [&]<typename Loop>(Loop, const auto& step, auto& gap, auto& gradient) {
    Standardize(gap, 0.0F, 1 / kSlopeScale<V::kTypes>);
    WriteBackward<Loop>(op, step, gap, gain, slope, offset, 1.0F, gradient);
    addend_sums.Add(step, gradient);
  };
  if (kOnePass) finish(nullptr);

  SlicePartial* partials = SharedAt<SlicePartial>(args.shared.partials);
  if (op.reduces) {
    Sums sums[kChannels] = {};
    const auto reduce = [&]<typename Loop>(Loop, const Cursor& at, Slot slot, Slot residual_slot) {
      const auto step = steps.template At<Loop>(at, slot, residual_slot);
      float gap[kElements], gradient[kElements];
      step.ReadX(gap);
      Standardize(gap, mean, 1.0F);
      ReadGradient<Loop>(op, step, gap, gain, bias, gradient);
      if (Loop::Has(op, kStoresGradient)) {
        step.Store(kDresidual, gradient);
        Mover<V>::Replace(op, kDy, slot, gradient);
      }
      step.KeepReal(gap);
      step.KeepReal(gradient);
      Sums subtotal{};
#pragma unroll
      for (int j = 0; j < kElements; ++j) {
        Sums& into = kChannels == 1 ? subtotal : sums[j % kChannels];
        into = {into.gradient + gradient[j], fmaf(gradient[j], gap[j], into.moment)};
      }
      if (kChannels == 1)
        sums[0] = {sums[0].gradient + subtotal.gradient, sums[0].moment + subtotal.moment};
      if (kOnePass) write(Loop(), step, gap, gradient);
    };
    ring.Down(steps, reduce);
    walk.template Gather<Sums>(
        tile, [&](int c) { return sums[c]; },
        [&](int index, int channel, Sums own) {
          own.moment *= walk.Table(kInvVarianceColumn, channel);
          const float weight = op.uniform_scale ? 1 : walk.Table(kScaleColumn, channel);
          partials[index] = {own, {own.gradient * weight, own.moment * weight}};
        });
    if constexpr (kOnePass) {
      __syncthreads();
    } else {
      tile.Post<Sums>(false, [&](int index) { return partials[index].weighted; });
    }
  }
  const Sums* totals = !kOnePass && tile.Pools() ? tile.Collect<Sums>(false) : nullptr;

  if (!kOnePass && op.applies) {
    finish(totals);
    ring.Back(steps, [&]<typename Loop>(Loop, const Cursor& at, Slot slot, Slot residual_slot) {
      const auto step = steps.template At<Loop>(at, slot, residual_slot);
      float gap[kElements], gradient[kElements];
      step.ReadX(gap);
      Standardize(gap, mean, 1.0F);
      if (Loop::Has(op, kStoresGradient)) {
        step.Read(kDy, gradient);
      } else {
        ReadGradient<Loop>(op, step, gap, gain, bias, gradient);
      }
      write(Loop(), step, gap, gradient);
    });
  }
  if (op.applies) addend_sums.Report(tile, walk);
  ReportChannels(tile, partials);
  if (!op.applies) return tile.WriteShard(totals);
  if (totals == nullptr) return;
  tile.ForEachOwnStatistic([&](const Tile::Channel& channel) {
    Put(op.dscale, tile.PositionOf(channel), totals[channel.group].moment);
    Put(op.dbias, tile.PositionOf(channel), totals[channel.group].gradient);
  });
}

}  // namespace

const KernelList& TileBackwardKernels() {
  return ListKernels<kTileBackwardVariants>([]<typename V>(V, auto add) {
    ForEachTileShape<V>([&]<TileWalk kWalk, RegisterCache kCache>() {
      add(TileShape(kWalk, kCache), TileBackward<V, kWalk, kCache>);
    });
  });
}

}  // namespace normd::internal
