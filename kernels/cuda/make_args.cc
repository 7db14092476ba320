#include "kernels/cuda/make_args.h"

#include <algorithm>
#include <bit>

#include "kernels/general/formulas.h"

namespace normd::internal {
namespace {

int32_t StrideOn(const Form& form, int axis, int operand) {
  return axis < 0 ? 0 : static_cast<int32_t>(form.axes[axis].stride[operand]);
}

int64_t ExtentOf(const Form& form, int axis) { return axis < 0 ? 1 : form.axes[axis].extent; }

bool PacketsAreAligned(const Program& program, int packet) {
  const Form& form = program.form;
  for (const Operand operand : {kX, kDy, kResidual, kY, kDx, kDresidual}) {
    const auto address = reinterpret_cast<uintptr_t>(program.data[operand]);
    if (form.has(operand) &&
        address % (static_cast<uintptr_t>(packet) * SizeOf(form.dtype[operand])) != 0)
      return false;
  }
  return true;
}

// The logarithm of the most lanes that each output can have and use.
int MergeShift(const Tiling& t, int outputs, int inputs) {
  const unsigned most = std::min({std::bit_ceil<unsigned>(inputs),
                                  static_cast<unsigned>(t.threads / outputs), unsigned{kWarp}});
  return std::max(0, static_cast<int>(std::bit_width(most)) - 1);
}

}  // namespace

WalkArgs MakeWalkArgs(const Program& program, const Tiling& t) {
  const Form& form = program.form;
  const Settings& settings = form.settings;
  const Dense& dense = t.dense;
  const int packet = PacketElements(SizeOf(form.dtype[kX]));
  WalkArgs args{.tiling = t};
  args.team = Divisor::Of(t.team());
  args.splits = Divisor::Of(t.splits);
  args.units = Divisor::Of(t.units);
  args.lanes = Divisor::Of(t.lanes);
  args.rows_per_step = Divisor::Of(std::max(t.rows_per_step, 1));
  args.depth = Divisor::Of(dense.depth);
  args.width = Divisor::Of(t.width);
  args.packets_per_run = Divisor::Of(std::max(t.packets_per_run, 1));
  args.kept_middle = Divisor::Of(ExtentOf(form, dense.kept_axes[1]));
  args.kept_inner = Divisor::Of(ExtentOf(form, dense.kept_axes[2]));
  args.pitch = dense.channels() * dense.length * t.fold;
  args.step_pitch = args.pitch * t.rows_per_step * (t.walk == Walk::kRows ? t.splits : 1);
  if (t.walk == Walk::kRuns) {
    args.step_pitch = args.pitch * (t.lanes / t.packets_per_run);
    args.step_packets = t.lanes % t.packets_per_run;
  }
  args.slices = Divisor::Of(std::max(t.slices, 1));
  args.channel_shift = MergeShift(t, t.width, t.slices);
  args.group_shift = MergeShift(t, t.groups(), t.slices * (t.width / t.groups()));
  args.team_shift = MergeShift(t, t.groups(), t.team());
  if (t.walk == Walk::kRows) {
    args.step_packets = CeilDiv(t.packets_per_run, t.lanes);
    args.group_shift = MergeShift(t, 1, t.lanes);
    args.team_shift = MergeShift(t, 1, CeilDiv(t.lanes, kWarp));
  }
  args.total = static_cast<int32_t>(t.walk == Walk::kRuns ? dense.rows * t.packets_per_run
                                                          : dense.rows / t.fold);
  args.elements = form.elements();
  args.last_whole_packet = PacketsAreAligned(program, packet) ? args.elements - packet : -1;

  args.activation = settings.activation;
  args.centered = settings.centered;
  args.frozen = settings.frozen;
  args.uniform_scale = settings.uniform_scale;
  args.alpha = static_cast<float>(settings.alpha);
  args.epsilon = static_cast<float>(settings.epsilon);
  args.keep = static_cast<float>(1 - settings.momentum);
  args.momentum = static_cast<float>(settings.momentum);
  const auto count = static_cast<double>(form.count);
  args.share = static_cast<float>(1 / count);
  args.unbias = static_cast<float>(RunningTarget(1.0, count, settings.biased_running_variance));
  args.out_multiplier = static_cast<float>(1 / settings.out_quant_scale);
  args.x_quant_scale = settings.x_quant_scale;
  args.x = program.data[kX];
  return args;
}

SmallOperand MakeSmall(const Program& program, const Tiling& tiling, Operand operand) {
  const Form& form = program.form;
  if (!form.has(operand)) return {};
  SmallOperand small{.data = program.data[operand],
                     .element_bytes = SizeOf(form.dtype[operand]),
                     .dtype = form.dtype[operand]};
  for (int i = 0; i < kMaxKeptAxes; ++i)
    small.kept_stride[i] = StrideOn(form, tiling.dense.kept_axes[i], operand);
  small.depth_stride = StrideOn(form, tiling.dense.depth_axis, operand);
  return small;
}

void UseCombinedStatistics(const Program& program, WalkArgs& args) {
  args.mean = {
      .data = &program.statistic->mean, .element_bytes = sizeof(double), .dtype = DType::kFloat64};
  for (int i = 0; i < kMaxKeptAxes; ++i) {
    args.mean.kept_stride[i] =
        2 * StrideOn(program.form, args.tiling.dense.kept_axes[i], kStatisticId);
  }
  args.spread = args.mean;
  args.spread.data = &program.statistic->inv_variance;
}

ParameterSumArgs MakeParameterSumArgs(const Form& form, const Tiling& t, Operand like,
                                      const void* sums) {
  ParameterSumArgs args{.outputs = 1, .terms = 1, .sums = sums};
  int64_t stride = 1;
  const auto add = [&](int64_t extent, int32_t out_stride) {
    if (extent == 1) return;
    const bool kept = out_stride != 0;
    ParameterSumArgs::Axis* axes = kept ? args.kept : args.summed;
    int& rank = kept ? args.kept_rank : args.summed_rank;
    ParameterSumArgs::Axis& last = axes[std::max(rank - 1, 0)];
    const int64_t inner = last.extent.value;
    if (rank > 0 && last.stride * inner == stride && last.out_stride * inner == out_stride) {
      last.extent = Divisor::Of(inner * extent);
    } else {
      axes[rank++] = {Divisor::Of(extent), stride, out_stride};
    }
    int& size = kept ? args.outputs : args.terms;
    size *= static_cast<int>(extent);
    stride *= extent;
  };
  add(t.dense.depth, StrideOn(form, t.dense.depth_axis, like));
  // The rows walk has already summed over its innermost kept axes.
  int64_t summed = t.walk == Walk::kRows ? t.dense.rows : 1;
  for (int i = kMaxKeptAxes; i-- > 0;) {
    const int axis = t.dense.kept_axes[i];
    if (summed > 1) {
      summed /= ExtentOf(form, axis);
    } else {
      add(ExtentOf(form, axis), StrideOn(form, axis, like));
    }
  }
  add(t.splits, 0);
  return args;
}

}  // namespace normd::internal
