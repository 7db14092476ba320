// The forward kernel of the rows walk: reduce, combine, apply, a row at a time.

#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/rows/walk.cuh"

namespace normd::internal {
namespace {

template <typename T, int kPerThread, bool kPlain>
__global__ void __launch_bounds__(kMaxThreads,
                                  ResidentThreads(Walk::kRows, false, kPerThread) / kMaxThreads)
    RowsForward(const __grid_constant__ WalkArgs args) {
  constexpr int kElements = kPacketElements<T>;
  constexpr int kPackets = kPerThread / kElements;
  using WalkT = RowsWalk<T, kPackets, kPlain>;
  WalkT walk(args);
  walk.template Start<1>();
  float scale[kPackets][kElements], bias[kPackets][kElements];
  walk.LoadParameters(args.scale, 1, scale);
  walk.LoadParameters(args.bias, 0, bias);
  const auto held = static_cast<float>(walk.Held());

  walk.template ForEachRow<1>([&](const typename WalkT::Row& row) {
    // A thread has so few values that its first will do as the pivot.
    float pivot = 0, sum = 0, squares = 0;
#pragma unroll
    for (int k = 0; k < kPackets; ++k) {
      if (!row.exists || !walk.Holds(k)) continue;
      float x[kElements];
      Read<T>(walk.Slot(row.stage, 0, k), x);
#pragma unroll
      for (int j = kPlain ? 0 : kElements - 1; j >= 0 && k == 0; --j) {
        if (kPlain || (walk.Mask(0) >> j & 1)) pivot = x[j];
      }
      if (!kPlain && walk.Mask(k) != kFullMask<kElements>) Blank(walk.Mask(k), pivot, x);
      float subtotal = 0;
#pragma unroll
      for (const float value : x) {
        const float gap = value - pivot;
        sum += gap;
        subtotal = fmaf(kIsWide<T> ? gap * kSquareScale : gap, gap, subtotal);
      }
      squares += subtotal;
    }
    const Moments total = walk.MergeRow(
        Moments::About(held, pivot, sum, kIsWide<T> ? squares : squares * kSquareScale));
    if (!row.exists) return;
    const float mean = args.centered ? total.mean : 0;
    const float inv_variance = FastInverseDeviation(total.Spread(args), args.epsilon);
#pragma unroll
    for (int k = 0; k < kPackets; ++k) {
      if (!args.applies || !walk.Holds(k)) continue;
      float y[kElements];
      Read<T>(walk.Slot(row.stage, 0, k), y);
#pragma unroll
      for (int j = 0; j < kElements; ++j)
        y[j] = fmaf((y[j] - mean) * inv_variance, scale[k][j], bias[k][j]);
      if (args.tiling.streams > 1) AddResidual<T>(walk.Slot(row.stage, 1, k), y);
      if (!kPlain) Activate(args, y);
      walk.Write(args.out, row, k, y);
    }
    if (walk.lane == 0) {
      const Position at(args, row.statistic, 0);
      Put(args.mean_out, at, mean);
      Put(args.inv_variance_out, at, inv_variance);
      if (args.partials != nullptr) args.partials[row.statistic] = total.Widen(1);
    }
  });
}

}  // namespace

const void* RowsForwardKernel(DType dtype, int elements_per_thread, bool plain) {
  return PickRows(dtype, elements_per_thread, plain, []<typename Shape>(Shape) {
    return reinterpret_cast<const void*>(
        RowsForward<typename Shape::Element, Shape::kPerThread, Shape::kPlain>);
  });
}

}  // namespace normd::internal
