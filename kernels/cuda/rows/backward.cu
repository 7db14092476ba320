// The backward kernel of the rows walk: reduce, combine, apply, a row at a time.

#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/rows/walk.cuh"

namespace normd::internal {
namespace {

// Adds up the block's sums for each column, through the memory of its packets.
template <typename WalkT, int kPackets, int kElements>
NORMD_DEVICE void ReportColumns(const WalkArgs& args, const WalkT& walk,
                                const Sums (&sums)[kPackets][kElements]) {
  const Tiling& t = args.tiling;
  Sums* area = SharedAt<Sums>(0);
  // Within each packet, columns are shuffled to spread them over the banks.
  const int shuffled = t.width & -kElements;
  const auto place = [&](int column) {
    return column < shuffled ? column ^ (column >> 4 & (kElements - 1)) : column;
  };
  __syncthreads();
#pragma unroll
  for (int k = 0; k < kPackets; ++k) {
#pragma unroll
    for (int j = 0; j < kElements; ++j) {
      if (walk.Mask(k) >> j & 1) area[walk.row * t.width + place(walk.Column(k) + j)] = sums[k][j];
    }
  }
  __syncthreads();
  Sums* out =
      static_cast<Sums*>(args.parameter_sums) + (walk.split * t.dense.outer + walk.outer) * t.width;
#pragma unroll 4
  for (int column = static_cast<int>(threadIdx.x); column < t.width; column += t.threads) {
    const Sums* from = area + place(column);
    Sums::Merger merger;
    merger.Start(*from);
#pragma unroll 4
    for (int row = 1; row < t.rows_per_step; ++row) merger.Add(from[row * t.width]);
    out[column] = merger.Result();
  }
}

template <typename T, int kPerThread, bool kPlain, bool kSumsColumns>
__global__ void __launch_bounds__(kMaxThreads,
                                  ResidentThreads(Walk::kRows, true, kPerThread) / kMaxThreads)
    RowsBackward(const __grid_constant__ WalkArgs args) {
  constexpr int kElements = kPacketElements<T>;
  constexpr int kPackets = kPerThread / kElements;
  using WalkT = RowsWalk<T, kPackets, kPlain>;
  WalkT walk(args);
  walk.template Start<2>();
  // A row's statistics are asked for one row ahead.
  Pending next_mean, next_inv_variance;
  const auto ask = [&](int statistic) {
    if (!walk.Exists(statistic)) return;
    const Position at(args, statistic, 0);
    next_mean = Pending(args.mean, at.In(args.mean));
    next_inv_variance = Pending(args.spread, at.In(args.spread));
  };
  ask(walk.FirstStatistic());
  float scale[kPackets][kElements];
  walk.LoadParameters(args.scale, 1, scale);
  Sums columns[kPackets][kElements] = {};

  walk.template ForEachRow<2>([&](const typename WalkT::Row& row) {
    const float mean = next_mean.Get(args.mean);
    const float inv_variance = next_inv_variance.Get(args.spread);
    const auto read = [&](int k, float(&x_hat)[kElements], float(&gradient)[kElements]) {
      Read<T>(walk.Slot(row.stage, 0, k), x_hat);
      Read<T>(walk.Slot(row.stage, 1, k), gradient);
#pragma unroll
      for (float& value : x_hat) value = (value - mean) * inv_variance;
      if (kPlain || args.activation == Activation::kNone) return;
      // There are no registers left to keep the bias in.
      float z[kElements];
      walk.LoadSlowly(args.bias, k, z);
#pragma unroll
      for (int j = 0; j < kElements; ++j) z[j] = fmaf(x_hat[j], scale[k][j], z[j]);
      if (args.tiling.streams > 2) AddResidual<T>(walk.Slot(row.stage, 2, k), z);
      Deactivate(args, z, gradient);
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
    const float offset = args.centered ? total.gradient * -args.share : 0;
    const float slope = total.moment * -args.share;
#pragma unroll
    for (int k = 0; k < kPackets; ++k) {
      if (!row.exists || !walk.Holds(k)) continue;
      float x_hat[kElements], gradient[kElements];
      read(k, x_hat, gradient);
      if (args.dresidual != nullptr) walk.Write(args.dresidual, row, k, gradient);
#pragma unroll
      for (int j = 0; j < kElements; ++j) {
        gradient[j] = fmaf(gradient[j], scale[k][j], fmaf(x_hat[j], slope, offset)) * inv_variance;
      }
      if (args.out != nullptr) walk.Write(args.out, row, k, gradient);
    }
  });
  if (kSumsColumns && args.parameter_sums != nullptr) ReportColumns(args, walk, columns);
}

}  // namespace

const void* RowsBackwardKernel(DType dtype, int elements_per_thread, bool plain,
                               bool sums_columns) {
  return PickRows(dtype, elements_per_thread, plain, [&]<typename Shape>(Shape) {
    using T = typename Shape::Element;
    // Leaving the sums out pays only where they would spill.
    constexpr bool kAlways = Shape::kPerThread == 16;
    return sums_columns ? reinterpret_cast<const void*>(
                              RowsBackward<T, Shape::kPerThread, Shape::kPlain, true>)
                        : reinterpret_cast<const void*>(
                              RowsBackward<T, Shape::kPerThread, Shape::kPlain, kAlways>);
  });
}

}  // namespace normd::internal
