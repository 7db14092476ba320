// The backward kernel of the rows walk: reduce, combine, apply, a row at a time.

#include "kernels/cuda/rows/walk.cuh"

namespace normd::internal {
namespace {

// The loads of a row's statistics.
template <bool kPackedFloats>
class PendingStatistics {
 public:
  NORMD_DEVICE void Ask(const Operation& op, int statistic) {
    const Position at(op, statistic, 0);
    mean_ = Pending(op.mean, at);
    inv_variance_ = Pending(op.inv_variance, at);
  }
  NORMD_DEVICE float Mean(const Operation& op) const { return mean_.Get(op.mean); }
  NORMD_DEVICE float InvVariance(const Operation& op) const {
    return inv_variance_.Get(op.inv_variance);
  }

 private:
  Pending mean_, inv_variance_;
};

template <>
class PendingStatistics<true> {
 public:
  NORMD_DEVICE void Ask(const Operation& op, int statistic) {
    if (op.mean.data != nullptr) mean_ = static_cast<const float*>(op.mean.data)[statistic];
    inv_variance_ = static_cast<const float*>(op.inv_variance.data)[statistic];
  }
  NORMD_DEVICE float Mean(const Operation& /*op*/) const { return mean_; }
  NORMD_DEVICE float InvVariance(const Operation& /*op*/) const { return inv_variance_; }

 private:
  float mean_ = 0, inv_variance_ = 0;
};

// Adds up the block's sums for each column, through the memory of its packets.
template <typename WalkT, int kPackets, int kElements>
NORMD_DEVICE void ReportColumns(const RowsArgs& args, const WalkT& walk,
                                const Sums (&sums)[kPackets][kElements]) {
  Sums* area = SharedAt<Sums>(0);
  // A part's packets may start before its first column, and so its range does too.
  const int begin = args.parts.value > 1 ? walk.Column(0) - walk.lane * kElements : 0;
  const int span = args.parts.value > 1
                       ? min(args.packets_per_thread * Threads() * kElements, args.width - begin)
                       : args.width;
  // Within each packet, columns are shuffled to spread them over the banks.
  const int shuffled = span & -kElements;
  const auto place = [&](int index) {
    return index < shuffled ? index ^ (index >> 4 & (kElements - 1)) : index;
  };
  __syncthreads();
#pragma unroll
  for (int k = 0; k < kPackets; ++k) {
#pragma unroll
    for (int j = 0; j < kElements; ++j) {
      if (walk.Holds(k) && (walk.Mask(k) >> j & 1))
        area[walk.row * span + place(walk.Column(k) + j - begin)] = sums[k][j];
    }
  }
  __syncthreads();
  Sums* out = static_cast<Sums*>(args.op.parameter_sums) +
              (int64_t{walk.split} * args.sets + walk.set) * args.width + begin;
#pragma unroll 4
  for (int index = static_cast<int>(threadIdx.x) + max(-begin, 0); index < span;
       index += Threads()) {
    const Sums* from = area + place(index);
    Sums::Merger merger;
    merger.Start(*from);
#pragma unroll 4
    for (int row = 1; row < args.rows_per_step.value; ++row) merger.Add(from[row * span]);
    out[index] = merger.Result();
  }
}

template <typename V>
__global__ void __launch_bounds__(kMaxThreads, kRowsResidentThreads / kMaxThreads)
    RowsBackward(const __grid_constant__ RowsArgs args) {
  using WalkT = RowsWalk<V, true>;
  constexpr int kElements = V::kElements;
  constexpr int kPackets = WalkT::kPackets;
  using Floats = Packet<float, 4>;
  const Operation& op = args.op;
  WalkT walk(args);
  walk.Start();
  // A row's statistics are asked for one row ahead.
  PendingStatistics<!V::Can(kOddStatistics)> next;
  const auto ask = [&](int statistic) {
    if (walk.Exists(statistic)) next.Ask(op, statistic);
  };
  ask(walk.FirstStatistic());
  // Only an activation needs the bias. No registers are left for it, so it waits in shared memory.
  const auto kept_bias = [&](int k, int j) -> Floats& {
    return SharedAt<Floats>(args.shared.bias)[(k * kElements + j) / 4 * Threads() + threadIdx.x];
  };
  typename WalkT::PerColumn scale;
  if (Activates<V>(op)) {
    walk.LoadParameters(op.bias, 0, scale);
#pragma unroll
    for (int i = 0; i < kPackets * kElements; i += 4) {
      const float* four = &scale[i / kElements][i % kElements];
      kept_bias(0, i) = Floats::Pack({four[0], four[1], four[2], four[3]});
    }
  }
  walk.LoadScale(scale);
  Sums columns[kPackets][kElements] = {};

  walk.ForEachRow([&](const typename WalkT::Row& row) {
    const float mean = V::Can(kCentered) ? next.Mean(op) : 0;
    const float inv_variance = next.InvVariance(op);
    typename WalkT::PerColumn x_hat, gradient;
    walk.ForEachStep(row, [&](int k, const auto& step) {
      float bias[kElements];
#pragma unroll
      for (int j = 0; j < kElements && Activates<V>(op); j += 4) {
        const Floats four = kept_bias(k, j);
#pragma unroll
        for (int i = 0; i < 4; ++i) bias[j + i] = __uint_as_float(four.word[i]);
      }
      step.ReadX(x_hat[k]);
      Standardize(x_hat[k], mean, inv_variance);
      ReadGradient<V>(op, step, x_hat[k], scale[k], bias, gradient[k]);
    });

    Sums total{};
    if (walk.reduces() && row.exists) {
      walk.ForEachPacket([&](int k) {
        if (walk.Mask(k) != kFullMask<kElements>) {
          Blank(walk.Mask(k), 0, x_hat[k]);
          Blank(walk.Mask(k), 0, gradient[k]);
        }
#pragma unroll
        for (int j = 0; j < kElements; ++j) {
          const float moment = gradient[k][j] * x_hat[k][j];
          columns[k][j].moment += moment;
          total.moment = fmaf(moment, scale[k][j], total.moment);
          if (V::Can(kDbias)) columns[k][j].gradient += gradient[k][j];
          if (V::Can(kCentered)) total.gradient = fmaf(gradient[k][j], scale[k][j], total.gradient);
        }
      });
    }
    ask(row.statistic + walk.StatisticStep());
    if (walk.reduces()) total = walk.MergeRow(row, total);
    if (!walk.applies() || !row.exists) return;
    if (V::Can(kPartOfCall) && op.shard.data != nullptr) {
      const Partial& sums = ShardOf(op, row.statistic);
      total = {static_cast<float>(sums.first), static_cast<float>(sums.second)};
    }
    const float offset = V::Has(op, kCentered) ? total.gradient * -op.share : 0;
    const float slope = total.moment * -op.share;
    walk.ForEachStep(row, [&](int k, const auto& step) {
      WriteBackward<V>(op, step, x_hat[k], scale[k], slope, offset, inv_variance, gradient[k]);
    });
  });
  if (op.parameter_sums != nullptr) ReportColumns(args, walk, columns);
}

}  // namespace

const KernelList& RowsBackwardKernels() {
  return ListKernels<kRowsBackwardVariants>(
      []<typename V>(V, auto add) { add(0, RowsBackward<V>); });
}

}  // namespace normd::internal
