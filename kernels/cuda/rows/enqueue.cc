#include <limits>

#include "kernels/cuda/families.h"
#include "kernels/cuda/rows/args.h"
#include "kernels/general/formulas.h"

namespace normd::internal {
namespace {

RowsArgs MakeArgs(const RowShare& t, const BoundLaunch& bound) {
  const Form& form = bound.form;
  const int threads = bound.tiling().grid.threads;
  RowsArgs args{.threads_per_row = Divisor::Of(t.threads_per_row),
                .rows_per_step = Divisor::Of(t.rows_per_step),
                .width = static_cast<int32_t>(t.rows.width),
                .pitch = static_cast<int32_t>(StrideOn(form, t.rows.axes.depth, kX)),
                .packets_per_thread = t.packets_per_thread,
                .rows = static_cast<int32_t>(form.statistics),
                .lane_shift = MergeShift(threads, 1, t.threads_per_row),
                .warp_shift = MergeShift(threads, 1, CeilDiv(t.threads_per_row, kWarp)),
                .op = bound.op};
  for (const SmallOperand& parameter : {bound.op.scale, bound.op.bias}) {
    if (reinterpret_cast<uintptr_t>(parameter.data) % 16 != 0) args.op.features.Set(kEdges);
  }
  if (!args.op.features.has(kStrided)) return args;
  for (const Operand tensor : bound.launch.operands& kElementwiseSet) {
    // The other outputs have the same strides, and the kernels work out one offset for them all.
    const Operand shown = IsInput(tensor) || tensor == kDaddend ? tensor : form.out();
    for (int i = 0; i < kMaxKeptAxes; ++i)
      args.strides[PlaceOf(shown)].kept[i] = StrideOn(form, t.rows.axes.kept[i], tensor);
  }
  if (!t.rows.gapped) return args;
  // Gapped rows are whole packets, so no packet reaches past the end of its tensor.
  args.op.elements = std::numeric_limits<int64_t>::max();
  if (args.op.last_whole_packet >= 0) args.op.last_whole_packet = args.op.elements;
  return args;
}

RowsArgs MakeArgs(const RowsTiling& t, BoundLaunch& bound) {
  const int threads = bound.tiling().grid.threads;
  bound.StageInputs(threads * t.packets_per_thread * t.stages);
  RowsArgs args = MakeArgs(static_cast<const RowShare&>(t), bound);
  args.part_shift = MergeShift(threads, 1, t.parts);
  args.shared = t.shared;
  args.parts = Divisor::Of(t.parts);
  args.splits = Divisor::Of(t.splits);
  args.sets = static_cast<int32_t>(t.rows.sets);
  args.rows_per_set = static_cast<int32_t>(t.rows.rows_per_set);
  args.stages = t.stages;
  return args;
}

}  // namespace

absl::Status Enqueue(const RowsTiling& t, BoundLaunch& bound) {
  RowsArgs args = MakeArgs(t, bound);
  return bound.Start(bound.launch.backward ? RowsBackwardKernels() : RowsForwardKernels(), 0, args);
}

absl::Status Enqueue(const DirectTiling& t, BoundLaunch& bound) {
  RowsArgs args = MakeArgs(t, bound);
  return bound.Start(DirectKernels(), DirectKernelPackets(t.packets_per_thread), args);
}

absl::Status EnqueueColumnSum(const RowsTiling& t, BoundLaunch& bound) {
  RowsArgs args = MakeArgs(t, bound);
  return bound.enqueue(ColumnSumKernel(bound.tiling().types), &args);
}

}  // namespace normd::internal
