#include "kernels/problem/checks.h"

#include <cmath>
#include <limits>

#include "kernels/op/activations.h"
#include "kernels/op/operands.h"
#include "normd/kernels/status.h"

namespace normd::internal {
namespace {

constexpr OperandSet kRunningIn = OperandsOf(OperandShape::kRunning) - kOutputSet;
constexpr OperandSet kSavedIn = OperandsOf(OperandShape::kStatistic) - kOutputSet;
constexpr OperandSet kGlobalIn = OperandsOf(OperandShape::kShard) - kOutputSet;

bool KeepsRunningStatistics(Kind kind) { return InfoOf(kRunningMean).kinds.has(kind); }

absl::Status CheckDescriptor(const Descriptor& norm) {
  const char* kind = Name(norm.kind);
  if (norm.kind != Kind::kGroup && norm.groups != 0) {
    return Invalid("norm.groups is ", norm.groups, "; expected none, because ", kind,
                   " norm has no groups");
  }
  if (norm.kind == Kind::kGroup && norm.groups < 1) {
    return Invalid("norm.groups is ", norm.groups, "; group norm needs at least 1");
  }
  if (norm.kind != Kind::kLayer && norm.kind != Kind::kRms && !norm.axes.empty()) {
    return Invalid("norm.axes is ", ToString(norm.axes),
                   "; expected none, because only layer and rms norm take axes");
  }
  if (!(norm.epsilon >= 0 && std::isfinite(norm.epsilon))) {
    return Invalid("norm.epsilon is ", norm.epsilon, "; expected a finite number of at least 0");
  }
  if (!(norm.momentum >= 0 && norm.momentum <= 1)) {
    return Invalid("norm.momentum is ", norm.momentum, "; expected 0 to 1");
  }
  if (norm.biased_running_variance && !KeepsRunningStatistics(norm.kind)) {
    return Invalid("norm.biased_running_variance is true; expected false, because ", kind,
                   " norm has no running statistics");
  }
  if (!(std::abs(norm.scale_offset) <= std::numeric_limits<float>::max())) {
    return Invalid("norm.scale_offset is ", norm.scale_offset,
                   "; expected a number that is finite in float32");
  }
  if (const auto& alpha = norm.activation_alpha) {
    if (norm.activation != Activation::kLeakyRelu) {
      return Invalid("norm.activation_alpha is ", *alpha,
                     "; expected none, because only LEAKY_RELU uses it");
    }
    if (!std::isfinite(*alpha)) {
      return Invalid("norm.activation_alpha is ", *alpha, "; expected a finite number");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckPair(OperandSet sent, Operand a, Operand b) {
  const bool has_a = sent.has(a);
  if (has_a == sent.has(b)) return absl::OkStatus();
  return Invalid(Name(has_a ? b : a), " is missing; expected it beside ", Name(has_a ? a : b));
}

// Instance norm usually keeps no running statistics, and takes those of x in inference too.
absl::Status CheckInference(const Descriptor& norm, OperandSet sent) {
  const bool batch = norm.kind == Kind::kBatch || norm.kind == Kind::kBatchPerActivation;
  if (!batch || norm.mode != Mode::kInference || sent.has_any(kRunningIn | kSavedIn))
    return absl::OkStatus();
  return Invalid(
      "running_mean is missing and norm.mode is MODE_INFERENCE; expected the running pair, or no "
      "mode to normalize with the statistics of x");
}

absl::Status CheckStatistics(const ProblemSpec& spec, OperandSet sent) {
  NORMD_RETURN_IF_ERROR(CheckPair(sent, kRunningMean, kRunningVariance));
  if (spec.norm.kind != Kind::kRms) {
    NORMD_RETURN_IF_ERROR(CheckPair(sent, kSavedMean, kSavedInvVariance));
  }
  if (sent.has_any(kRunningIn) && sent.has_any(kSavedIn)) {
    return Invalid(
        "saved_mean and running_mean were both sent; expected the saved pair or the running pair");
  }
  if (sent.has_any(kRunningIn) && !spec.norm.mode) {
    return Invalid(
        "norm.mode is unset but running statistics were sent; expected MODE_TRAINING to update "
        "them, or "
        "MODE_INFERENCE to normalize with them");
  }
  const bool shard = spec.pass == Pass::kMoments || spec.pass == Pass::kGradientSums;
  if (!shard && !sent.has_any(kGlobalIn)) return CheckInference(spec.norm, sent);

  const Kind kind = spec.norm.kind;
  if (!InfoOf(kShardOut).kinds.has(kind)) {
    return Invalid("norm.kind is ", Name(kind),
                   "; only batch, group and instance norm can be synchronized");
  }
  if (kind != Kind::kBatch && sent.has(kLengths))
    return Invalid("lengths was sent; a synchronized ", Name(kind), " norm takes none");
  const bool freezes = kind == Kind::kInstance && sent.has_any(kRunningIn | kSavedIn);
  if (spec.norm.mode == Mode::kInference && (kind == Kind::kBatch || freezes)) {
    return Invalid("norm.mode is MODE_INFERENCE; synchronized ", Name(kind),
                   " norm needs MODE_TRAINING");
  }
  if (sent.has(kDy) && !sent.has_any(kSavedIn) && !sent.has(kGlobalMoments)) {
    return Invalid(
        "saved_mean is missing; synchronized gradients need the saved pair, or all ranks' moments");
  }
  if (spec.pass == Pass::kBackward && !sent.has(kGlobalSums)) {
    return Invalid("gradient_sums is missing; expected all ranks' sums beside moments");
  }
  return absl::OkStatus();
}

absl::Status CheckSavedY(const Descriptor& norm, OperandSet sent) {
  if (!sent.has(kSavedY)) return absl::OkStatus();
  if (sent.has(kResidual)) return Invalid("saved_y and residual were both sent; expected one");
  const bool leaks =
      norm.activation == Activation::kLeakyRelu && norm.activation_alpha.value_or(0) >= 0;
  if (leaks || (norm.activation != Activation::kNone && OnlySelects(norm.activation)))
    return absl::OkStatus();
  return Invalid("saved_y was sent, and does not show the slope of norm.activation ",
                 Name(norm.activation),
                 "; expected relu, relu6, or leaky_relu with an alpha of at least 0");
}

absl::StatusOr<OperandSet> CheckInputs(const ProblemSpec& spec) {
  OperandSet sent;
  for (const Operand operand : InputOperands()) {
    const OperandInfo& info = InfoOf(operand);
    const auto& input = spec.inputs[operand];
    const bool used = info.passes.has(spec.pass);
    if (!input) {
      if (used && IsRequired(operand)) return Invalid(info.name, " is missing; expected a tensor");
      continue;
    }
    if (!used) return Invalid(info.name, " was sent; ", Name(spec.pass), " does not use it");
    if (!info.kinds.has(spec.norm.kind)) {
      return Invalid(info.name, " was sent; ", Name(spec.norm.kind), " norm does not use it");
    }
    if ((input->dtype == DType::kInt64) != (operand == kLengths)) {
      return Invalid(info.name, ".dtype is ", Name(input->dtype), "; expected ",
                     operand == kLengths ? "int64" : "a float type");
    }
    if (input->dtype == DType::kInt8 && operand != kX) {
      return Invalid(info.name, ".dtype is int8; expected a float type");
    }
    if (input->dtype == DType::kInt8 && InfoOf(kDy).passes.has(spec.pass)) {
      return Invalid("x.dtype is int8, which is forward only; ", Name(spec.pass),
                     " needs a float type");
    }
    NORMD_RETURN_IF_ERROR(input->Validate(info.name));
    sent.insert(operand);
  }
  if (const auto& x = spec.inputs[kX]; x && x->dtype == DType::kInt8 && sent.has(kAddend))
    return Invalid("addend was sent with an int8 x; expected an x of a float type");
  // ComputeMoments is sent the descriptor of the Forward that follows it.
  if (spec.norm.scale_offset != 0 && !sent.has(kScale) && InfoOf(kScale).passes.has(spec.pass)) {
    return Invalid("norm.scale_offset is ", spec.norm.scale_offset,
                   " and scale is missing; expected a scale to add it to");
  }
  NORMD_RETURN_IF_ERROR(CheckSavedY(spec.norm, sent));
  NORMD_RETURN_IF_ERROR(CheckStatistics(spec, sent));
  return sent;
}

absl::StatusOr<OperandSet> ChooseOutputs(const ProblemSpec& spec, OperandSet sent) {
  OperandSet possible = kOutputSet & OperandsWhere([&](const OperandInfo& info) {
                          return info.passes.has(spec.pass) && info.kinds.has(spec.norm.kind);
                        });
  if (!sent.has_any(kRunningIn) || spec.norm.mode != Mode::kTraining)
    possible -= OperandsOf(OperandShape::kRunning);
  const auto& x = spec.inputs[kX];
  const auto& addend = spec.inputs[kAddend];
  if (!addend) possible -= {kSum, kDaddend};
  if (spec.outputs.empty()) {
    possible -= {kSum};
    // Such a daddend would repeat dx.
    if (x && addend && addend->shape == x->shape) possible -= {kDaddend};
    // A gradient comes by default only if its input was sent.
    for (const auto& [input, gradient] : kGradientPairs) {
      if (!sent.has(input)) possible -= {gradient};
    }
    return possible;
  }
  OperandSet wanted;
  for (const Operand output : spec.outputs) {
    if (possible.has(output)) {
      wanted.insert(output);
      continue;
    }
    std::string names;
    for (const Operand other : OutputOperands()) {
      if (possible.has(other)) absl::StrAppend(&names, names.empty() ? "" : ", ", Name(other));
    }
    return Invalid("outputs lists ", Name(output), "; this call can give only ", names);
  }
  return wanted;
}

absl::Status CheckOutputType(const ProblemSpec& spec, DType x_dtype, OperandSet outputs) {
  const DType dtype = spec.norm.output_dtype.value_or(x_dtype);
  const auto& scale = spec.norm.output_quant_scale;
  if (dtype == DType::kInt64)
    return Invalid("norm.output_dtype is int64; expected a float type or int8");
  if (dtype != DType::kInt8) {
    if (!scale) return absl::OkStatus();
    return Invalid("norm.output_quant_scale is ", *scale,
                   "; expected none, because the output type is ", Name(dtype));
  }
  if (spec.pass == Pass::kBackward) {
    return Invalid("norm.output_dtype is int8, which is forward only; Backward needs a float type");
  }
  if (!scale && outputs.has(kY)) {
    return Invalid("norm.output_quant_scale is missing; an int8 y needs a positive scale");
  }
  if (scale && !(*scale > 0 && std::isfinite(*scale))) {
    return Invalid("norm.output_quant_scale is ", *scale, "; expected a positive, finite scale");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<uint32_t> CheckFields(const ProblemSpec& spec) {
  NORMD_RETURN_IF_ERROR(CheckDescriptor(spec.norm));
  NORMD_ASSIGN_OR_RETURN(const OperandSet inputs, CheckInputs(spec));
  NORMD_ASSIGN_OR_RETURN(const OperandSet outputs, ChooseOutputs(spec, inputs));
  NORMD_RETURN_IF_ERROR(CheckOutputType(spec, spec.inputs[kX]->dtype, outputs));
  return (inputs | outputs).bits();
}

absl::Status CheckWorkspace(const void* workspace, size_t bytes) {
  if (bytes == 0 || (workspace != nullptr && reinterpret_cast<uintptr_t>(workspace) % 16 == 0)) {
    return absl::OkStatus();
  }
  return Invalid("the workspace is missing or misaligned; expected ", bytes,
                 " bytes at a multiple of 16");
}

}  // namespace normd::internal
