// The backward kernel of the runs and interleaved walks, for every kind and
// every tier: reduce, combine, apply.

#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/tile/ring.cuh"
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
template <typename T>
constexpr float kSlopeScale = kIsWide<T> ? 0x1p30F : 1;

template <typename WalkT>
NORMD_DEVICE void LoadChannel(const Tile& tile, const WalkT& walk, const Tile::Channel& channel) {
  const WalkArgs& args = tile.args;
  const Position at = tile.PositionOf(channel);
  const Pending pending_scale(args.scale, at.In(args.scale));
  const Pending mean(args.mean, at.In(args.mean));
  const Pending spread(args.spread, at.In(args.spread));
  if (args.activation != Activation::kNone) {
    walk.Table(kBiasColumn, channel.index) = Pending(args.bias, at.In(args.bias)).Get(args.bias);
  }
  const float scale = pending_scale.Get(args.scale, 1.0F);
  const float given = spread.Get(args.spread);
  const float inv_variance =
      args.spread_is_variance ? FastInverseDeviation(given, args.epsilon) : given;
  walk.Table(kMeanColumn, channel.index) = mean.Get(args.mean);
  walk.Table(kGainColumn, channel.index) = scale * inv_variance;
  walk.Table(kScaleColumn, channel.index) = scale;
  walk.Table(kInvVarianceColumn, channel.index) = inv_variance;
}

// `total` is this launch's own sums over the channel's statistic.
template <typename T, typename WalkT>
NORMD_DEVICE void FinishChannel(const Tile& tile, const WalkT& walk, const Tile::Channel& channel,
                                Sums total) {
  const WalkArgs& args = tile.args;
  float share = args.share;
  if (args.given_sums != nullptr) {
    const Partial given = args.given_sums[tile.first_statistic + channel.group];
    total = {static_cast<float>(given.first), static_cast<float>(given.second)};
    share = FastReciprocal(static_cast<float>(given.count));
  }
  const float inv_variance = walk.Table(kInvVarianceColumn, channel.index);
  const float weight = args.uniform_scale ? -walk.Table(kGainColumn, channel.index) : -inv_variance;
  walk.Table(kOffsetColumn, channel.index) = args.centered ? total.gradient * share * weight : 0;
  walk.Table(kSlopeColumn, channel.index) =
      total.moment * share * weight * (inv_variance * kSlopeScale<T>);
}

// Leaves the block's sum for each channel, for ParameterSum to add up.
NORMD_DEVICE void ReportChannels(const Tile& tile, const SlicePartial* partials) {
  const WalkArgs& args = tile.args;
  if (args.parameter_sums == nullptr) return;
  const Tiling& t = args.tiling;
  Sums* out = static_cast<Sums*>(args.parameter_sums) + tile.first_channel +
              (tile.split * t.dense.outer + tile.outer) * t.dense.groups * t.dense.depth;
  MergeMany<Sums>(
      args.channel_shift, tile.width, t.slices,
      [&](int channel, int i) { return partials[channel * t.slices + i].own; },
      [&](int channel, int lane, const Sums& total) {
        if (lane == 0) out[channel] = total;
      });
}

