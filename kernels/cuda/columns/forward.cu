// The forward kernel of the columns walk: reduce, combine, apply, a tile at a time.

#include "kernels/cuda/columns/walk.cuh"

namespace normd::internal {
namespace {

enum Column { kMeanColumn, kGainColumn };

template <typename V>
__global__ void __launch_bounds__(kMaxThreads,
                                  ColumnsResidentThreads(false, V::kElements) / kMaxThreads)
    ColumnsForward(const __grid_constant__ ColumnsArgs args) {
  using Move = Mover<V>;
  constexpr int kElements = V::kElements;
  const Operation& op = args.op;
  const ColumnsWalk<V, false> walk(args);
  auto tile = walk.Start();
#pragma unroll 1
  for (int index = static_cast<int>(blockIdx.x + gridDim.x); tile.width > 0;
       index += static_cast<int>(gridDim.x)) {
    AwaitCopies<0>();
    MomentSum<V::kTypes, kElements> sum;
    walk.ForEachStep([&](int /*step*/, Slot slot) {
      float x[kElements];
      Move::ReadSum(op, slot, slot, x);
      sum.Add(x, tile.mask);
    });
    walk.template Merge<Moments>(
        tile, [&](int j) { return sum.Result(j); },
        [&](int position, const Moments& total) {
          const float unit = Move::Unit(op);
          const float mean = V::Has(op, kCentered) ? total.mean : 0;
          const float inv_variance =
              FastInverseDeviation(total.Spread(op) * unit * unit, op.epsilon);
          walk.Table(kMeanColumn, position) = mean;
          walk.Table(kGainColumn, position) = inv_variance * unit;
          const Position at(op, tile.first_statistic + position, 0);
          Put(op.mean_out, at, mean * unit);
          Put(op.inv_variance_out, at, inv_variance);
          if (op.partials != nullptr)
            op.partials[tile.first_statistic + position] = total.Widen(op.x_quant_scale);
        },
        [] {});

    float mean[kElements], gain[kElements];
    walk.ReadTable(tile, kMeanColumn, mean);
    walk.ReadTable(tile, kGainColumn, gain);
    const auto next = walk.TileAt(index);
    walk.ForEachStep([&](int step, Slot slot) {
      if (walk.applies() && tile.mask != 0) {
        const auto [scale, bias] = walk.Parameters(step);
        const StagedStep<V> at = walk.StepAt(tile, step, slot);
        float x[kElements];
        at.ReadX(x);
        WriteForward<V>(op, at, x, mean, gain, scale, bias);
      }
      walk.Fetch(next, step, slot);
    });
    CommitCopies();
    tile = next;
  }
}

}  // namespace

const KernelList& ColumnsForwardKernels() {
  return ListKernels<kColumnsVariants>([]<typename V>(V, auto add) { add(0, ColumnsForward<V>); });
}

}  // namespace normd::internal
