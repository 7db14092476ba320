#include "kernels/cuda/plan/task.h"

#include <algorithm>

#include "kernels/op/activations.h"

namespace normd::internal {
namespace {

bool AllAre(const Form& form, OperandSet tensors, DType dtype) {
  for (const Operand operand : tensors) {
    if (form.dtype[operand] != dtype) return false;
  }
  return true;
}

// Even a small addend is read in packets.
OperandSet PacketsRead(const Task& task) {
  return task.small_addend() ? task.reads | OperandSet{kAddend} : task.reads;
}

}  // namespace

int Task::Bytes(OperandSet operands) const {
  int bytes = 0;
  for (const Operand operand : operands) bytes += SizeOf(form.dtype[operand]);
  return bytes;
}

Features Task::FeaturesOf(OperandSet operands) const {
  const Settings& settings = form.settings;
  const OperandSet present(form.present);
  OperandSet optional = (operands & kElementwiseSet) - OperandSet{kX, kDy, kY, kDx};
  if (small_addend()) optional -= kBroadcastSet;
  Features features((optional | (present & OperandSet{kScale, kBias, kDbias, kLengths})).bits());
  features.Set(settings.activation, settings.activation != Activation::kNone);
  features.Set(kCentered, settings.centered);
  features.Set(kScaleOffset, settings.scale_offset != 0);
  const OperandSet parameters = present & OperandSet{kScale, kBias};
  features.Set(kFloatParameters, AllAre(form, parameters, DType::kFloat32));
  features.Set(kOwnParameters, x_bytes() == 2 && AllAre(form, parameters, form.dtype[kX]));
  const OperandSet like_y = (reads | writes) & OperandSet{kY, kDy};
  const OperandSet like_x = (PacketsRead(*this) | writes) - like_y;
  const auto autocast = [&](OperandSet wide, OperandSet narrow) {
    return !like_y.empty() && AllAre(form, wide, DType::kFloat32) &&
           (AllAre(form, narrow, DType::kFloat16) || AllAre(form, narrow, DType::kBFloat16));
  };
  features.Set(kFloatX, autocast(like_x, like_y));
  features.Set(kFloatY, autocast(like_y, like_x));
  features.Set(kSmallAddend, small_addend());
  features.Set(kSlopeFromY, backward && settings.slope_from_y);
  features.Set(kFrozen, backward && settings.frozen);
  features.Set(kOmitsOutput, !form.has(form.out()) && (form.applies() || needs_frozen_kernel()));
  features.Set(kGlobalSums, has_given_sums() && operands.has(kDy));
  features.Set(kPartOfCall, !reduces || !applies);
  for (const Operand operand : present& OperandsOf(OperandShape::kStatistic)) {
    const bool packed = std::all_of(form.axes, form.axes + form.rank, [&](const Axis& axis) {
      return axis.stride[operand] == axis.stride[kStatisticId];
    });
    if (!packed || form.dtype[operand] != DType::kFloat32) features.Set(kOddStatistics);
  }
  return features;
}

Types Task::types() const {
  const OperandSet tensors = PacketsRead(*this) | writes;
  if (AllAre(form, tensors, DType::kFloat32)) return Types::kFloat32;
  if (AllAre(form, tensors, DType::kFloat16)) return Types::kFloat16;
  return AllAre(form, tensors, DType::kBFloat16) ? Types::kBFloat16 : Types::kMixed;
}

Types Task::tile_types() const {
  const bool int8 = AllAre(form, PacketsRead(*this), DType::kInt8);
  const bool quantizes = !writes.empty() && AllAre(form, PacketsRead(*this), DType::kFloat16);
  const Types own = int8 ? Types::kInt8 : Types::kFloat16ToInt8;
  const bool suits = (int8 || quantizes) && AllAre(form, writes, DType::kInt8);
  return suits && FindVariant(tile_variants(), own, features()) != nullptr ? own : types();
}

bool Task::needs_frozen_kernel() const {
  return backward && form.settings.frozen && (reduces || !OnlySelects(form.settings.activation));
}

std::optional<Task> FindTask(const Form& form) {
  const Layouts layouts = FindLayouts(form);
  const bool reduces = form.backward() ? form.sums_gradients() || form.has_parameter_gradients()
                                       : form.settings.source == Source::kData;
  if (!layouts.any() || (!reduces && !form.applies())) return std::nullopt;
  OperandSet tensors = MovedTensors(form);
  if (layouts.dense && layouts.dense->small_addend) tensors -= kBroadcastSet;
  return Task{form,
              layouts,
              form.backward(),
              reduces,
              form.applies(),
              tensors - kOutputSet,
              tensors & kOutputSet};
}

Task StatisticsTask(const Task& task) {
  return {.form = task.form,
          .layouts = task.layouts,
          .reduces = true,
          .reads = task.reads & OperandSet{kX, kAddend}};
}

}  // namespace normd::internal
