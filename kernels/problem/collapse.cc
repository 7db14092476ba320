#include "kernels/problem/collapse.h"

namespace normd::internal {
namespace {

bool CanMerge(const Axis& outer, const Axis& inner) {
  if (outer.reduced != inner.reduced || outer.extent == 0 || inner.extent == 0) return false;
  const auto steps_over = [&](int operand) {
    return outer.stride[operand] == inner.stride[operand] * inner.extent;
  };
  return steps_over(kPosition) && std::ranges::all_of(AllOperands(), steps_over);
}

}  // namespace

void MergeAxes(Form& form) {
  const Axis* const end = form.axes + form.rank;
  form.rank = 0;
  for (const Axis* axis = form.axes; axis != end; ++axis) {
    if (axis->extent == 1) continue;
    Axis merged = *axis;
    if (form.rank > 0 && CanMerge(form.axes[form.rank - 1], merged))
      merged.extent *= form.axes[--form.rank].extent;
    form.axes[form.rank++] = merged;
  }
  form.statistics = form.count = 1;
  form.settings.uniform_scale = !form.settings.shares_scaled_sums;
  for (int i = form.rank; i-- > 0;) {
    Axis& axis = form.axes[i];
    axis.stride[kStatisticId] = axis.reduced ? 0 : form.statistics;
    (axis.reduced ? form.count : form.statistics) *= axis.extent;
    if (axis.reduced && axis.stride[kScale] != 0) form.settings.uniform_scale = false;
  }
}

}  // namespace normd::internal
