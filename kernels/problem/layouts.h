#ifndef KERNELS_PROBLEM_LAYOUTS_H_
#define KERNELS_PROBLEM_LAYOUTS_H_

#include <cstdint>
#include <optional>

#include "normd/kernels/form.h"

namespace normd::internal {

inline constexpr int kMaxKeptAxes = 3;

// A problem that the tuned paths can take: x and every tensor of its shape are
// one packed array
//
//     [outer][rows][groups][depth][length]
//
// with a statistic for each (outer, group). Parameters never vary along rows
// or length. A "channel" is one (group, depth) pair.
//
//                        outer  rows  groups  depth  length
//   batch, NCHW            .     N      C       .      HW
//   batch, NHWC            .    NHW     C       .      .
//   group, NCHW            .     .     N*G     C/G     HW
//   group, NHWC            N     HW     G      C/G     .
//   layer                  .     .    tokens  hidden   .
struct Dense {
  int64_t outer = 1;
  int64_t rows = 1;
  int64_t groups = 1;
  int64_t depth = 1;
  int64_t length = 1;
  // Indices into the form's axes, outermost first; -1 for none.
  int kept_axes[kMaxKeptAxes] = {-1, -1, -1};
  int depth_axis = -1;

  int64_t channels() const { return groups * depth; }
};

// These take -1 for an axis that is not there.
inline int64_t ExtentOf(const Form& form, int axis) {
  return axis < 0 ? 1 : form.axes[axis].extent;
}
inline int64_t StrideOn(const Form& form, int axis, int operand) {
  return axis < 0 ? 0 : form.axes[axis].stride[operand];
}

std::optional<Dense> FindDense(const Form& form);

// How many consecutive statistics share all their parameters.
int64_t StatisticsPerParameterSet(const Form& form, const Dense& dense);

}  // namespace normd::internal

#endif  // KERNELS_PROBLEM_LAYOUTS_H_
