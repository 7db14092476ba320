// The forward kernel of the rows walk: reduce, combine, apply, a row at a time.

#include "kernels/cuda/rows/walk.cuh"

namespace normd::internal {
namespace {

// The moments of a thread's share of a row. Elements that are not its own are overwritten.
template <typename V, typename WalkT>
NORMD_DEVICE Moments OwnMoments(const WalkT& walk, typename WalkT::PerColumn& x) {
  constexpr int kElements = V::kElements;
  RowMoments<V::kTypes> moments;
  if constexpr (!V::Can(kEdges)) {
    if (walk.Holds(0)) moments.SetPivot(x[0]);
  } else if (walk.Holds(0)) {
    // A row's first packet may have a single value of ours, and then the next serves better.
    const bool second = walk.Mask(0) != kFullMask<kElements> && walk.Holds(1);
    const uint32_t mask = second ? walk.Mask(1) : walk.Mask(0);
    float sample[kElements], ours = 0;
#pragma unroll
    for (int j = 0; j < kElements; ++j) {
      sample[j] = second ? x[1][j] : x[0][j];
      ours = mask >> j & 1 ? sample[j] : ours;
    }
    Blank(mask, ours, sample);
    moments.SetPivot(sample);
  }
  walk.ForEachPacket([&](int k) {
    if (walk.Mask(k) != kFullMask<kElements>) Blank(walk.Mask(k), moments.pivot(), x[k]);
    moments.Add(x[k], __popc(walk.Mask(k)));
  });
  return moments.Result();
}

template <typename V>
__global__ void __launch_bounds__(kMaxThreads, kRowsResidentThreads / kMaxThreads)
    RowsForward(const __grid_constant__ RowsArgs args) {
  using Move = Mover<V>;
  using WalkT = RowsWalk<V, false>;
  const Operation& op = args.op;
  WalkT walk(args);
  walk.Start();
  typename WalkT::PerColumn scale, bias;
  walk.LoadScale(scale);
  walk.LoadParameters(op.bias, 0, bias);

  walk.ForEachRow([&](const typename WalkT::Row& row) {
    typename WalkT::PerColumn x;
    walk.ForEachStep(row, [&](int k, const auto& step) { step.ReadX(x[k]); });
    const float unit = Move::Unit(op);
    float mean = 0, inv_variance = 0;
    if (walk.reduces()) {
      const Moments total = walk.MergeRow(row, OwnMoments<V>(walk, x));
      mean = V::Has(op, kCentered) ? total.mean : 0;
      inv_variance = FastInverseDeviation(total.Spread(op) * unit * unit, op.epsilon);
    } else if (row.exists) {
      const Position at(op, row.statistic, 0);
      const Pending given_mean(op.mean, at);
      inv_variance = Pending(op.inv_variance, at).Get(op.inv_variance);
      mean = Move::InSteps(op, given_mean);
    }
    if (!row.exists) return;
    if (walk.applies()) {
      walk.ForEachStep(row, [&](int k, const auto& step) {
        WriteForward<V>(op, step, x[k], mean, inv_variance * unit, scale[k], bias[k]);
      });
    }
    if (walk.lane == 0 && walk.part == 0)
      PutStatistics<V>(op, row.statistic, mean * unit, inv_variance);
  });
}

}  // namespace

const KernelList& RowsForwardKernels() {
  return ListKernels<kRowsForwardVariants>([]<typename V>(V, auto add) { add(0, RowsForward<V>); });
}

}  // namespace normd::internal
