#include "normd/kernels/problem.h"

#include <algorithm>

#include "kernels/problem/binder.h"
#include "kernels/problem/checks.h"
#include "normd/kernels/status.h"

namespace normd {
namespace {

using internal::Axis;
using internal::Form;
using internal::Source;

bool CanMerge(const Axis& outer, const Axis& inner) {
  if (outer.reduced != inner.reduced || outer.extent == 0 || inner.extent == 0) return false;
  for (const Operand operand : AllOperands()) {
    if (outer.stride[operand] != inner.stride[operand] * inner.extent) return false;
  }
  return true;
}

// Puts the axes in memory order and merges neighbours, so that one memory
// layout has one form however the caller described it.
void Collapse(Form& form) {
  Axis* const begin = form.axes;
  Axis* const end =
      std::remove_if(begin, begin + form.rank, [](const Axis& axis) { return axis.extent == 1; });
  // An insertion sort: stable, and unlike std::stable_sort it never allocates.
  const auto outside = [](const Axis& a, const Axis& b) { return a.stride[kX] > b.stride[kX]; };
  for (Axis* axis = begin; axis != end; ++axis) {
    std::rotate(std::upper_bound(begin, axis, *axis, outside), axis, axis + 1);
  }
  form.rank = 0;
  for (const Axis* axis = begin; axis != end; ++axis) {
    Axis merged = *axis;
    if (form.rank > 0 && CanMerge(form.axes[form.rank - 1], merged)) {
      merged.extent *= form.axes[--form.rank].extent;
    }
    form.axes[form.rank++] = merged;
  }
  form.statistics = form.count = 1;
  form.settings.uniform_scale = true;
  for (int i = form.rank; i-- > 0;) {
    Axis& axis = form.axes[i];
    axis.stride[internal::kStatisticId] = axis.reduced ? 0 : form.statistics;
    (axis.reduced ? form.count : form.statistics) *= axis.extent;
    if (axis.reduced && axis.stride[kScale] != 0) form.settings.uniform_scale = false;
  }
}

void Configure(const ProblemSpec& spec, const TensorSpec& x, Form& form) {
  const Descriptor& norm = spec.norm;
  const bool inference = norm.mode == Mode::kInference;
  internal::Settings& settings = form.settings;
  settings.epsilon = norm.epsilon;
  settings.momentum = norm.momentum;
  settings.alpha = norm.activation_alpha.value_or(0.01);
  settings.x_quant_scale = x.dtype == DType::kInt8 ? x.quant_scale : 1;
  settings.out_quant_scale = norm.output_quant_scale.value_or(1);
  settings.pass = spec.pass;
  settings.activation = norm.activation;
  settings.centered = norm.kind != Kind::kRms;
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

}  // namespace

absl::StatusOr<Problem> Problem::Create(const ProblemSpec& spec) {
  Problem problem;
  problem.kind_ = spec.norm.kind;
  NORMD_ASSIGN_OR_RETURN(problem.form_.present, internal::CheckFields(spec));
  NORMD_RETURN_IF_ERROR(internal::BindOperands(spec, problem.specs_, problem.form_));
  Configure(spec, problem.specs_[kX], problem.form_);
  Collapse(problem.form_);
  return problem;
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
