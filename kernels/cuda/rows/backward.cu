// The backward kernel of the rows walk: reduce, combine, apply, a row at a time.

#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/rows/walk.cuh"

namespace normd::internal {
namespace {

// Adds up the block's sums for each column, through the memory of its packets.
template <typename WalkT, int kPackets, int kElements>
NORMD_DEVICE void ReportColumns(const RowsArgs& args, const WalkT& walk,
                                const Sums (&sums)[kPackets][kElements]) {
  const Operation& op = args.op;
  Sums* area = SharedAt<Sums>(0);
  // Within each packet, columns are shuffled to spread them over the banks.
  const int shuffled = args.width & -kElements;
  const auto place = [&](int column) {
    return column < shuffled ? column ^ (column >> 4 & (kElements - 1)) : column;
  };
  __syncthreads();
#pragma unroll
  for (int k = 0; k < kPackets; ++k) {
#pragma unroll
    for (int j = 0; j < kElements; ++j) {
      if (walk.Mask(k) >> j & 1)
        area[walk.row * args.width + place(walk.Column(k) + j)] = sums[k][j];
    }
  }
  __syncthreads();
  Sums* out = static_cast<Sums*>(op.parameter_sums) +
              (int64_t{walk.split} * args.sets + walk.set) * args.width;
#pragma unroll 4
  for (int column = static_cast<int>(threadIdx.x); column < args.width; column += Threads()) {
    const Sums* from = area + place(column);
    Sums::Merger merger;
    merger.Start(*from);
#pragma unroll 4
    for (int row = 1; row < args.rows_per_step; ++row) merger.Add(from[row * args.width]);
    out[column] = merger.Result();
  }
}

template <Types kTypes, int kPerThread, bool kPlain, bool kSumsColumns>
__global__ void __launch_bounds__(kMaxThreads, RowsResidentThreads(true, kPerThread) / kMaxThreads)
    RowsBackward(const __grid_constant__ RowsArgs args) {
  using Move = Mover<kTypes, kPlain>;
  constexpr int kElements = Move::kElements;
  constexpr int kPackets = kPerThread / kElements;
  using WalkT = RowsWalk<kTypes, kPackets, kPlain>;
  const Operation& op = args.op;
  WalkT walk(args);
  walk.template Start<true>();
  // A row's statistics are asked for one row ahead.
  Pending next_mean, next_inv_variance;
  const auto ask = [&](int statistic) {
    if (!walk.Exists(statistic)) return;
    const Position at(op, statistic, 0);
    next_mean = Pending(op.mean, at);
    next_inv_variance = Pending(op.inv_variance, at);
  };
  ask(walk.FirstStatistic());
  float scale[kPackets][kElements];
  walk.LoadParameters(op.scale, 1, scale);
  Sums columns[kPackets][kElements] = {};

  walk.template ForEachRow<true>([&](const typename WalkT::Row& row) {
    const float mean = next_mean.Get(op.mean);
    const float inv_variance = next_inv_variance.Get(op.inv_variance);
    const auto read = [&](int k, float(&x_hat)[kElements], float(&gradient)[kElements]) {
      Move::Read(op.x, walk.SlotOf(row.stage, k), x_hat);
      Move::Read(op.dy, walk.SlotOf(row.stage, k), gradient);
#pragma unroll
      for (float& value : x_hat) value = (value - mean) * inv_variance;
      if (kPlain || op.activation == Activation::kNone) return;
      // There are no registers left to keep the bias in.
      float z[kElements];
      walk.LoadSlowly(op.bias, k, z);
#pragma unroll
      for (int j = 0; j < kElements; ++j) z[j] = fmaf(x_hat[j], scale[k][j], z[j]);
      if (op.residual.data != nullptr) Move::AddResidual(op, walk.SlotOf(row.stage, k), z);
      ActivationGradient(op, z, gradient);
    };

    Sums own{};
#pragma unroll
    for (int k = 0; k < kPackets; ++k) {
      if (!row.exists || !walk.Holds(k)) continue;
      float x_hat[kElements], gradient[kElements];
      read(k, x_hat, gradient);
      if (!kPlain && walk.Mask(k) != kFullMask<kElements>) {
        Blank(walk.Mask(k), 0, x_hat);
        Blank(walk.Mask(k), 0, gradient);
      }
#pragma unroll
      for (int j = 0; j < kElements; ++j) {
        const float moment = gradient[j] * x_hat[j];
        columns[k][j] = {columns[k][j].gradient + gradient[j], columns[k][j].moment + moment};
        own = {fmaf(gradient[j], scale[k][j], own.gradient), fmaf(moment, scale[k][j], own.moment)};
      }
    }
    ask(row.statistic + walk.StatisticStep());
    const Sums total = walk.MergeRow(own);
    const float offset = op.centered ? total.gradient * -op.share : 0;
    const float slope = total.moment * -op.share;
#pragma unroll
    for (int k = 0; k < kPackets; ++k) {
      if (!row.exists || !walk.Holds(k)) continue;
      float x_hat[kElements], gradient[kElements];
      read(k, x_hat, gradient);
      if (op.dresidual.data != nullptr) walk.Write(op.dresidual, row, k, gradient);
#pragma unroll
      for (int j = 0; j < kElements; ++j) {
        gradient[j] = fmaf(gradient[j], scale[k][j], fmaf(x_hat[j], slope, offset)) * inv_variance;
      }
      if (op.out.data != nullptr) walk.Write(op.out, row, k, gradient);
    }
  });
  if (kSumsColumns && op.parameter_sums != nullptr) ReportColumns(args, walk, columns);
}

}  // namespace

const void* RowsBackwardKernel(Types types, int elements_per_thread, bool plain,
                               bool sums_columns) {
  return PickRows(
      types, elements_per_thread, plain, [&]<typename T, typename E, typename P>(T, E, P) {
        // Leaving the sums out pays only where they would spill.
        constexpr bool kAlways = E::value == 16;
        return EntryPoint(sums_columns ? RowsBackward<T::value, E::value, P::value, true>
                                       : RowsBackward<T::value, E::value, P::value, kAlways>);
      });
}

}  // namespace normd::internal
