#include "kernels/cuda/families.h"
#include "kernels/cuda/rows/args.h"
#include "kernels/general/formulas.h"

namespace normd::internal {
namespace {

// Whether every row's parameters can be read in whole packets.
bool IsPacked(const SmallOperand& operand) {
  if (operand.data == nullptr) return true;
  const auto aligned = [&](int64_t stride) { return stride * operand.element_bytes % 16 == 0; };
  return operand.depth_stride == 1 && operand.dtype != DType::kFloat64 &&
         reinterpret_cast<uintptr_t>(operand.data) % 16 == 0 &&
         std::all_of(std::begin(operand.kept_stride), std::end(operand.kept_stride), aligned);
}

RowsArgs MakeArgs(const RowsTiling& t, BoundLaunch& bound) {
  const int threads = bound.tiling().grid.threads;
  bound.StageInputs(threads * t.packets_per_thread * t.stages);
  return {.splits = Divisor::Of(t.splits),
          .threads_per_row = Divisor::Of(t.threads_per_row),
          .sets = static_cast<int32_t>(t.dense.outer),
          .rows_per_set = static_cast<int32_t>(t.dense.rows),
          .width = static_cast<int32_t>(t.dense.depth),
          .rows_per_step = t.rows_per_step,
          .packets_per_thread = t.packets_per_thread,
          .stages = t.stages,
          .step_pitch = t.dense.depth * t.rows_per_step * t.splits,
          .lane_shift = MergeShift(threads, 1, t.threads_per_row),
          .warp_shift = MergeShift(threads, 1, CeilDiv(t.threads_per_row, kWarp)),
          .scratch = t.scratch,
          .op = bound.op};
}

}  // namespace

absl::Status Enqueue(const RowsTiling& t, BoundLaunch& bound) {
  RowsArgs args = MakeArgs(t, bound);
  const Operation& op = args.op;
  const Types types = bound.tiling().types;
  const bool plain = t.aligned && bound.addresses_aligned() && op.activation == Activation::kNone &&
                     IsPacked(op.scale) && IsPacked(op.bias);
  return bound.enqueue(
      bound.launch.backward
          ? RowsBackwardKernel(types, t.elements_per_thread, plain, op.parameter_sums != nullptr)
          : RowsForwardKernel(types, t.elements_per_thread, plain),
      &args);
}

absl::Status EnqueueColumnSum(const RowsTiling& t, BoundLaunch& bound) {
  RowsArgs args = MakeArgs(t, bound);
  return bound.enqueue(ColumnSumKernel(bound.tiling().types), &args);
}

void ListRowsKernels(Types types, bool plain, std::vector<const void*>& kernels) {
  for (const int elements : {16, 32}) {
    kernels.push_back(RowsForwardKernel(types, elements, plain));
    kernels.push_back(RowsBackwardKernel(types, elements, plain, false));
    kernels.push_back(RowsBackwardKernel(types, elements, plain, true));
  }
}

}  // namespace normd::internal
