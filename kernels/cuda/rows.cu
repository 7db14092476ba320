// The kernels of the rows walk: reduce, combine and apply, a row at a time.

#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/rows_walk.cuh"
#include "kernels/general/formulas.h"

namespace normd::internal {
namespace {

template <typename T, int kPerThread>
__global__ void __launch_bounds__(kMaxThreads, ResidentThreads(Walk::kRows, false, kPerThread) / kMaxThreads)
    RowsForward(const __grid_constant__ WalkArgs args) {
  constexpr int kElements = kPacketElements<T>;
  constexpr int kPackets = kPerThread / kElements;
  const RowsWalk<T, kPackets> walk(args);
  AwaitPredecessor();
  if (args.tiling.hints & 8) AdmitSuccessor();
  walk.Start();
  float scale[kPackets][kElements], bias[kPackets][kElements];
  walk.LoadParameters(args.scale, 1, scale);
  walk.LoadParameters(args.bias, 0, bias);

  walk.ForEachRow([&](int step, int stage) {
    const bool has = walk.Has(step);
    MomentSum<T, 1> sum;
#pragma unroll
    for (int k = 0; k < kPackets; ++k) {
      if (!has || walk.Mask(k) == 0) continue;
      float x[kElements];
      walk.Slot(stage, 0, k)->Unpack(x);
      sum.Add(x, walk.Mask(k));
    }
    const Moments total = walk.MergeRow(step, sum.Result(0));
    if (!has) return;
    const float mean = args.centered ? total.mean : 0;
    const float inv_variance = InverseDeviation(
        args.centered ? total.Variance() : fmaf(total.mean, total.mean, total.Variance()), args.epsilon);
    if (walk.lane == 0) {
      const Position at(args, walk.Statistic(step), 0);
      Put(args.mean_out, at, mean);
      Put(args.inv_variance_out, at, inv_variance);
      if (args.partials != nullptr) args.partials[walk.Statistic(step)] = total.Widen(1);
    }
#pragma unroll
    for (int k = 0; k < kPackets; ++k) {
      if (!args.applies || walk.Mask(k) == 0) continue;
      float y[kElements];
      walk.Slot(stage, 0, k)->Unpack(y);
#pragma unroll
      for (int j = 0; j < kElements; ++j) y[j] = fmaf((y[j] - mean) * inv_variance, scale[k][j], bias[k][j]);
      if (args.residual != nullptr) AddResidual(*walk.Slot(stage, 1, k), y);
      Activate(args, y);
      Store<T>(args, args.out, walk.Offset(step, k), walk.Mask(k), y);
    }
  });
}

// Adds up the block's sums for each column, through the memory of its packets.
template <typename WalkT, int kPackets, int kElements>
NORMD_DEVICE void ReportParameterSums(const WalkArgs& args, const WalkT& walk,
                                      const Sums (&sums)[kPackets][kElements]) {
  const Tiling& t = args.tiling;
  Sums* area = SharedAt<Sums>(0);
  // Within each packet, columns are rotated to spread them over the banks.
  const int rotated = t.width & -kElements;
  const auto place = [&](int column) {
    return column < rotated ? column ^ (column / 16 & (kElements - 1)) : column;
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
  float2* out = static_cast<float2*>(args.parameter_sums) + (walk.split * t.dense.outer + walk.outer) * t.width;
  MergeMany<Sums>(
      t.width, t.rows_per_step, [&](int column, int row) { return area[row * t.width + place(column)]; },
      [&](int column, const Sums& total) { out[column] = total.Pair(); });
}

template <typename T, int kPerThread>
__global__ void __launch_bounds__(kMaxThreads, ResidentThreads(Walk::kRows, true, kPerThread) / kMaxThreads)
    RowsBackward(const __grid_constant__ WalkArgs args) {
  constexpr int kElements = kPacketElements<T>;
  constexpr int kPackets = kPerThread / kElements;
  const RowsWalk<T, kPackets> walk(args);
  AwaitPredecessor();
  if (args.tiling.hints & 8) AdmitSuccessor();
  walk.Start();
  // A row's statistics are asked for one row ahead.
  Pending next_mean, next_inv_variance;
  const auto ask = [&](int step) {
    if (!walk.Has(step)) return;
    const Position at(args, walk.Statistic(step), 0);
    next_mean = Pending(args.mean, at.In(args.mean));
    next_inv_variance = Pending(args.spread, at.In(args.spread));
  };
  ask(0);
  float scale[kPackets][kElements];
  walk.LoadParameters(args.scale, 1, scale);
  Sums parameter_sums[kPackets][kElements] = {};

  walk.ForEachRow([&](int step, int stage) {
    const bool has = walk.Has(step);
    const float mean = next_mean.Get(args.mean);
    const float inv_variance = next_inv_variance.Get(args.spread);
    ask(step + 1);
    const auto read = [&](int k, float(&x_hat)[kElements], float(&gradient)[kElements]) {
      walk.Slot(stage, 0, k)->Unpack(x_hat);
      walk.Slot(stage, 1, k)->Unpack(gradient);
#pragma unroll
      for (float& value : x_hat) value = (value - mean) * inv_variance;
      if (args.activation == Activation::kNone) return;
      // There are no registers left to keep the bias in.
      float z[kElements];
      walk.LoadSlowly(args.bias, k, 0, z);
#pragma unroll
      for (int j = 0; j < kElements; ++j) z[j] = fmaf(x_hat[j], scale[k][j], z[j]);
      if (args.residual != nullptr) AddResidual(*walk.Slot(stage, 2, k), z);
      Deactivate(args, z, gradient);
    };

    Sums own{};
#pragma unroll
    for (int k = 0; k < kPackets; ++k) {
      if (!has || walk.Mask(k) == 0) continue;
      float x_hat[kElements], gradient[kElements];
      read(k, x_hat, gradient);
      if (walk.Mask(k) != kFullMask<kElements>) {
        Blank(walk.Mask(k), 0, x_hat);
        Blank(walk.Mask(k), 0, gradient);
      }
#pragma unroll
      for (int j = 0; j < kElements; ++j) {
        const float moment = gradient[j] * x_hat[j];
        parameter_sums[k][j].Merge({gradient[j], moment});
        own = {fmaf(gradient[j], scale[k][j], own.gradient), fmaf(moment, scale[k][j], own.moment)};
      }
    }
    const Sums total = walk.MergeRow(step, own);
    const float share = -1 / args.count;
    const float offset = args.centered ? total.gradient * share : 0;
    const float slope = total.moment * share;
#pragma unroll
    for (int k = 0; k < kPackets; ++k) {
      if (!has || walk.Mask(k) == 0) continue;
      float x_hat[kElements], gradient[kElements];
      read(k, x_hat, gradient);
      if (args.dresidual != nullptr) Store<T>(args, args.dresidual, walk.Offset(step, k), walk.Mask(k), gradient);
#pragma unroll
      for (int j = 0; j < kElements; ++j) {
        gradient[j] = fmaf(gradient[j], scale[k][j], fmaf(x_hat[j], slope, offset)) * inv_variance;
      }
      if (args.out != nullptr) Store<T>(args, args.out, walk.Offset(step, k), walk.Mask(k), gradient);
    }
  });
  if (args.parameter_sums != nullptr) ReportParameterSums(args, walk, parameter_sums);
}

template <typename T, int kPerThread>
const void* Pick(bool backward) {
  return backward ? reinterpret_cast<const void*>(RowsBackward<T, kPerThread>)
                  : reinterpret_cast<const void*>(RowsForward<T, kPerThread>);
}

template <typename T>
const void* Pick(bool backward, int elements_per_thread) {
  return elements_per_thread == 16 ? Pick<T, 16>(backward) : Pick<T, 32>(backward);
}

}  // namespace

const void* RowsKernel(bool backward, DType dtype, int elements_per_thread) {
  switch (dtype) {
    case DType::kFloat32:
      return Pick<float>(backward, elements_per_thread);
    case DType::kFloat16:
      return Pick<__half>(backward, elements_per_thread);
    case DType::kBFloat16:
      return Pick<__nv_bfloat16>(backward, elements_per_thread);
    default:
      return nullptr;
  }
}

}  // namespace normd::internal
