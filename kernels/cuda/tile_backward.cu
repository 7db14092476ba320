// The backward kernel of the runs and interleaved walks, for every kind and
// every tier: reduce, combine, apply.

#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/ring.cuh"
#include "kernels/cuda/walks.cuh"
#include "kernels/general/formulas.h"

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

// The slope holds inv_variance squared, which for wide types could underflow.
template <typename T>
constexpr float kSlopeScale = kIsWide<T> ? 0x1p30F : 1;

template <typename T>
NORMD_DEVICE void LoadChannel(const WalkArgs& args, const Tile::Channel& channel) {
  const auto table = [&](int column) -> float& { return Table<kPacketElements<T>>(args, column, channel.index); };
  const Position& at = channel.position;
  const Pending scale(args.scale, at.In(args.scale));
  const Pending bias(args.bias, at.In(args.bias));
  const Pending mean(args.mean, at.In(args.mean));
  const Pending spread(args.spread, at.In(args.spread));
  const float given = spread.Get(args.spread);
  const float inv_variance = args.spread_is_variance ? InverseDeviation(given, args.epsilon) : given;
  table(kMeanColumn) = mean.Get(args.mean);
  table(kGainColumn) = scale.Get(args.scale, 1.0F) * inv_variance;
  table(kBiasColumn) = bias.Get(args.bias);
  table(kScaleColumn) = scale.Get(args.scale, 1.0F);
  table(kInvVarianceColumn) = inv_variance;
}

// `total` is this launch's own sums over the channel's statistic.
template <typename T>
NORMD_DEVICE void FinishChannel(const WalkArgs& args, const Tile::Channel& channel, Sums total) {
  const auto table = [&](int column) -> float& { return Table<kPacketElements<T>>(args, column, channel.index); };
  if (channel.leads && args.reduces) {
    Put(args.dscale, channel.position, total.moment);
    Put(args.dbias, channel.position, total.gradient);
  }
  float count = args.count;
  if (args.given_sums != nullptr) {
    const Partial given = args.given_sums[channel.statistic];
    total = {static_cast<float>(given.first), static_cast<float>(given.second)};
    count = static_cast<float>(given.count);
  }
  const float inv_variance = table(kInvVarianceColumn);
  const float weight = args.uniform_scale ? -table(kGainColumn) : -inv_variance;
  const float share = 1 / count;
  table(kOffsetColumn) = args.centered ? total.gradient * share * weight : 0;
  table(kSlopeColumn) = total.moment * share * weight * (inv_variance * kSlopeScale<T>);
}

