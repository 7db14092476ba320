// The backward kernel of the columns walk: reduce, combine, apply, a tile at a time.

#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/columns/walk.cuh"
#include "kernels/cuda/pick.h"

namespace normd::internal {
namespace {

// With g the gradient at the activation's input,
//   dx = (g * scale + offset + x_hat * slope) * inv_variance.
enum Column { kMeanColumn, kInvVarianceColumn, kOffsetColumn, kSlopeColumn };

// Adds up the threads' sums for each parameter, and leaves them for a later launch.
NORMD_DEVICE void ReportParameters(const ColumnsArgs& args) {
  const Sums* sums = SharedAt<Sums>(args.shared.sums);
  Sums* out = static_cast<Sums*>(args.op.parameter_sums) + int64_t{blockIdx.x} * args.depth;
  const int lanes = args.threads_per_row.value;
  // Every sum was last written before the barriers of the last tile's merge.
  MergeMany<Sums>(
      args.parameter_shift, args.depth, lanes,
      [&](int step, int lane) {
        const int row = args.rows_per_step.Peel(step);
        return sums[step * Threads() + row * lanes + lane];
      },
      [&](int depth, int lane, const Sums& total) {
        if (lane == 0) out[depth] = total;
      });
}

template <Types kTypes, bool kPlain>
__global__ void __launch_bounds__(kMaxThreads,
                                  ColumnsResidentThreads(true, PacketElements(kTypes)) /
                                      kMaxThreads)
    ColumnsBackward(const __grid_constant__ ColumnsArgs args) {
  using Move = Mover<kTypes, kPlain>;
  using WalkT = ColumnsWalk<kTypes, kPlain, true>;
  constexpr int kElements = Move::kElements;
  const Operation& op = args.op;
  const int thread = static_cast<int>(threadIdx.x);
  const WalkT walk(args);
  auto tile = walk.Start();
  const auto parameter_sum = [&](int step) -> Sums& {
    return SharedAt<Sums>(args.shared.sums)[step * Threads() + thread];
  };
  walk.ForEachStep([&](int step, Slot /*slot*/) { parameter_sum(step) = {}; });

  // A tile has no more positions than the block has threads. Its statistics are asked for one tile
  // ahead, and go into the table once every thread has read the current ones.
  Pending next_mean, next_inv_variance;
  const auto ask = [&](const typename WalkT::Tile& of) {
    if (thread >= of.width) return;
    const Position at(op, of.first_statistic + thread, 0);
    next_mean = Pending(op.mean, at);
    next_inv_variance = Pending(op.inv_variance, at);
  };
  const auto publish = [&] {
    if (thread >= args.width) return;
    walk.Table(kMeanColumn, thread) = next_mean.Get(op.mean);
    walk.Table(kInvVarianceColumn, thread) = next_inv_variance.Get(op.inv_variance);
  };
  ask(tile);
  publish();
  __syncthreads();

#pragma unroll 1
  for (int index = static_cast<int>(blockIdx.x + gridDim.x); tile.width > 0;
       index += static_cast<int>(gridDim.x)) {
    ask(walk.TileAt(index));
    float mean[kElements], inv_variance[kElements];
    walk.ReadTable(tile, kMeanColumn, mean);
    walk.ReadTable(tile, kInvVarianceColumn, inv_variance);
    // Returns the step's scale.
    const auto read = [&](int step, Slot slot, float(&x_hat)[kElements],
                          float(&gradient)[kElements]) {
      const auto [scale, bias] = walk.Parameters(step);
      Move::ReadSum(op, slot, slot, x_hat);
      Move::Read(op.dy, slot, gradient);
#pragma unroll
      for (int j = 0; j < kElements; ++j) x_hat[j] = (x_hat[j] - mean[j]) * inv_variance[j];
      if (op.activation == Activation::kNone) return scale;
      float z[kElements];
#pragma unroll
      for (int j = 0; j < kElements; ++j) z[j] = fmaf(x_hat[j], scale, bias);
      if (op.residual.data != nullptr) Move::Add(op.residual, slot, z);
      ActivationGradient(op, z, gradient);
      return scale;
    };

    AwaitCopies<0>();
    Sums sums[kElements] = {};
    walk.ForEachStep([&](int step, Slot slot) {
      if (tile.mask == 0) return;
      float x_hat[kElements], gradient[kElements];
      const float scale = read(step, slot, x_hat, gradient);
      if (!kPlain && tile.mask != kFullMask<kElements>) {
        Blank(tile.mask, 0, x_hat);
        Blank(tile.mask, 0, gradient);
      }
      Sums across{};
#pragma unroll
      for (int j = 0; j < kElements; ++j) {
        const float moment = gradient[j] * x_hat[j];
        across = {across.gradient + gradient[j], across.moment + moment};
        sums[j] = {fmaf(gradient[j], scale, sums[j].gradient), fmaf(moment, scale, sums[j].moment)};
      }
      const Sums before = parameter_sum(step);
      parameter_sum(step) = {before.gradient + across.gradient, before.moment + across.moment};
    });
    walk.template Merge<Sums>(
        tile, [&](int j) { return sums[j]; },
        [&](int position, const Sums& total) {
          walk.Table(kOffsetColumn, position) = op.centered ? total.gradient * -op.share : 0;
          walk.Table(kSlopeColumn, position) = total.moment * -op.share;
        },
        publish);

    float offset[kElements], slope[kElements];
    walk.ReadTable(tile, kOffsetColumn, offset);
    walk.ReadTable(tile, kSlopeColumn, slope);
    const auto next = walk.TileAt(index);
    walk.ForEachStep([&](int step, Slot slot) {
      if (op.applies && tile.mask != 0) {
        float x_hat[kElements], gradient[kElements];
        const float scale = read(step, slot, x_hat, gradient);
        if (op.dresidual.data != nullptr)
          Move::Store(op, op.dresidual, walk.Offset(tile, step), tile.mask, gradient);
#pragma unroll
        for (int j = 0; j < kElements; ++j)
          gradient[j] =
              fmaf(gradient[j], scale, fmaf(x_hat[j], slope[j], offset[j])) * inv_variance[j];
        if (op.dsum.data != nullptr) Move::Add(op.dsum, slot, gradient);
        if (op.out.data != nullptr)
          Move::Store(op, op.out, walk.Offset(tile, step), tile.mask, gradient);
        if (op.daddend.data != nullptr)
          Move::Store(op, op.daddend, walk.Offset(tile, step), tile.mask, gradient);
      }
      walk.Fetch(next, step, slot);
    });
    CommitCopies();
    tile = next;
  }
  if (op.parameter_sums != nullptr) ReportParameters(args);
}

}  // namespace

const void* ColumnsBackwardKernel(Types types, bool plain) {
  return PickTypes(types, [&]<typename T>(T) {
    return EntryPoint(plain ? ColumnsBackward<T::value, true> : ColumnsBackward<T::value, false>);
  });
}

}  // namespace normd::internal
