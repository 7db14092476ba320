// Backward with frozen statistics. dx needs no sums, so one pass does it all. x may lie any
// distance from a frozen mean, and large terms may then cancel in dscale or in the activation's
// input. So the sums are float64, and so is the gradient of an element that lies far out.

#include "kernels/cuda/tile/ring.cuh"
#include "kernels/cuda/tile/step.cuh"
#include "kernels/cuda/tile/walks.cuh"

namespace normd::internal {
namespace {

// Past kFarColumn from the mean, a gradient in float32 is too rough.
enum Column { kMeanColumn, kGainColumn, kBiasColumn, kFarColumn };

// The sums of the gradient, and of its product with x.
using WideSums = SumsOf<double>;

struct ExactChannel {
  double mean;
  double inv_variance;
  double scale;
  double bias;
};

template <typename WalkT>
NORMD_DEVICE void KeepChannel(const Tile& tile, const WalkT& walk, const Tile::Channel& channel,
                              const PendingChannel& pending) {
  const Operation& op = tile.op;
  ExactChannel exact{pending.mean.Get<double>(op.mean), pending.spread.Get<double>(op.inv_variance),
                     pending.scale.Get(op.scale, 1.0) + tile.args.exact_scale_offset,
                     pending.bias.Get<double>(op.bias)};
  if (op.variance.data != nullptr) {
    const double sum = pending.spread.Get<double>(op.variance) + op.exact_epsilon;
    exact.inv_variance = sum > 0 && sum < INFINITY ? rsqrt(sum) : NAN;
  }
  SharedAt<ExactChannel>(tile.args.shared.exact_table)[channel.index] = exact;
  walk.Table(kMeanColumn, channel.index) = static_cast<float>(exact.mean);
  walk.Table(kGainColumn, channel.index) = static_cast<float>(exact.inv_variance * exact.scale);
  walk.Table(kBiasColumn, channel.index) = static_cast<float>(exact.bias);
  walk.Table(kFarColumn, channel.index) =
      kFarDeviations * FastReciprocal(static_cast<float>(exact.inv_variance));
}

__device__ __noinline__ double ExactGradient(Activation activation, double alpha, int table,
                                             int channel, float x, float residual, float dy) {
  const ExactChannel& c = SharedAt<ExactChannel>(table)[channel];
  const double z = (x - c.mean) * c.inv_variance * c.scale + c.bias + residual;
  return ActivationGradient(activation, alpha, z, dy);
}

// Leaves the block's sums for each channel, through the memory of its packets.
template <typename WalkT, int kChannels>
NORMD_DEVICE void ReportChannels(const Tile& tile, const WalkT& walk,
                                 const WideSums (&sums)[kChannels]) {
  const TileArgs& args = tile.args;
  WideSums* area = SharedAt<WideSums>(0);
  const int sharers = walk.Sharers();
  __syncthreads();
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    if (const auto [channel, sharer] = walk.Share(tile, c); channel >= 0)
      area[sharer * tile.width + channel] = sums[c];
  }
  __syncthreads();
  WideSums* out = static_cast<WideSums*>(tile.op.parameter_sums) + tile.FirstParameterSum();
  MergeMany<WideSums>(
      args.channel_shift, tile.width, sharers,
      [&](int channel, int sharer) { return area[sharer * tile.width + channel]; },
      [&](int channel, int lane, const WideSums& total) {
        const ExactChannel& c = SharedAt<ExactChannel>(args.shared.exact_table)[channel];
        if (lane == 0)
          out[channel] = {total.gradient,
                          fma(-c.mean, total.gradient, total.moment) * c.inv_variance};
      });
}

template <typename V, TileWalk kWalk>
__global__ void __launch_bounds__(kMaxThreads, kFrozenResidentThreads / kMaxThreads)
    TileFrozen(const __grid_constant__ TileArgs args) {
  using WalkT = WalkOf<V, kWalk>;
  constexpr int kElements = V::kElements;
  constexpr int kChannels = WalkT::kChannels;
  const Operation& op = args.op;
  const Tile tile(args);
  const WalkT walk(tile);
  Ring<V, true, WalkT, RegisterCache::kNone> ring(args, walk);
  ring.PrefetchToL2();
  tile.Enter();
  TileSteps<V, true, WalkT> steps(tile, walk);
  tile.LoadChannels(
      true, [&] { ring.Start(); },
      [&](const Tile::Channel& channel, const PendingChannel& pending) {
        KeepChannel(tile, walk, channel, pending);
      });
  steps.Prepare();

  float mean[kChannels], gain[kChannels], bias[kChannels];
  walk.ReadTable(kMeanColumn, mean);
  walk.ReadTable(kGainColumn, gain);
  walk.ReadTable(kBiasColumn, bias);
  WideSums sums[kChannels] = {};
  AddendSums<V, WalkT> addend_sums;
  const auto apply = [&](V /*loop*/, const typename WalkT::Cursor& at, Slot slot,
                         Slot residual_slot) {
    const auto step = steps.template At<V>(at, slot, residual_slot);
    const uint32_t mask = step.real();
    float x[kElements], gap[kElements], gradient[kElements];
    step.ReadX(x);
#pragma unroll
    for (int j = 0; j < kElements; ++j) gap[j] = x[j] - mean[j % kChannels];
    ReadGradient<V>(op, step, gap, gain, bias, gradient);
    const auto add = [&](int j, double term) {
      WideSums& sum = sums[j % kChannels];
      sum = {sum.gradient + term, fma(term, double{x[j]}, sum.moment)};
    };
    uint32_t far = 0;
    if (!OnlySelects(op.activation) && !V::Has(op, kSlopeFromY)) {
      float limit[kChannels];
      walk.ReadTable(kFarColumn, limit);
#pragma unroll
      for (int j = 0; j < kElements; ++j)
        far |= fabsf(gap[j]) > limit[j % kChannels] ? mask & 1U << j : 0;
    }
#pragma unroll
    for (int j = 0; j < kElements && far != 0; ++j) {
      if ((far >> j & 1) == 0) continue;
      float residual[kElements] = {}, dy[kElements];
      AddIfGiven<V>(op, step, kResidual, residual);
      step.Read(kDy, dy);
      const double exact =
          ExactGradient(op.activation, args.exact_alpha, args.shared.exact_table,
                        walk.Share(tile, j % kChannels).channel, x[j], residual[j], dy[j]);
      gradient[j] = static_cast<float>(exact);
      add(j, exact - gradient[j]);
    }

    if (op.parameter_sums != nullptr) {
      step.KeepReal(x);
      step.KeepReal(gradient);
#pragma unroll
      for (int j = 0; j < kElements; ++j) add(j, gradient[j]);
    }
    WriteBackward<V>(op, step, gap, gain, 0.0F, 0.0F, 1.0F, gradient);
    addend_sums.Add(step, gradient);
  };
  ring.Down(OneLoop<V>(), apply);
  if (op.parameter_sums != nullptr) ReportChannels(tile, walk, sums);
  addend_sums.Report(tile, walk);
}

}  // namespace

const KernelList& TileFrozenKernels() {
  return ListKernels<kTileFrozenVariants>([]<typename V>(V, auto add) {
    add(TileShape(TileWalk::kRuns, RegisterCache::kNone), TileFrozen<V, TileWalk::kRuns>);
    add(TileShape(TileWalk::kInterleaved, RegisterCache::kNone),
        TileFrozen<V, TileWalk::kInterleaved>);
  });
}

}  // namespace normd::internal
