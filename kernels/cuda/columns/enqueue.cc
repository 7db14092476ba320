#include "kernels/cuda/columns/args.h"
#include "kernels/cuda/families.h"

namespace normd::internal {

absl::Status Enqueue(const ColumnsTiling& t, BoundLaunch& bound) {
  const int threads = bound.tiling().grid.threads;
  const auto depth = static_cast<int32_t>(t.columns.depth);
  bound.StageInputs(threads * t.steps);
  ColumnsArgs args{.tiles_per_outer = Divisor::Of(t.tiles_per_outer()),
                   .threads_per_row = Divisor::Of(t.threads_per_row),
                   .rows_per_step = Divisor::Of(t.rows_per_step),
                   .tiles = static_cast<int32_t>(t.tiles()),
                   .width = t.width,
                   .depth = depth,
                   .inner = static_cast<int32_t>(t.columns.inner),
                   .steps = t.steps,
                   .longer_rows = depth - (t.steps - 1) * t.rows_per_step,
                   .step_pitch = t.columns.inner * t.rows_per_step,
                   .position_shift = MergeShift(threads, t.width, t.rows_per_step),
                   .parameter_shift = MergeShift(threads, depth, t.threads_per_row),
                   .shared = t.shared,
                   .op = bound.op};
  return bound.Start(bound.launch.backward ? ColumnsBackwardKernels() : ColumnsForwardKernels(), 0,
                     args);
}

}  // namespace normd::internal