template <typename T, typename WalkT, Hold kHold>
__global__ void __launch_bounds__(MostThreads(kHold),
                                  LeastBlocks(kHold, WalkT::kWalk, true, kPacketElements<T>))
    TileBackward(const __grid_constant__ WalkArgs args) {
  constexpr int kElements = kPacketElements<T>;
  constexpr int kChannels = WalkT::kChannels;
  constexpr bool kPlain = WalkT::kPlain;
  using Cursor = typename WalkT::Cursor;
  const Tile tile(args, WalkT::kWalk);
  const WalkT walk(tile);
  Ring<T, true, WalkT, kHold> ring(args, walk);
  constexpr int kStream = ring.kStreamBytes;
  const bool has_residual = kHold == Hold::kNone && args.tiling.streams > 2;
  const auto fetch = [&](int64_t offset, SharedAddress slot, bool stays) {
    Fetch<T, kPlain>(args, args.x, offset, slot, stays);
    Fetch<T, kPlain>(args, args.dy, offset, slot + kStream, stays);
    if (has_residual) Fetch<T, kPlain>(args, args.residual, offset, slot + 2 * kStream, stays);
  };
  ring.Anticipate();
  tile.Enter();
  ring.Start(fetch);
  tile.ForEachChannel([&](const Tile::Channel& channel) { LoadChannel(tile, walk, channel); });
  __syncthreads();

  float mean[kChannels], gain[kChannels], bias[kChannels];
  walk.ReadTable(kMeanColumn, mean);
  walk.ReadTable(kGainColumn, gain);
  walk.ReadTable(kBiasColumn, bias);
  const auto read = [&](SharedAddress slot, float(&gap)[kElements], float(&gradient)[kElements]) {
    Read<T>(slot, gap);
    Read<T>(slot + kStream, gradient);
#pragma unroll
    for (int j = 0; j < kElements; ++j) gap[j] -= mean[j % kChannels];
    if (args.activation == Activation::kNone) return;
    float z[kElements];
#pragma unroll
    for (int j = 0; j < kElements; ++j)
      z[j] = fmaf(gap[j], gain[j % kChannels], bias[j % kChannels]);
    if (has_residual) AddResidual<T>(slot + 2 * kStream, z);
    Deactivate(args, z, gradient);
  };

  SlicePartial* partials = SharedAt<SlicePartial>(args.tiling.shared.partials);
  const Sums* totals = nullptr;
  if (args.reduces) {
    Sums sums[kChannels] = {};
    ring.Down(fetch, [&](const Cursor& at, SharedAddress slot) {
      float gap[kElements], gradient[kElements];
      read(slot, gap, gradient);
      if (const uint32_t mask = walk.Mask(at); kChannels == 1 && mask != kFullMask<kElements>) {
        Blank(mask, 0, gap);
        Blank(mask, 0, gradient);
      }
      Sums subtotal{};
#pragma unroll
      for (int j = 0; j < kElements; ++j) {
        Sums& into = kChannels == 1 ? subtotal : sums[j % kChannels];
        into = {into.gradient + gradient[j], fmaf(gradient[j], gap[j], into.moment)};
      }
      if (kChannels == 1)
        sums[0] = {sums[0].gradient + subtotal.gradient, sums[0].moment + subtotal.moment};
    });
    walk.template Gather<Sums>(
        tile, [&](int c) { return sums[c]; },
        [&](int index, int channel, Sums own) {
          own.moment *= walk.Table(kInvVarianceColumn, channel);
          const float weight = args.uniform_scale ? 1 : walk.Table(kScaleColumn, channel);
          partials[index] = {own, {own.gradient * weight, own.moment * weight}};
        });
    totals = tile.Combine<Sums>(false, [&](int index) { return partials[index].weighted; });
  }

  if (args.applies) {
    tile.ForEachChannel([&](const Tile::Channel& channel) {
      FinishChannel<T>(tile, walk, channel, args.reduces ? totals[channel.group] : Sums{});
    });
    __syncthreads();
    float offset[kChannels], slope[kChannels];
    walk.ReadTable(kOffsetColumn, offset);
    walk.ReadTable(kSlopeColumn, slope);
    ring.Back(fetch, [&](const Cursor& at, SharedAddress slot) {
      float gap[kElements], gradient[kElements];
      read(slot, gap, gradient);
      if (args.dresidual != nullptr)
        Store<T, kPlain>(args, args.dresidual, walk.Offset(at), walk.Mask(at), gradient);
      if (args.frozen) {
#pragma unroll
        for (int j = 0; j < kElements; ++j) gradient[j] *= gain[j % kChannels];
      } else {
#pragma unroll
        for (int j = 0; j < kElements; ++j) {
          const float pull =
              fmaf(gap[j] * (1 / kSlopeScale<T>), slope[j % kChannels], offset[j % kChannels]);
          gradient[j] = fmaf(gradient[j], gain[j % kChannels], pull);
        }
      }
      if (args.out != nullptr)
        Store<T, kPlain>(args, args.out, walk.Offset(at), walk.Mask(at), gradient);
    });
  }
  if (!args.reduces) return;
  ReportChannels(tile, partials);
  if (totals == nullptr || args.parameter_sums != nullptr) return;
  tile.ForEachOwnStatistic([&](const Tile::Channel& channel) {
    Put(args.dscale, tile.PositionOf(channel), totals[channel.group].moment);
    Put(args.dbias, tile.PositionOf(channel), totals[channel.group].gradient);
  });
}

template <typename T>
const void* Pick(Walk walk, bool plain, Hold hold) {
  return PickTile<T, true>(walk, plain, hold, []<typename Shape>(Shape) {
    return reinterpret_cast<const void*>(TileBackward<T, typename Shape::WalkT, Shape::kHold>);
  });
}

}  // namespace

const void* TileBackwardKernel(Walk walk, DType dtype, bool plain, Hold hold) {
  switch (dtype) {
    case DType::kFloat32:
      return Pick<float>(walk, plain, hold);
    case DType::kFloat16:
      return Pick<__half>(walk, plain, hold);
    case DType::kBFloat16:
      return Pick<__nv_bfloat16>(walk, plain, hold);
    default:
      return nullptr;
  }
}

}  // namespace normd::internal
