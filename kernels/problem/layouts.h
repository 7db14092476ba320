// The arrangements of memory that the tuned paths can walk, on either processor.

#ifndef KERNELS_PROBLEM_LAYOUTS_H_
#define KERNELS_PROBLEM_LAYOUTS_H_

#include <cstdint>
#include <optional>

#include "kernels/op/operands.h"
#include "normd/kernels/form.h"

namespace normd::internal {

inline constexpr int kMaxKeptAxes = 3;

// The axes of the form along which parameters and statistics can vary; -1 is no axis.
struct SmallAxes {
  int kept[kMaxKeptAxes] = {-1, -1, -1};  // Outermost first.
  int depth = -1;                         // The reduced one.
};

// x and every tensor of its shape are one packed array
//
//     [outer][rows][groups][depth][length]
//
// with a statistic for each (outer, group). Parameters never vary along rows or length. A channel
// is one (group, depth) pair.
//
//                        outer  rows  groups  depth  length
//   batch, NCHW            .     N      C       .      HW
//   batch, NHWC            .    NHW     C       .      .
//   group, NCHW            .     .     N*G     C/G     HW
//   group, NHWC            N     HW     G      C/G     .
struct Dense {
  int64_t outer = 1;
  int64_t rows = 1;
  int64_t groups = 1;
  int64_t depth = 1;
  int64_t length = 1;
  SmallAxes axes;
  // The addend and its gradient vary only as parameters do, and are handled like them.
  bool small_addend = false;
  // Under kLengths the samples lie one after another, and each has this many lines. A line is a run
  // of all of one channel's positions or, if `length` is 1, a row of one position's channels.
  int64_t lines_per_sample = 0;

  int64_t channels() const { return groups * depth; }
};

// Every statistic is one row of `width` neighbouring elements, as in layer norm over the last axis.
// The rows of a set share their parameters.
struct Rows {
  int64_t sets;
  int64_t rows_per_set;
  int64_t width;
  // Whether any tensor has its rows apart, or in an order of its own.
  bool gapped;
  // Every row of every tensor starts at a multiple of this many elements.
  int64_t alignment;
  SmallAxes axes;
};

// The tensors are one packed array [outer][depth][inner], with a statistic for each (outer, inner)
// and parameters along depth, as in layer norm over the C of NCHW.
struct Columns {
  int64_t outer;
  int64_t depth;
  int64_t inner;
  SmallAxes axes;
};

// A form may fit several layouts, or none.
struct Layouts {
  std::optional<Dense> dense;
  std::optional<Rows> rows;
  std::optional<Columns> columns;

  bool any() const { return dense || rows || columns; }
};

Layouts FindLayouts(const Form& form);

// Whether float32 arithmetic can meet the error bound, as every tuned path needs.
bool SuitsFloat32(const Form& form);

// The tensors that the problem reads or writes for each element of x, unless its addend is small.
OperandSet MovedTensors(const Form& form);

// Under ReLU the gradient is dy or 0, so dresidual holds it exactly if it has the type of dy. A
// second pass can then read dresidual in place of dy and the residual.
bool DresidualHoldsGradient(const Form& form);

bool VariesParameters(const Axis& axis);

// These take -1 for an axis that is not there.
inline int64_t ExtentOf(const Form& form, int axis) {
  return axis < 0 ? 1 : form.axes[axis].extent;
}
inline int64_t StrideOn(const Form& form, int axis, int operand) {
  return axis < 0 ? 0 : form.axes[axis].stride[operand];
}

}  // namespace normd::internal

#endif  // KERNELS_PROBLEM_LAYOUTS_H_
