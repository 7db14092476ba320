#include "normd/kernels/problem.h"

#include <algorithm>
#include <numeric>

#include "kernels/problem/binder.h"
#include "kernels/problem/checks.h"
#include "kernels/problem/collapse.h"
#include "normd/kernels/status.h"

namespace normd {
namespace {

using internal::Axis;
using internal::Form;
using internal::Source;

// A broadcast x can be far larger once it is packed, so repacking has a limit even by default.
int64_t DefaultRepackLimit(const Problem& problem) { return 8 * problem.bytes() + (64 << 20); }

bool HasShards(const Form& form) {
  return form.has(kShardOut) || form.has(kGlobalMoments) || form.has(kGlobalSums);
}

void Configure(const ProblemSpec& spec, const TensorSpec& x, Form& form) {
  const Descriptor& norm = spec.norm;
  const bool inference = norm.mode == Mode::kInference;
  internal::Settings& settings = form.settings;
  settings.epsilon = norm.epsilon;
  settings.momentum = norm.momentum;
  settings.alpha = norm.activation_alpha.value_or(0.01);
  settings.scale_offset = norm.scale_offset;
  settings.x_quant_scale = x.dtype == DType::kInt8 ? x.quant_scale : 1;
  settings.out_quant_scale = norm.output_quant_scale.value_or(1);
  settings.pass = spec.pass;
  settings.activation = norm.activation;
  settings.centered = norm.kind != Kind::kRms;
  settings.shares_scaled_sums = norm.kind == Kind::kGroup && HasShards(form);
  settings.biased_running_variance = norm.biased_running_variance;
  if (form.has(kSavedInvVariance)) {
    settings.source = Source::kSaved;
  } else if (form.has(kGlobalMoments)) {
    settings.source = Source::kGlobal;
  } else {
    settings.source = inference && form.has(kRunningMean) ? Source::kRunning : Source::kData;
  }
  const bool may_freeze =
      norm.kind != Kind::kGroup && norm.kind != Kind::kLayer && norm.kind != Kind::kRms;
  settings.frozen = inference && may_freeze && settings.source != Source::kData;
  settings.averages_running =
      settings.averages_running && (form.has(kRunningMeanOut) || form.has(kRunningVarianceOut));
}

// Both tensors serve only to find the activation's slope, so no walk has to tell them apart.
void PutYInPlaceOfResidual(Form& form) {
  form.settings.slope_from_y = true;
  form.present ^= 1U << kSavedY | 1U << kResidual;
  form.dtype[kResidual] = form.dtype[kSavedY];
  for (Axis& axis : form.axes) std::swap(axis.stride[kResidual], axis.stride[kSavedY]);
}

}  // namespace

absl::StatusOr<Problem> Problem::Create(const ProblemSpec& spec) {
  Problem problem;
  problem.kind_ = spec.norm.kind;
  NORMD_ASSIGN_OR_RETURN(problem.form_.present, internal::CheckFields(spec));
  NORMD_RETURN_IF_ERROR(internal::BindOperands(spec, problem.specs_, problem.form_));
  Configure(spec, problem.specs_[kX], problem.form_);
  if (HasShards(problem.form_))
    problem.shard_extents_ = ShardExtents::Of(spec.norm, problem.specs_[kX].shape);
  problem.present_ = problem.form_.present;
  if (problem.has(kSavedY)) PutYInPlaceOfResidual(problem.form_);
  // One memory layout has one form, however the caller described it.
  internal::SortAxes(problem.form_,
                     [](const Axis& a, const Axis& b) { return a.stride[kX] > b.stride[kX]; });
  internal::MergeAxes(problem.form_);
  problem.form_.most_repacked_bytes = DefaultRepackLimit(problem);
  return problem;
}

int64_t Problem::bytes() const {
  int64_t total = 0;
  for (const Operand operand : AllOperands()) total += has(operand) ? specs_[operand].Bytes() : 0;
  return total;
}

Problem Problem::WithRepackLimit(int64_t bytes) const {
  Problem limited = *this;
  limited.form_.most_repacked_bytes = std::clamp<int64_t>(bytes, 0, form_.most_repacked_bytes);
  return limited;
}

Problem Problem::WithMomentum(double momentum) const {
  Problem changed = *this;
  changed.form_.settings.momentum = momentum;
  return changed;
}

absl::Status Problem::CheckLengths(std::span<const int64_t> lengths) const {
  for (size_t i = 0; i < lengths.size(); ++i) {
    if (form_.padding.Allows(lengths[i])) continue;
    return Invalid("lengths[", i, "] is ", lengths[i], "; expected 0 to ", form_.padding.extent,
                   ", the extent of the first spatial axis of x");
  }
  return absl::OkStatus();
}

absl::Status Problem::CheckValues(const Buffers& buffers) const {
  int64_t own = form_.count;
  if (has(kLengths) && buffers[kLengths] != nullptr) {
    const std::span lengths(static_cast<const int64_t*>(buffers[kLengths]),
                            specs_[kLengths].Elements());
    NORMD_RETURN_IF_ERROR(CheckLengths(lengths));
    own = std::reduce(lengths.begin(), lengths.end()) * form_.padding.count_per_step;
  }
  for (const Operand operand : {kGlobalMoments, kGlobalSums}) {
    if (!has(operand) || buffers[operand] == nullptr || elements() == 0) continue;
    const double count = static_cast<const Partial*>(buffers[operand])->count;
    if (count >= static_cast<double>(own)) continue;
    return Invalid(Name(operand), " counts ", count,
                   " elements for each statistic, and x alone has ", own,
                   "; expected every rank, this one too");
  }
  return absl::OkStatus();
}

absl::Status Problem::CheckBuffers(const Buffers& buffers) const {
  for (const Operand operand : AllOperands()) {
    if (!has(operand) || specs_[operand].Elements() == 0) continue;
    const auto address = reinterpret_cast<uintptr_t>(buffers[operand]);
    const int size = SizeOf(specs_[operand].dtype);
    if (address == 0 || address % size != 0) {
      return Invalid("the ", IsInput(operand) ? "input " : "output ", Name(operand), " has ",
                     address == 0 ? "no" : "a misaligned",
                     " buffer; expected an address that is a multiple of ", size);
    }
  }
  return absl::OkStatus();
}

}  // namespace normd
