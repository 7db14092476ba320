// The forward kernel of the runs and interleaved walks, for every kind and
// every tier: reduce, combine, apply.

#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/ring.cuh"
#include "kernels/cuda/walks.cuh"
#include "kernels/general/formulas.h"

namespace normd::internal {
namespace {

// y = activation((x - mean) * gain + bias + residual). An int8 x stays in
// whole steps, with its quantization scale inside the gain.
enum Column { kMeanColumn, kGainColumn, kBiasColumn, kOldMeanColumn, kOldVarianceColumn };

// Fills the table with what is known before x is read.
template <typename In>
NORMD_DEVICE void LoadChannel(const WalkArgs& args, const Tile::Channel& channel) {
  const auto table = [&](int column) -> float& { return Table<kPacketElements<In>>(args, column, channel.index); };
  const Position& at = channel.position;
  const SmallOperand& first = args.reduces ? args.running_mean : args.mean;
  const SmallOperand& second = args.reduces ? args.running_variance : args.spread;
  const Pending scale(args.scale, at.In(args.scale));
  const Pending bias(args.bias, at.In(args.bias));
  const Pending mean(first, at.In(first));
  const Pending spread(second, at.In(second));
  float gain = scale.Get(args.scale, 1.0F) * (sizeof(In) == 1 ? static_cast<float>(args.x_quant_scale) : 1);
  table(kBiasColumn) = bias.Get(args.bias);
  if (args.reduces) {
    table(kOldMeanColumn) = mean.Get(first);
    table(kOldVarianceColumn) = spread.Get(second);
  } else {
    const float given = spread.Get(second);
    const float inv_variance = args.spread_is_variance ? InverseDeviation(given, args.epsilon) : given;
    gain *= inv_variance;
    table(kMeanColumn) =
        sizeof(In) == 1 ? static_cast<float>(mean.Get<double>(first) / args.x_quant_scale) : mean.Get(first);
    if (channel.leads) {
      Put(args.mean_out, at, mean.Get(first));
      Put(args.inv_variance_out, at, inv_variance);
    }
  }
  table(kGainColumn) = gain;
}

// Completes the table from a statistic's moments, and reports them.
template <typename In>
NORMD_DEVICE void FinishChannel(const WalkArgs& args, const Tile::Channel& channel, const Moments& total) {
  const auto table = [&](int column) -> float& { return Table<kPacketElements<In>>(args, column, channel.index); };
  const float unit = sizeof(In) == 1 ? static_cast<float>(args.x_quant_scale) : 1;
  const float center = args.centered ? total.mean : 0;
  const float variance = (args.centered ? total.Variance() : fmaf(total.mean, total.mean, total.Variance())) * unit * unit;
  const float inv_variance = InverseDeviation(variance, args.epsilon);
  table(kMeanColumn) = center;
  table(kGainColumn) *= inv_variance;
  if (!channel.leads) return;
  if (args.partials != nullptr) args.partials[channel.statistic] = total.Widen(args.x_quant_scale);
  const Position& at = channel.position;
  Put(args.mean_out, at, center * unit);
  Put(args.inv_variance_out, at, inv_variance);
  if (args.running_mean.data == nullptr) return;
  const float target = RunningTarget(variance, args.count, args.biased_running_variance);
  Put(args.running_mean_out, at, Blend(table(kOldMeanColumn), center * unit, args.keep, args.momentum));
  Put(args.running_variance_out, at, Blend(table(kOldVarianceColumn), target, args.keep, args.momentum));
}

template <typename In, typename Out, typename WalkT>
__global__ void __launch_bounds__(kMaxThreads, ResidentThreads(WalkT::kWalk, false, kPacketElements<In>) / kMaxThreads)
    TileForward(const __grid_constant__ WalkArgs args) {
  constexpr int kElements = kPacketElements<In>;
  constexpr int kChannels = WalkT::kChannels;
  const Tile tile(args);
  const WalkT walk(tile);
  const int residual_slot = args.tiling.threads;
  const auto fetch = [&](int step, Packet<In>* slot, bool stays) {
    const int64_t offset = walk.Find(step).offset;
    Fetch(args, args.x, offset, slot, stays);
    if (args.residual != nullptr && stays) Fetch(args, args.residual, offset, slot + residual_slot, true);
  };
  AwaitPredecessor();
  if (args.tiling.hints & 8) AdmitSuccessor();
  Ring<In, kForwardDepth, decltype(fetch)> ring(args, walk.steps, fetch);
  if (args.applies) tile.ForEachChannel([&](const Tile::Channel& channel) { LoadChannel<In>(args, channel); });

  if (args.reduces) {
    MomentSum<In, kChannels> sum;
    ring.Down([&](int step, const Packet<In>* slot) {
      float x[kElements];
      slot->Unpack(x);
      sum.Add(x, walk.Find(step).mask);
    });
    walk.template Gather<Moments>(
        tile, [&](int c) { return sum.Result(c); },
        [&](int channel, const Moments& total) { tile.channel_partials<Moments>()[channel] = total; });
    const Moments* totals = tile.Combine<Moments>();
    if (totals == nullptr) return;
    tile.ForEachChannel(
        [&](const Tile::Channel& channel) { FinishChannel<In>(args, channel, totals[channel.group]); });
  }
  __syncthreads();

  float mean[kChannels], gain[kChannels], bias[kChannels];
  ReadTable<kElements>(args, walk, kMeanColumn, mean);
  ReadTable<kElements>(args, walk, kGainColumn, gain);
  ReadTable<kElements>(args, walk, kBiasColumn, bias);
  ring.Back([&](int step, const Packet<In>* slot) {
    float y[kElements];
    slot->Unpack(y);
#pragma unroll
    for (int j = 0; j < kElements; ++j) {
      y[j] = fmaf(y[j] - mean[j % kChannels], gain[j % kChannels], bias[j % kChannels]);
    }
    if (args.residual != nullptr) AddResidual(slot[residual_slot], y);
    Activate(args, y);
    if constexpr (sizeof(Out) == 1) {
#pragma unroll
      for (float& value : y) value *= args.out_multiplier;
    }
    const Spot spot = walk.Find(step);
    Store<Out>(args, args.out, spot.offset, spot.mask, y);
  });
  tile.Leave();
}

template <typename In, typename Out>
const void* Pick(Walk walk) {
  constexpr int kElements = kPacketElements<In>;
  return walk == Walk::kRuns ? reinterpret_cast<const void*>(TileForward<In, Out, RunsWalk<kElements>>)
                             : reinterpret_cast<const void*>(TileForward<In, Out, InterleavedWalk<kElements>>);
}

}  // namespace

const void* TileForwardKernel(Walk walk, DType in, DType out) {
  if (in == DType::kFloat16 && out == DType::kInt8) return Pick<__half, int8_t>(walk);
  switch (in == out ? in : DType::kFloat64) {
    case DType::kFloat32:
      return Pick<float, float>(walk);
    case DType::kFloat16:
      return Pick<__half, __half>(walk);
    case DType::kBFloat16:
      return Pick<__nv_bfloat16, __nv_bfloat16>(walk);
    case DType::kInt8:
      return Pick<int8_t, int8_t>(walk);
    default:
      return nullptr;
  }
}

}  // namespace normd::internal
