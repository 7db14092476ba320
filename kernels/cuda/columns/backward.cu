// The backward kernel of the columns walk: reduce, combine, apply, a tile at a time.

#include "kernels/cuda/columns/walk.cuh"

namespace normd::internal {
namespace {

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

template <typename V>
__global__ void __launch_bounds__(kMaxThreads,
                                  ColumnsResidentThreads(true, V::kElements) / kMaxThreads)
    ColumnsBackward(const __grid_constant__ ColumnsArgs args) {
  using WalkT = ColumnsWalk<V, true>;
  constexpr int kElements = V::kElements;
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
      const StagedStep<V> at = walk.StepAt(tile, step, slot);
      at.ReadX(x_hat);
      Standardize(x_hat, mean, inv_variance);
      ReadGradient<V>(op, at, x_hat, scale, bias, gradient);
      return scale;
    };

    AwaitCopies<0>();
    Sums sums[kElements] = {};
    walk.ForEachStep([&](int step, Slot slot) {
      if (tile.mask == 0) return;
      float x_hat[kElements], gradient[kElements];
      const float scale = read(step, slot, x_hat, gradient);
      if (V::Can(kEdges) && tile.mask != kFullMask<kElements>) {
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
          walk.Table(kOffsetColumn, position) =
              V::Has(op, kCentered) ? total.gradient * -op.share : 0;
          walk.Table(kSlopeColumn, position) = total.moment * -op.share;
        },
        publish);

    float offset[kElements], slope[kElements];
    walk.ReadTable(tile, kOffsetColumn, offset);
    walk.ReadTable(tile, kSlopeColumn, slope);
    const auto next = walk.TileAt(index);
    walk.ForEachStep([&](int step, Slot slot) {
      if (walk.applies() && tile.mask != 0) {
        float x_hat[kElements], gradient[kElements];
        const float scale = read(step, slot, x_hat, gradient);
        WriteBackward<V>(op, walk.StepAt(tile, step, slot), x_hat, scale, slope, offset,
                         inv_variance, gradient);
      }
      walk.Fetch(next, step, slot);
    });
    CommitCopies();
    tile = next;
  }
  if (op.parameter_sums != nullptr) ReportParameters(args);
}

}  // namespace

const KernelList& ColumnsBackwardKernels() {
  return ListKernels<kColumnsVariants>([]<typename V>(V, auto add) { add(0, ColumnsBackward<V>); });
}

}  // namespace normd::internal