template <typename T, typename WalkT>
__global__ void __launch_bounds__(kMaxThreads, ResidentThreads(WalkT::kWalk, true, kPacketElements<T>) / kMaxThreads)
    TileBackward(const __grid_constant__ WalkArgs args) {
  constexpr int kElements = kPacketElements<T>;
  constexpr int kChannels = WalkT::kChannels;
  const Tile tile(args);
  const WalkT walk(tile);
  const int dy_slot = args.tiling.threads;
  const auto fetch = [&](int step, Packet<T>* slot, bool stays) {
    const int64_t offset = walk.Find(step).offset;
    Fetch(args, args.x, offset, slot, stays);
    Fetch(args, args.dy, offset, slot + dy_slot, stays);
    if (args.residual != nullptr) Fetch(args, args.residual, offset, slot + 2 * dy_slot, stays);
  };
  AwaitPredecessor();
  if (args.tiling.hints & 8) AdmitSuccessor();
  Ring<T, kBackwardDepth, decltype(fetch)> ring(args, walk.steps, fetch);
  tile.ForEachChannel([&](const Tile::Channel& channel) { LoadChannel<T>(args, channel); });
  __syncthreads();

  float mean[kChannels], gain[kChannels], bias[kChannels];
  ReadTable<kElements>(args, walk, kMeanColumn, mean);
  ReadTable<kElements>(args, walk, kGainColumn, gain);
  ReadTable<kElements>(args, walk, kBiasColumn, bias);
  const auto read = [&](const Packet<T>* slot, float(&gap)[kElements], float(&gradient)[kElements]) {
    slot[0].Unpack(gap);
    slot[dy_slot].Unpack(gradient);
#pragma unroll
    for (int j = 0; j < kElements; ++j) gap[j] -= mean[j % kChannels];
    if (args.activation == Activation::kNone) return;
    float z[kElements];
#pragma unroll
    for (int j = 0; j < kElements; ++j) z[j] = fmaf(gap[j], gain[j % kChannels], bias[j % kChannels]);
    if (args.residual != nullptr) AddResidual(slot[2 * dy_slot], z);
    Deactivate(args, z, gradient);
  };

  const Sums* totals = nullptr;
  if (args.reduces) {
    Sums sums[kChannels] = {};
    ring.Down([&](int step, const Packet<T>* slot) {
      float gap[kElements], gradient[kElements];
      read(slot, gap, gradient);
      if (const uint32_t mask = walk.Find(step).mask; kChannels == 1 && mask != kFullMask<kElements>) {
        Blank(mask, 0, gap);
        Blank(mask, 0, gradient);
      }
      Sums subtotal{};
#pragma unroll
      for (int j = 0; j < kElements; ++j) {
        Sums& into = kChannels == 1 ? subtotal : sums[j % kChannels];
        into = {into.gradient + gradient[j], fmaf(gradient[j], gap[j], into.moment)};
      }
      if (kChannels == 1) sums[0].Merge(subtotal);
    });
    const Dense& dense = args.tiling.dense;
    const int64_t first_sum = (tile.split * dense.outer + tile.outer) * dense.groups * dense.depth + tile.first_channel;
    walk.template Gather<Sums>(
        tile, [&](int c) { return sums[c]; },
        [&](int channel, Sums total) {
          total.moment *= Table<kElements>(args, kInvVarianceColumn, channel);
          if (args.parameter_sums != nullptr) {
            static_cast<float2*>(args.parameter_sums)[first_sum + channel] = total.Pair();
          }
          const float weight = args.uniform_scale ? 1 : Table<kElements>(args, kScaleColumn, channel);
          tile.channel_partials<Sums>()[channel] = {total.gradient * weight, total.moment * weight};
        });
    totals = tile.Combine<Sums>();
    if (totals == nullptr) return;
  }
  tile.ForEachChannel([&](const Tile::Channel& channel) {
    FinishChannel<T>(args, channel, totals == nullptr ? Sums{} : totals[channel.group]);
  });
  __syncthreads();

  float offset[kChannels], slope[kChannels];
  ReadTable<kElements>(args, walk, kOffsetColumn, offset);
  ReadTable<kElements>(args, walk, kSlopeColumn, slope);
  ring.Back([&](int step, const Packet<T>* slot) {
    float gap[kElements], gradient[kElements];
    read(slot, gap, gradient);
    const Spot spot = walk.Find(step);
    if (args.dresidual != nullptr) Store<T>(args, args.dresidual, spot.offset, spot.mask, gradient);
    if (args.out == nullptr) return;
    if (args.frozen) {
#pragma unroll
      for (int j = 0; j < kElements; ++j) gradient[j] *= gain[j % kChannels];
    } else {
#pragma unroll
      for (int j = 0; j < kElements; ++j) {
        const float pull = fmaf(gap[j] * (1 / kSlopeScale<T>), slope[j % kChannels], offset[j % kChannels]);
        gradient[j] = fmaf(gradient[j], gain[j % kChannels], pull);
      }
    }
    Store<T>(args, args.out, spot.offset, spot.mask, gradient);
  });
  tile.Leave();
}

template <typename T>
const void* Pick(Walk walk) {
  constexpr int kElements = kPacketElements<T>;
  return walk == Walk::kRuns ? reinterpret_cast<const void*>(TileBackward<T, RunsWalk<kElements>>)
                             : reinterpret_cast<const void*>(TileBackward<T, InterleavedWalk<kElements>>);
}

}  // namespace

const void* TileBackwardKernel(Walk walk, DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return Pick<float>(walk);
    case DType::kFloat16:
      return Pick<__half>(walk);
    case DType::kBFloat16:
      return Pick<__nv_bfloat16>(walk);
    default:
      return nullptr;
  }
}

}  // namespace normd::internal
