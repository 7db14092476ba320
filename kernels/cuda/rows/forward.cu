// The forward kernel of the rows walk: reduce, combine, apply, a row at a time.

#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/rows/walk.cuh"

namespace normd::internal {
namespace {

// The moments of a thread's share of a row. Elements that are not its own are overwritten.
template <Types kTypes, bool kPlain, typename WalkT>
NORMD_DEVICE Moments OwnMoments(const WalkT& walk, typename WalkT::PerColumn& x) {
  constexpr int kElements = PacketElements(kTypes);
  RowMoments<kTypes> moments;
  if constexpr (kPlain) {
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
    if (!kPlain && walk.Mask(k) != kFullMask<kElements>) Blank(walk.Mask(k), moments.pivot(), x[k]);
    moments.Add(x[k]);
  });
  return moments.Result(static_cast<float>(walk.Held()));
}

template <Types kTypes, RowsCode kCode>
__global__ void __launch_bounds__(kMaxThreads, kRowsResidentThreads / kMaxThreads)
    RowsForward(const __grid_constant__ RowsArgs given) {
  const RowsArgs& args = Narrowed<kCode, false>(given);
  constexpr bool kPlain = kCode != RowsCode::kAny;
  using Move = Mover<kTypes, kPlain>;
  using WalkT = RowsWalk<kTypes, kCode, false>;
  constexpr int kElements = Move::kElements;
  const Operation& op = args.op;
  WalkT walk(args);
  walk.Start();
  typename WalkT::PerColumn scale, bias;
  walk.LoadScale(scale);
  walk.LoadParameters(op.bias, 0, bias);

  walk.ForEachRow([&](const typename WalkT::Row& row) {
    typename WalkT::PerColumn values;
    walk.ReadX(row, values);
    if (op.sum.data != nullptr && row.exists) walk.Store(op.sum, args.out_strides, row, values);
    const float unit = Move::Unit(op);
    float mean = 0, inv_variance = 0;
    if (op.reduces) {
      const Moments total = walk.MergeRow(row, OwnMoments<kTypes, kPlain>(walk, values));
      mean = op.centered ? total.mean : 0;
      inv_variance = FastInverseDeviation(total.Spread(op) * unit * unit, op.epsilon);
    } else if (row.exists) {
      const Position at(op, row.statistic, 0);
      const Pending given_mean(op.mean, at);
      inv_variance = Pending(op.inv_variance, at).Get(op.inv_variance);
      mean = Move::InSteps(op, given_mean);
    }
    if (!row.exists) return;
    if (op.applies && (op.sum.data == nullptr || op.out.data != nullptr)) {
      walk.ForEachPacket([&](int k) {
#pragma unroll
        for (int j = 0; j < kElements; ++j)
          values[k][j] =
              fmaf((values[k][j] - mean) * (inv_variance * unit), scale[k][j], bias[k][j]);
      });
      walk.Add(op.residual, row, values);
      if (op.activation != Activation::kNone)
        walk.ForEachPacket([&](int k) { Activate(op, values[k]); });
      walk.Store(op.out, args.out_strides, row, values);
    }
    if (walk.lane == 0 && walk.part == 0) {
      Put(op.mean_out, walk.PlaceIn(op.mean_out, row.statistic), mean * unit);
      Put(op.inv_variance_out, walk.PlaceIn(op.inv_variance_out, row.statistic), inv_variance);
    }
  });
}

}  // namespace

const void* RowsForwardKernel(Types types, RowsCode code) {
  return PickRows(types, code, []<typename T, typename C>(T, C) {
    return EntryPoint(RowsForward<T::value, C::value>);
  });
}

}  // namespace normd::internal
