// Brings a form's axes into their simplest order.

#ifndef KERNELS_PROBLEM_COLLAPSE_H_
#define KERNELS_PROBLEM_COLLAPSE_H_

#include <algorithm>

#include "normd/kernels/form.h"

namespace normd::internal {

// Sorts the axes so that `outside(a, b)` puts a first. This is an insertion sort, which is stable
// and, unlike std::stable_sort, never allocates.
template <typename Outside>
void SortAxes(Form& form, const Outside& outside) {
  for (Axis* axis = form.axes; axis != form.axes + form.rank; ++axis)
    std::rotate(std::upper_bound(form.axes, axis, *axis, outside), axis, axis + 1);
}

// Drops axes of extent 1, merges neighbours where every operand allows it, and numbers the
// statistics in the order of what is left.
void MergeAxes(Form& form);

}  // namespace normd::internal

#endif  // KERNELS_PROBLEM_COLLAPSE_H_
