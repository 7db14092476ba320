// The forward kernel of the runs and interleaved walks, for every kind and
// every tier: reduce, combine, apply.

#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/tile/ring.cuh"
#include "kernels/cuda/tile/walks.cuh"
#include "kernels/general/formulas.h"

namespace normd::internal {
namespace {

// y = activation((x - mean) * gain + bias + residual).
enum Column { kMeanColumn, kGainColumn, kBiasColumn, kOldMeanColumn, kOldVarianceColumn };

// An int8 x stays in whole steps, with the size of one inside the gain.
template <typename In>
NORMD_DEVICE float Unit(const WalkArgs& args) {
  return sizeof(In) == 1 ? static_cast<float>(args.x_quant_scale) : 1;
}

// Fills the table with what is known before x is read.
template <typename In, typename WalkT>
NORMD_DEVICE void LoadChannel(const Tile& tile, const WalkT& walk, const Tile::Channel& channel) {
  const WalkArgs& args = tile.args;
  const Position at = tile.PositionOf(channel);
  const Pending scale(args.scale, at.In(args.scale));
  const Pending bias(args.bias, at.In(args.bias));
  float gain = Unit<In>(args);
  if (args.spread.data != nullptr) {
    const Pending mean(args.mean, at.In(args.mean));
    const Pending spread(args.spread, at.In(args.spread));
    const float given = spread.Get(args.spread);
    walk.Table(kOldMeanColumn, channel.index) = mean.Get(args.mean);
    walk.Table(kOldVarianceColumn, channel.index) = given;
    if (!args.reduces) {
      const float inv_variance =
          args.spread_is_variance ? FastInverseDeviation(given, args.epsilon) : given;
      gain *= inv_variance;
      walk.Table(kMeanColumn, channel.index) =
          sizeof(In) == 1 ? static_cast<float>(mean.Get<double>(args.mean) / args.x_quant_scale)
                          : mean.Get(args.mean);
      if (channel.depth == 0 && tile.split == 0) {
        Put(args.mean_out, at, mean.Get(args.mean));
        Put(args.inv_variance_out, at, inv_variance);
      }
    }
  }
  walk.Table(kGainColumn, channel.index) = gain * scale.Get(args.scale, 1.0F);
  walk.Table(kBiasColumn, channel.index) = bias.Get(args.bias);
}

// Writes a statistic out, and moves its running values toward it.
template <typename In, typename WalkT>
NORMD_DEVICE void Report(const Tile& tile, const WalkT& walk, const Tile::Channel& channel,
                         const Moments& total) {
  const WalkArgs& args = tile.args;
  const Position at = tile.PositionOf(channel);
  const float mean = total.mean * Unit<In>(args);
  const float spread = total.Spread(args) * Unit<In>(args) * Unit<In>(args);
  Put(args.mean_out, at, mean);
  Put(args.inv_variance_out, at, FastInverseDeviation(spread, args.epsilon));
  if (args.partials != nullptr) {
    args.partials[tile.first_statistic + channel.group] = total.Widen(args.x_quant_scale);
  } else if (args.spread.data != nullptr) {
    Put(args.running_mean_out, at,
        Blend(walk.Table(kOldMeanColumn, channel.index), mean, args.keep, args.momentum));
    Put(args.running_variance_out, at,
        Blend(walk.Table(kOldVarianceColumn, channel.index), spread * args.unbias, args.keep,
              args.momentum));
  }
}

template <typename In, typename Out, typename WalkT, Hold kHold>
__global__ void __launch_bounds__(MostThreads(kHold),
                                  LeastBlocks(kHold, WalkT::kWalk, false, kPacketElements<In>))
    TileForward(const __grid_constant__ WalkArgs args) {
  constexpr int kElements = kPacketElements<In>;
  constexpr int kChannels = WalkT::kChannels;
  constexpr bool kPlain = WalkT::kPlain;
  using Cursor = typename WalkT::Cursor;
  const Tile tile(args, WalkT::kWalk);
  const WalkT walk(tile);
  Ring<In, false, WalkT, kHold> ring(args, walk);
  const bool has_residual = kHold == Hold::kNone && args.tiling.streams > 1;
  const auto fetch = [&](int64_t offset, SharedAddress slot, bool stays) {
    Fetch<In, kPlain>(args, args.x, offset, slot, stays);
    if (has_residual && stays)
      Fetch<In, kPlain>(args, args.residual, offset, slot + ring.kStreamBytes, true);
  };
  ring.Anticipate();
  tile.Enter();
  ring.Start(fetch);
  if (args.applies)
    tile.ForEachChannel(
        [&](const Tile::Channel& channel) { LoadChannel<In>(tile, walk, channel); });

  const Moments* totals = nullptr;
  if (args.reduces) {
    MomentSum<In, kChannels> sum;
    ring.Down(fetch, [&](const Cursor& at, SharedAddress slot) {
      float x[kElements];
      Read<In>(slot, x);
      sum.Add(x, walk.Mask(at));
    });
    Moments* partials = SharedAt<Moments>(args.tiling.shared.partials);
    walk.template Gather<Moments>(
        tile, [&](int c) { return sum.Result(c); },
        [&](int index, int, const Moments& partial) { partials[index] = partial; });
    totals = tile.Combine<Moments>(kChannels == 1, [&](int index) { return partials[index]; });
    if (totals == nullptr) return;
    tile.ForEachChannel([&](const Tile::Channel& channel) {
      const Moments total = totals[channel.group];
      walk.Table(kMeanColumn, channel.index) = args.centered ? total.mean : 0;
      walk.Table(kGainColumn, channel.index) *=
          FastInverseDeviation(total.Spread(args) * Unit<In>(args) * Unit<In>(args), args.epsilon);
    });
  }
  __syncthreads();
  if (args.reduces) {
    tile.ForEachOwnStatistic([&](const Tile::Channel& channel) {
      Report<In>(tile, walk, channel, totals[channel.group]);
    });
  }

  float mean[kChannels], gain[kChannels], bias[kChannels];
  walk.ReadTable(kMeanColumn, mean);
  walk.ReadTable(kGainColumn, gain);
  walk.ReadTable(kBiasColumn, bias);
  ring.Back(fetch, [&](const Cursor& at, SharedAddress slot) {
    float y[kElements];
    Read<In>(slot, y);
#pragma unroll
    for (int j = 0; j < kElements; ++j) {
      y[j] = fmaf(y[j] - mean[j % kChannels], gain[j % kChannels], bias[j % kChannels]);
    }
    if (has_residual) AddResidual<In>(slot + ring.kStreamBytes, y);
    Activate(args, y);
    if constexpr (sizeof(Out) == 1) {
#pragma unroll
      for (float& value : y) value *= args.out_multiplier;
    }
    Store<Out, kPlain>(args, args.out, walk.Offset(at), walk.Mask(at), y);
  });
}

template <typename In, typename Out>
const void* Pick(Walk walk, bool plain, Hold hold) {
  return PickTile<In, (sizeof(Out) > 1)>(walk, plain, hold, []<typename Shape>(Shape) {
    return reinterpret_cast<const void*>(TileForward<In, Out, typename Shape::WalkT, Shape::kHold>);
  });
}

}  // namespace

const void* TileForwardKernel(Walk walk, DType in, DType out, bool plain, Hold hold) {
  if (in == DType::kFloat16 && out == DType::kInt8) return Pick<__half, int8_t>(walk, plain, hold);
  switch (in == out ? in : DType::kFloat64) {
    case DType::kFloat32:
      return Pick<float, float>(walk, plain, hold);
    case DType::kFloat16:
      return Pick<__half, __half>(walk, plain, hold);
    case DType::kBFloat16:
      return Pick<__nv_bfloat16, __nv_bfloat16>(walk, plain, hold);
    case DType::kInt8:
      return Pick<int8_t, int8_t>(walk, plain, hold);
    default:
      return nullptr;
  }
}

}  // namespace normd::internal
