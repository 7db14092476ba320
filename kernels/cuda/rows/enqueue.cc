#include <limits>

#include "kernels/cuda/families.h"
#include "kernels/cuda/rows/args.h"
#include "kernels/general/formulas.h"

namespace normd::internal {
namespace {

RowStrides StridesOf(const Form& form, const Rows& rows, Operand operand) {
  RowStrides strides{};
  for (int i = 0; i < kMaxKeptAxes; ++i)
    strides.kept[i] = StrideOn(form, rows.axes.kept[i], operand);
  return strides;
}

RowsArgs MakeArgs(const RowShare& t, const BoundLaunch& bound) {
  const Form& form = bound.form;
  const int threads = bound.tiling().grid.threads;
  RowsArgs args{.threads_per_row = Divisor::Of(t.threads_per_row),
                .width = static_cast<int32_t>(t.rows.width),
                .rows_per_step = t.rows_per_step,
                .packets_per_thread = t.packets_per_thread,
                .rows = static_cast<int32_t>(form.statistics),
                .lane_shift = MergeShift(threads, 1, t.threads_per_row),
                .warp_shift = MergeShift(threads, 1, CeilDiv(t.threads_per_row, kWarp)),
                .gapped = t.rows.gapped,
                .op = bound.op};
  if (!t.rows.gapped) return args;
  args.x_strides = StridesOf(form, t.rows, kX);
  args.dy_strides = StridesOf(form, t.rows, kDy);
  args.residual_strides = StridesOf(form, t.rows, kResidual);
  // These outputs all have the same strides.
  for (const Operand output : {kY, kSum, kDx, kDresidual}) {
    if (form.has(output)) args.out_strides = StridesOf(form, t.rows, output);
  }
  args.addend_strides = StridesOf(form, t.rows, kAddend);
  args.dsum_strides = StridesOf(form, t.rows, kDsum);
  args.daddend_strides = StridesOf(form, t.rows, kDaddend);
  // Gapped rows are whole packets, so no packet reaches past the end of its tensor.
  args.op.elements = std::numeric_limits<int64_t>::max();
  if (bound.addresses_aligned()) args.op.last_whole_packet = args.op.elements;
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

bool IsPlain(const RowShare& t, const BoundLaunch& bound) {
  const auto aligned = [](const SmallOperand& parameter) {
    return reinterpret_cast<uintptr_t>(parameter.data) % 16 == 0;
  };
  return t.aligned && t.parameters_packed && bound.addresses_aligned() && aligned(bound.op.scale) &&
         aligned(bound.op.bias);
}

// Whether a statistic's number is its place in `operand`, which holds float32.
bool IsPacked(const Operation& op, const SmallOperand& operand, int64_t statistics) {
  const int64_t inner = op.kept_inner.value;
  const int64_t middle = op.kept_middle.value;
  const auto [outer_stride, middle_stride, inner_stride] = operand.kept_stride;
  return operand.data == nullptr ||
         (operand.dtype == DType::kFloat32 && (inner == 1 || inner_stride == 1) &&
          (middle == 1 || middle_stride == inner) &&
          (statistics == inner * middle || outer_stride == inner * middle));
}

RowsCode CodeOf(const RowsTiling& t, const BoundLaunch& bound) {
  if (!IsPlain(t, bound)) return RowsCode::kAny;
  const Operation& op = bound.op;
  bool usual = op.reduces && op.applies && op.residual.data == nullptr &&
               op.dresidual.data == nullptr && op.partials == nullptr && op.given_sums == nullptr;
  for (const SmallOperand& operand : {op.mean, op.inv_variance, op.mean_out, op.inv_variance_out})
    usual &= IsPacked(op, operand, bound.form.statistics);
  if (!usual || op.daddend.data != nullptr || (bound.launch.backward && op.adds()))
    return RowsCode::kPlain;
  return op.adds() || op.dsum.data != nullptr ? RowsCode::kSkip : RowsCode::kUsual;
}

}  // namespace

absl::Status Enqueue(const RowsTiling& t, BoundLaunch& bound) {
  RowsArgs args = MakeArgs(t, bound);
  const auto kernel = bound.launch.backward ? RowsBackwardKernel : RowsForwardKernel;
  return bound.enqueue(kernel(bound.tiling().types, CodeOf(t, bound)), &args);
}

absl::Status Enqueue(const DirectTiling& t, BoundLaunch& bound) {
  RowsArgs args = MakeArgs(t, bound);
  return bound.enqueue(DirectForwardKernel(bound.tiling().types, t.packets_per_thread,
                                           IsPlain(t, bound), bound.op.adds()),
                       &args);
}

absl::Status EnqueueColumnSum(const RowsTiling& t, BoundLaunch& bound) {
  RowsArgs args = MakeArgs(t, bound);
  return bound.enqueue(ColumnSumKernel(bound.tiling().types), &args);
}

void ListRowsKernels(Types types, bool plain, std::vector<const void*>& kernels) {
  for (const RowsCode code : kRowsCodes) {
    kernels.push_back(RowsForwardKernel(types, code));
    kernels.push_back(RowsBackwardKernel(types, code));
  }
  for (const bool adds : {false, true}) {
    for (int packets = 1; packets <= DirectMostPackets(types, adds); ++packets)
      kernels.push_back(DirectForwardKernel(types, packets, plain, adds));
  }
}

}  // namespace normd::internal
