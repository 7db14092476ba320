// The forward kernel of the rows walk: reduce, combine, apply, a row at a time.

#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/pick.h"
#include "kernels/cuda/rows/walk.cuh"

namespace normd::internal {
namespace {

template <Types kTypes, bool kPlain>
__global__ void __launch_bounds__(kMaxThreads, kRowsResidentThreads / kMaxThreads)
    RowsForward(const __grid_constant__ RowsArgs args) {
  using Move = Mover<kTypes, kPlain>;
  using WalkT = RowsWalk<kTypes, kPlain, false>;
  constexpr int kElements = Move::kElements;
  constexpr int kPackets = WalkT::kPackets;
  const Operation& op = args.op;
  WalkT walk(args);
  walk.Start();
  typename WalkT::PerColumn scale, bias;
  walk.LoadParameters(op.scale, 1, scale);
  walk.LoadParameters(op.bias, 0, bias);

  const auto reduce = [&](const typename WalkT::Row& row) {
    RowMoments<kTypes> moments;
    if (row.exists && walk.Holds(0)) {
      // A row's first packet may have a single value of ours, and then the next serves better.
      const int k = kPlain || walk.Mask(0) == kFullMask<kElements> || !walk.Holds(1) ? 0 : 1;
      float x[kElements], ours = 0;
      Move::Read(op.x, walk.SlotOf(row.stage, k), x);
#pragma unroll
      for (int j = 0; j < kElements; ++j) ours = walk.Mask(k) >> j & 1 ? x[j] : ours;
      if (!kPlain) Blank(walk.Mask(k), ours, x);
      moments.SetPivot(x);
    }
#pragma unroll
    for (int k = 0; k < kPackets; ++k) {
      if (!row.exists || !walk.Holds(k)) continue;
      float x[kElements];
      Move::Read(op.x, walk.SlotOf(row.stage, k), x);
      if (!kPlain && walk.Mask(k) != kFullMask<kElements>) Blank(walk.Mask(k), moments.pivot(), x);
      moments.Add(x);
    }
    return walk.MergeRow(row, moments.Result(static_cast<float>(walk.Held())));
  };

  walk.ForEachRow([&](const typename WalkT::Row& row) {
    const float unit = Move::Unit(op);
    float mean = 0, inv_variance = 0;
    if (op.reduces) {
      const Moments total = reduce(row);
      mean = op.centered ? total.mean : 0;
      inv_variance = FastInverseDeviation(total.Spread(op) * unit * unit, op.epsilon);
    } else if (row.exists) {
      const Position at(op, row.statistic, 0);
      const Pending given_mean(op.mean, at);
      inv_variance = Pending(op.inv_variance, at).Get(op.inv_variance);
      mean = Move::InSteps(op, given_mean);
    }
    if (!row.exists) return;
    const int64_t start = RowStart(args, args.out_strides, row.statistic);
#pragma unroll
    for (int k = 0; k < kPackets; ++k) {
      if (!op.applies || !walk.Holds(k)) continue;
      float y[kElements];
      Move::Read(op.x, walk.SlotOf(row.stage, k), y);
#pragma unroll
      for (int j = 0; j < kElements; ++j)
        y[j] = fmaf((y[j] - mean) * (inv_variance * unit), scale[k][j], bias[k][j]);
      if (op.residual.data != nullptr) Move::AddResidual(op, walk.SlotOf(row.stage, k), y);
      Activate(op, y);
      Move::Store(op, op.out, start + walk.Column(k), walk.Mask(k), y);
    }
    if (walk.lane == 0 && walk.part == 0) {
      const Position at(op, row.statistic, 0);
      Put(op.mean_out, at, mean * unit);
      Put(op.inv_variance_out, at, inv_variance);
    }
  });
}

}  // namespace

const void* RowsForwardKernel(Types types, bool plain) {
  return PickTypes(types, [&]<typename T>(T) {
    return EntryPoint(plain ? RowsForward<T::value, true> : RowsForward<T::value, false>);
  });
}

}  // namespace normd::internal
