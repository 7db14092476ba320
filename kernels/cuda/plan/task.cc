#include "kernels/cuda/plan/task.h"

#include "kernels/op/activations.h"

namespace normd::internal {
namespace {

bool AllAre(const Form& form, OperandSet tensors, DType dtype) {
  for (const Operand operand : tensors) {
    if (form.dtype[operand] != dtype) return false;
  }
  return true;
}

}  // namespace

int Task::Bytes(OperandSet operands) const {
  int bytes = 0;
  for (const Operand operand : operands) bytes += SizeOf(form.dtype[operand]);
  return bytes;
}

Types Task::types() const {
  if (AllAre(form, reads | writes, DType::kFloat32)) return Types::kFloat32;
  if (AllAre(form, reads | writes, DType::kFloat16)) return Types::kFloat16;
  return AllAre(form, reads | writes, DType::kBFloat16) ? Types::kBFloat16 : Types::kMixed;
}

Types Task::tile_types() const {
  if (!AllAre(form, writes, DType::kInt8)) return types();
  if (AllAre(form, reads, DType::kInt8)) return Types::kInt8;
  return !writes.empty() && AllAre(form, reads, DType::kFloat16) ? Types::kFloat16ToInt8 : types();
}

bool Task::needs_frozen_kernel() const {
  return backward && form.settings.frozen && (reduces || !OnlySelects(form.settings.activation));
}

std::optional<Task> FindTask(const Form& form) {
  const Layouts layouts = FindLayouts(form);
  const bool reduces = form.backward() ? form.sums_gradients() || form.has_parameter_gradients()
                                       : form.settings.source == Source::kData;
  if (!layouts.any() || (!reduces && !form.applies())) return std::nullopt;
  const OperandSet tensors = MovedTensors(form);
  return Task{form,
              layouts,
              form.backward(),
              reduces,
              form.applies(),
              tensors - kOutputSet,
              tensors & kOutputSet};
}

Task StatisticsTask(const Task& task) {
  return {.form = task.form, .layouts = task.layouts, .reduces = true, .reads = {kX}};
}

}  // namespace normd::internal
