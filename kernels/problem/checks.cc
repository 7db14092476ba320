#include "kernels/problem/checks.h"

#include <cmath>

#include "normd/kernels/status.h"

namespace normd::internal {
namespace {

template <typename... Operands>
constexpr uint32_t Bits(Operands... operands) {
  return ((1U << operands) | ...);
}

constexpr uint32_t kRunningIn = Bits(kRunningMean, kRunningVariance);
constexpr uint32_t kSavedIn = Bits(kSavedMean, kSavedInvVariance);
constexpr uint32_t kGlobalIn = Bits(kGlobalMoments, kGlobalSums);
constexpr uint32_t kAffineIn = Bits(kScale, kBias, kResidual);

bool KeepsRunningStatistics(Kind kind) {
  return kind == Kind::kBatch || kind == Kind::kBatchPerActivation || kind == Kind::kInstance;
}

uint32_t InputsOf(Pass pass) {
  switch (pass) {
    case Pass::kForward:
      return Bits(kX, kGlobalMoments) | kAffineIn | kRunningIn;
    case Pass::kBackward:
      return Bits(kX, kDy) | kAffineIn | kRunningIn | kSavedIn | kGlobalIn;
    case Pass::kMoments:
      return Bits(kX);
    default:
      return Bits(kX, kDy, kGlobalMoments) | kAffineIn | kSavedIn;
  }
}

uint32_t InputsOf(Kind kind) {
  uint32_t inputs = Bits(kX, kDy) | kAffineIn | kSavedIn;
  if (kind == Kind::kRms) inputs &= ~Bits(kSavedMean);
  if (kind == Kind::kBatch) inputs |= kGlobalIn;
  if (KeepsRunningStatistics(kind)) inputs |= kRunningIn;
  return inputs;
}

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

absl::Status CheckPair(uint32_t sent, Operand a, Operand b) {
  const uint32_t held = sent & Bits(a, b);
  if (held == 0 || held == Bits(a, b)) return absl::OkStatus();
  const bool has_a = held == Bits(a);
  return Invalid(Name(has_a ? b : a), " is missing; expected it beside ", Name(has_a ? a : b));
}

absl::Status CheckStatistics(const ProblemSpec& spec, uint32_t sent) {
  NORMD_RETURN_IF_ERROR(CheckPair(sent, kRunningMean, kRunningVariance));
  if (spec.norm.kind != Kind::kRms) {
    NORMD_RETURN_IF_ERROR(CheckPair(sent, kSavedMean, kSavedInvVariance));
  }
  if ((sent & kRunningIn) != 0 && (sent & kSavedIn) != 0) {
    return Invalid(
        "saved_mean and running_mean were both sent; expected the saved pair or the running pair");
  }
  if ((sent & kRunningIn) != 0 && !spec.norm.mode) {
    return Invalid(
        "norm.mode is unset but running statistics were sent; expected MODE_TRAINING to update "
        "them, or "
        "MODE_INFERENCE to normalize with them");
  }
  const bool shard = spec.pass == Pass::kMoments || spec.pass == Pass::kGradientSums;
  if (!shard && (sent & kGlobalIn) == 0) return absl::OkStatus();

  if (spec.norm.kind != Kind::kBatch) {
    return Invalid("norm.kind is ", Name(spec.norm.kind), "; only batch norm can be synchronized");
  }
  if (spec.norm.mode == Mode::kInference) {
    return Invalid("norm.mode is MODE_INFERENCE; synchronized batch norm needs MODE_TRAINING");
  }
  if ((sent & Bits(kDy)) != 0 && (sent & (kSavedIn | Bits(kGlobalMoments))) == 0) {
    return Invalid(
        "saved_mean is missing; synchronized gradients need the saved pair, or all ranks' moments");
  }
  if (spec.pass == Pass::kBackward && (sent & Bits(kGlobalSums)) == 0) {
    return Invalid("gradient_sums is missing; expected all ranks' sums beside moments");
  }
  return absl::OkStatus();
}

absl::StatusOr<uint32_t> CheckInputs(const ProblemSpec& spec) {
  uint32_t sent = 0;
  for (int i = 0; i < kNumInputs; ++i) {
    const auto operand = static_cast<Operand>(i);
    const auto& input = spec.inputs[i];
    const bool used = (InputsOf(spec.pass) & Bits(operand)) != 0;
    if (!input) {
      if (used && operand <= kDy) return Invalid(Name(operand), " is missing; expected a tensor");
      continue;
    }
    if (!used) {
      return Invalid(Name(operand), " was sent; ", Name(spec.pass), " does not use it");
    }
    if ((InputsOf(spec.norm.kind) & Bits(operand)) == 0) {
      return Invalid(Name(operand), " was sent; ", Name(spec.norm.kind), " norm does not use it");
    }
    if (input->dtype == DType::kInt8 && operand != kX) {
      return Invalid(Name(operand), ".dtype is int8; expected a float type");
    }
    if (input->dtype == DType::kInt8 && (InputsOf(spec.pass) & Bits(kDy)) != 0) {
      return Invalid("x.dtype is int8, which is forward only; ", Name(spec.pass),
                     " needs a float type");
    }
    NORMD_RETURN_IF_ERROR(input->Validate(Name(operand)));
    sent |= Bits(operand);
  }
  NORMD_RETURN_IF_ERROR(CheckStatistics(spec, sent));
  return sent;
}

absl::StatusOr<uint32_t> ChooseOutputs(const ProblemSpec& spec, uint32_t sent) {
  uint32_t possible = Bits(kShardOut);
  uint32_t usual = possible;
  if (spec.pass == Pass::kForward) {
    possible = Bits(kY, kSavedInvVarianceOut);
    if (spec.norm.kind != Kind::kRms) possible |= Bits(kSavedMeanOut);
    if ((sent & kRunningIn) != 0 && spec.norm.mode == Mode::kTraining) {
      possible |= Bits(kRunningMeanOut, kRunningVarianceOut);
    }
    usual = possible;
  } else if (spec.pass == Pass::kBackward) {
    possible = Bits(kDx, kDscale, kDbias, kDresidual);
    usual = Bits(kDx);
    if ((sent & Bits(kScale)) != 0) usual |= Bits(kDscale);
    if ((sent & Bits(kBias)) != 0) usual |= Bits(kDbias);
    if ((sent & Bits(kResidual)) != 0) usual |= Bits(kDresidual);
  }
  uint32_t wanted = 0;
  for (const Operand output : spec.outputs) {
    if ((possible & Bits(output)) != 0) {
      wanted |= Bits(output);
      continue;
    }
    std::string names;
    for (int i = kNumInputs; i < kNumOperands; ++i) {
      if ((possible >> i & 1U) == 0) continue;
      absl::StrAppend(&names, names.empty() ? "" : ", ", Name(static_cast<Operand>(i)));
    }
    return Invalid("outputs lists ", Name(output), "; this call can give only ", names);
  }
  return wanted == 0 ? usual : wanted;
}

absl::Status CheckOutputType(const ProblemSpec& spec, DType x_dtype, uint32_t outputs) {
  const DType dtype = spec.norm.output_dtype.value_or(x_dtype);
  const auto& scale = spec.norm.output_quant_scale;
  if (dtype != DType::kInt8) {
    if (!scale) return absl::OkStatus();
    return Invalid("norm.output_quant_scale is ", *scale,
                   "; expected none, because the output type is ", Name(dtype));
  }
  if (spec.pass == Pass::kBackward) {
    return Invalid("norm.output_dtype is int8, which is forward only; Backward needs a float type");
  }
  if (!scale && (outputs & Bits(kY)) != 0) {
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
  NORMD_ASSIGN_OR_RETURN(const uint32_t inputs, CheckInputs(spec));
  NORMD_ASSIGN_OR_RETURN(const uint32_t outputs, ChooseOutputs(spec, inputs));
  NORMD_RETURN_IF_ERROR(CheckOutputType(spec, spec.inputs[kX]->dtype, outputs));
  return inputs | outputs;
}

absl::Status CheckWorkspace(const void* workspace, size_t bytes) {
  if (bytes == 0 || (workspace != nullptr && reinterpret_cast<uintptr_t>(workspace) % 16 == 0)) {
    return absl::OkStatus();
  }
  return Invalid("the workspace is missing or misaligned; expected ", bytes,
                 " bytes at a multiple of 16");
}

}  // namespace normd::internal
