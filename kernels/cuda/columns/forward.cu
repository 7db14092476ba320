// The forward kernel of the columns walk: reduce, combine, apply, a tile at a time.

#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/columns/walk.cuh"
#include "kernels/cuda/pick.h"

namespace normd::internal {
namespace {

enum Column { kMeanColumn, kGainColumn };

template <Types kTypes, bool kPlain>
__global__ void __launch_bounds__(kMaxThreads,
                                  ColumnsResidentThreads(false, PacketElements(kTypes)) /
                                      kMaxThreads)
    ColumnsForward(const __grid_constant__ ColumnsArgs args) {
  using Move = Mover<kTypes, kPlain>;
  constexpr int kElements = Move::kElements;
  const Operation& op = args.op;
  const ColumnsWalk<kTypes, kPlain, false> walk(args);
  auto tile = walk.Start();
#pragma unroll 1
  for (int index = static_cast<int>(blockIdx.x + gridDim.x); tile.width > 0;
       index += static_cast<int>(gridDim.x)) {
    AwaitCopies<0>();
    MomentSum<kTypes, kElements> sum;
    walk.ForEachStep([&](int /*step*/, Slot slot) {
      float x[kElements];
      Move::ReadSum(op, slot, slot, x);
      sum.Add(x, tile.mask);
    });
    walk.template Merge<Moments>(
        tile, [&](int j) { return sum.Result(j); },
        [&](int position, const Moments& total) {
          const float unit = Move::Unit(op);
          const float mean = op.centered ? total.mean : 0;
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
      if (op.applies && tile.mask != 0) {
        const auto [scale, bias] = walk.Parameters(step);
        float y[kElements];
        Move::ReadSum(op, slot, slot, y);
        if (op.sum.data != nullptr) Move::Store(op, op.sum, walk.Offset(tile, step), tile.mask, y);
#pragma unroll
        for (int j = 0; j < kElements; ++j) y[j] = fmaf((y[j] - mean[j]) * gain[j], scale, bias);
        if (op.residual.data != nullptr) Move::Add(op.residual, slot, y);
        Activate(op, y);
        if (op.out.data != nullptr) Move::Store(op, op.out, walk.Offset(tile, step), tile.mask, y);
      }
      walk.Fetch(next, step, slot);
    });
    CommitCopies();
    tile = next;
  }
}

}  // namespace

const void* ColumnsForwardKernel(Types types, bool plain) {
  return PickTypes(types, [&]<typename T>(T) {
    return EntryPoint(plain ? ColumnsForward<T::value, true> : ColumnsForward<T::value, false>);
  });
}

}  // namespace normd::internal
