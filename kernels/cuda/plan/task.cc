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

bool Task::extends_tiles() const {
  return form.has(kLengths) || (reads | writes).has_any({kAddend, kDsum, kSum, kDaddend}) ||
         (small_addend() && needs_frozen_kernel());
}

Types Task::types() const {
  const OperandSet tensors = PacketsRead(*this) | writes;
  if (AllAre(form, tensors, DType::kFloat32)) return Types::kFloat32;
  if (AllAre(form, tensors, DType::kFloat16)) return Types::kFloat16;
  return AllAre(form, tensors, DType::kBFloat16) ? Types::kBFloat16 : Types::kMixed;
}

Types Task::tile_types() const {
  if (extends_tiles() || !AllAre(form, writes, DType::kInt8)) return types();
  if (AllAre(form, reads, DType::kInt8)) return Types::kInt8;
  return !writes.empty() && AllAre(form, PacketsRead(*this), DType::kFloat16)
             ? Types::kFloat16ToInt8
             : types();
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
