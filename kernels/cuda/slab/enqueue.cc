#include "kernels/cuda/families.h"
#include "kernels/cuda/slab/args.h"

namespace normd::internal {

absl::Status Enqueue(const SlabTiling& t, BoundLaunch& bound) {
  bound.PlaceSmallAddend(t.addend);
  SlabArgs args{.writers = Divisor::Of(t.writers),
                .groups = Divisor::Of(t.dense.groups),
                .threads_per_row = Divisor::Of(t.threads_per_row),
                .rows_per_step = Divisor::Of(t.rows_per_step),
                .rows = static_cast<int32_t>(t.dense.rows),
                .depth = static_cast<int32_t>(t.dense.depth),
                .row_pitch = t.dense.channels(),
                .step_pitch = t.dense.channels() * t.rows_per_step,
                .table = t.table,
                .partials = t.partials,
                .op = bound.op};
  return bound.Start(SlabKernels(), 0, args);
}

}  // namespace normd::internal
