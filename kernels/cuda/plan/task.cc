#include "kernels/cuda/plan/task.h"

namespace normd::internal {
namespace {

std::optional<Types> FindTypes(const Form& form, OperandSet tensors) {
  const DType in = form.dtype[kX];
  if (in == DType::kFloat16 && tensors.has(kY) && form.dtype[kY] == DType::kInt8) {
    if (tensors.has(kResidual) && form.dtype[kResidual] != in) return std::nullopt;
    return Types::kFloat16ToInt8;
  }
  for (const Operand operand : AllOperands()) {
    if (tensors.has(operand) && form.dtype[operand] != in) return std::nullopt;
  }
  switch (in) {
    case DType::kFloat32:
      return Types::kFloat32;
    case DType::kFloat16:
      return Types::kFloat16;
    case DType::kBFloat16:
      return Types::kBFloat16;
    case DType::kInt8:
      return Types::kInt8;
    case DType::kFloat64:
      break;
  }
  return std::nullopt;
}

}  // namespace

int Task::Bytes(OperandSet operands) const {
  int bytes = 0;
  for (const Operand operand : AllOperands()) {
    if (operands.has(operand)) bytes += SizeOf(form.dtype[operand]);
  }
  return bytes;
}

std::optional<Task> FindTask(const Form& form) {
  const std::optional<Dense> dense = FindDense(form);
  const OperandSet tensors = OperandSet(form.present) & OperandsOf(OperandShape::kLikeX);
  const std::optional<Types> types = FindTypes(form, tensors);
  if (!dense || !types) return std::nullopt;
  const bool reduces = form.backward() ? form.sums_gradients() || form.has_parameter_gradients()
                                       : form.settings.source == Source::kData;
  if (!reduces && !form.applies()) return std::nullopt;
  OperandSet reads = tensors - kOutputSet;
  // Backward, the residual matters only to undo an activation.
  if (form.backward() ? form.settings.activation == Activation::kNone : !form.applies())
    reads -= {kResidual};
  return Task{form,           *dense, form.backward(),      reduces,
              form.applies(), reads,  tensors & kOutputSet, *types};
}

Task StatisticsTask(const Task& task) {
  return {task.form, task.dense, /*backward=*/false,         /*reduces=*/true, /*applies=*/false,
          {kX},      {},         *FindTypes(task.form, {kX})};
}

}  // namespace normd::internal
