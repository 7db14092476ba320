#include "kernels/cuda/bind.h"

#include "kernels/general/formulas.h"

namespace normd::internal {
namespace {

class OperandBinder {
 public:
  OperandBinder(const Program& program, const WalkLaunch& launch)
      : program_(program),
        form_(program.form),
        operands_(launch.operands),
        types_(launch.tiling.types),
        small_addend_(launch.features.has(kSmallAddend)),
        axes_(launch.tiling.axes()) {}

  void BindFull(Operation& op) const {
    const int packet = PacketElements(types_);
    op.last_whole_packet = op.elements - packet;
    for (const Operand operand : operands_& kElementwiseSet) {
      if (small_addend_ && kBroadcastSet.has(operand)) continue;
      const DType dtype = form_.dtype[operand];
      op[operand] = {program_.data[operand], 0, dtype, static_cast<uint8_t>(SizeOf(dtype))};
      if (reinterpret_cast<uintptr_t>(program_.data[operand]) % (packet * SizeOf(dtype)) != 0)
        op.last_whole_packet = -1;
    }
    if (op.last_whole_packet < 0) op.features.Set(kEdges);
  }

  SmallOperand Small(Operand operand) const {
    if (!operands_.has(operand)) return {};
    return Strided(program_.data[operand], form_.dtype[operand], operand, 1);
  }

  // A field of the statistics that Step::kCombineMoments left.
  SmallOperand Combined(double Statistic::* field) const {
    return Strided(&(program_.statistic->*field), DType::kFloat64, kStatisticId,
                   sizeof(Statistic) / sizeof(double));
  }

  SmallOperand CombinedSums() const {
    return Strided(program_.totals, DType::kFloat64, kStatisticId, 1);
  }

  SmallOperand GlobalMoments(double Partial::* field) const {
    return Strided(&(static_cast<Partial*>(program_.data[kGlobalMoments])->*field), DType::kFloat64,
                   kGlobalMoments, sizeof(Partial) / sizeof(double));
  }

 private:
  SmallOperand Strided(void* data, DType dtype, int operand, int spacing) const {
    SmallOperand small{.data = data, .element_bytes = SizeOf(dtype), .dtype = dtype};
    for (int i = 0; i < kMaxKeptAxes; ++i)
      small.kept_stride[i] =
          static_cast<int32_t>(spacing * StrideOn(form_, axes_.kept[i], operand));
    small.depth_stride = static_cast<int32_t>(StrideOn(form_, axes_.depth, operand));
    return small;
  }

  const Program& program_;
  const Form& form_;
  const OperandSet operands_;
  const Types types_;
  const bool small_addend_;
  const SmallAxes& axes_;
};

void BindStatistics(const OperandBinder& bind, const Form& form, const WalkLaunch& launch,
                    Operation& op) {
  const Settings& settings = form.settings;
  if (launch.reads_combined_statistics) {
    op.mean = bind.Combined(&Statistic::mean);
    op.inv_variance = bind.Combined(&Statistic::inv_variance);
  } else if (settings.source == Source::kGlobal) {
    op.count = bind.GlobalMoments(&Partial::count);
    op.mean = bind.GlobalMoments(&Partial::first);
    op.variance = bind.GlobalMoments(&Partial::second);
  } else if (settings.source == Source::kRunning) {
    op.mean = bind.Small(kRunningMean);
    op.variance = bind.Small(kRunningVariance);
  } else if (settings.source == Source::kSaved) {
    op.mean = bind.Small(kSavedMean);
    op.inv_variance = bind.Small(kSavedInvVariance);
  } else {
    op.old_mean = bind.Small(kRunningMean);
    op.old_variance = bind.Small(kRunningVariance);
    op.new_mean = bind.Small(kRunningMeanOut);
    op.new_variance = bind.Small(kRunningVarianceOut);
    op.keep = static_cast<float>(1 - settings.momentum);
    op.momentum = static_cast<float>(settings.momentum);
    op.unbias = static_cast<float>(
        RunningTarget(1.0, static_cast<double>(form.count), settings.biased_running_variance));
  }
  op.mean_out = bind.Small(kSavedMeanOut);
  op.inv_variance_out = bind.Small(kSavedInvVarianceOut);
}

}  // namespace

Operation BindOperation(const Program& program, const WalkLaunch& launch, void* parameter_sums) {
  const Form& form = program.form;
  const Settings& settings = form.settings;
  const OperandBinder bind(program, launch);
  const SmallAxes& axes = launch.tiling.axes();
  Operation op{
      .features = launch.features,
      .elements = form.elements(),
      .early_blocks = launch.tiling.grid.early_blocks,
      .admits_early = launch.tiling.grid.admits_early,
      .reduces = launch.reduces,
      .applies = launch.applies,
      .exchange = launch.exchange,
      .activation = settings.activation,
      .uniform_scale = settings.uniform_scale,
      .alpha = static_cast<float>(settings.alpha),
      .scale_offset = static_cast<float>(settings.scale_offset),
      .epsilon = static_cast<float>(settings.epsilon),
      .share = static_cast<float>(1 / static_cast<double>(form.count)),
      .out_multiplier = static_cast<float>(1 / settings.out_quant_scale),
      .x_unit = static_cast<float>(settings.x_quant_scale),
      .x_quant_scale = settings.x_quant_scale,
      .exact_epsilon = settings.epsilon,
      .kept_middle = Divisor::Of(ExtentOf(form, axes.kept[1])),
      .kept_inner = Divisor::Of(ExtentOf(form, axes.kept[2])),
      .scale = bind.Small(kScale),
      .bias = bind.Small(kBias),
      .small_addend = launch.features.has(kSmallAddend) ? bind.Small(kAddend) : SmallOperand{},
      .dscale = bind.Small(kDscale),
      .dbias = bind.Small(kDbias),
  };
  bind.BindFull(op);
  BindStatistics(bind, form, launch, op);
  op.shard = launch.reads_combined_sums ? bind.CombinedSums()
                                        : bind.Small(launch.applies ? kGlobalSums : kShardOut);
  if (launch.writes_partials) op.partials = program.partials;
  if (launch.writes_parameter_sums) op.parameter_sums = parameter_sums;
  return op;
}

}  // namespace normd::internal
