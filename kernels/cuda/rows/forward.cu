// The forward kernel of the rows walk: reduce, combine, apply, a row at a time.

#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/rows/walk.cuh"

namespace normd::internal {
namespace {

template <Types kTypes, int kPerThread, bool kPlain>
__global__ void __launch_bounds__(kMaxThreads, RowsResidentThreads(false, kPerThread) / kMaxThreads)
    RowsForward(const __grid_constant__ RowsArgs args) {
  using Move = Mover<kTypes, kPlain>;
  constexpr int kElements = Move::kElements;
  constexpr int kPackets = kPerThread / kElements;
  using WalkT = RowsWalk<kTypes, kPackets, kPlain>;
  const Operation& op = args.op;
  WalkT walk(args);
  walk.template Start<false>();
  float scale[kPackets][kElements], bias[kPackets][kElements];
  walk.LoadParameters(op.scale, 1, scale);
  walk.LoadParameters(op.bias, 0, bias);
  const auto held = static_cast<float>(walk.Held());

  walk.template ForEachRow<false>([&](const typename WalkT::Row& row) {
    // A thread has so few values that its first will do as the pivot.
    float pivot = 0, sum = 0, squares = 0;
#pragma unroll
    for (int k = 0; k < kPackets; ++k) {
      if (!row.exists || !walk.Holds(k)) continue;
      float x[kElements];
      Move::Read(op.x, walk.SlotOf(row.stage, k), x);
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
        subtotal = fmaf(kIsWide<kTypes> ? gap * kSquareScale : gap, gap, subtotal);
      }
      squares += subtotal;
    }
    const Moments total = walk.MergeRow(
        Moments::About(held, pivot, sum, kIsWide<kTypes> ? squares : squares * kSquareScale));
    if (!row.exists) return;
    const float mean = op.centered ? total.mean : 0;
    const float inv_variance = FastInverseDeviation(total.Spread(op), op.epsilon);
#pragma unroll
    for (int k = 0; k < kPackets; ++k) {
      if (!op.applies || !walk.Holds(k)) continue;
      float y[kElements];
      Move::Read(op.x, walk.SlotOf(row.stage, k), y);
#pragma unroll
      for (int j = 0; j < kElements; ++j)
        y[j] = fmaf((y[j] - mean) * inv_variance, scale[k][j], bias[k][j]);
      if (op.residual.data != nullptr) Move::AddResidual(op, walk.SlotOf(row.stage, k), y);
      if (!kPlain) Activate(op, y);
      walk.Write(op.out, row, k, y);
    }
    if (walk.lane == 0) {
      const Position at(op, row.statistic, 0);
      Put(op.mean_out, at, mean);
      Put(op.inv_variance_out, at, inv_variance);
      if (op.partials != nullptr) op.partials[row.statistic] = total.Widen(1);
    }
  });
}

}  // namespace

const void* RowsForwardKernel(Types types, int elements_per_thread, bool plain) {
  return PickRows(types, elements_per_thread, plain,
                  []<typename T, typename E, typename P>(T, E, P) {
                    return EntryPoint(RowsForward<T::value, E::value, P::value>);
                  });
}

}  // namespace normd::internal
