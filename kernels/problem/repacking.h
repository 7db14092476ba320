// Makes a problem fit a tuned layout, by reordering its axes and copying some of its operands
// through the workspace.

#ifndef KERNELS_PROBLEM_REPACKING_H_
#define KERNELS_PROBLEM_REPACKING_H_

#include <cstddef>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "normd/kernels/form.h"

namespace normd::internal {

// Moves an input into the workspace before the tuned path runs, or an output out of it afterwards.
struct Copy {
  struct Axis {
    int64_t extent;
    // Strides, in elements.
    int64_t from;
    int64_t to;
  };

  Operand operand;
  size_t offset;  // Of the packed tensor in the workspace.
  int element_bytes;
  // Innermost first, in the order of the packed tensor. There is at least one.
  absl::InlinedVector<Axis, kMaxAxes> axes;

  int64_t elements() const;
  // Whether several elements go to one place, and so are added up. Only float32 gradients can.
  bool sums() const;
};

struct Repacking {
  // The problem as the tuned path sees it.
  Form form;
  std::vector<Copy> copies;
  size_t bytes = 0;  // The copies take this much at the start of the workspace.
};

// The same buffers, except that each copied operand lies in the workspace.
Buffers Redirect(Buffers buffers, const std::vector<Copy>& copies, void* workspace);

// The ways in which `form` can be made to fit a layout, within its limit on repacked bytes. They
// depend on the form alone. Rows that start at a multiple of `row_alignment` may stay where they
// are.
std::vector<Repacking> ListRepackings(const Form& form, int row_alignment);

}  // namespace normd::internal

#endif  // KERNELS_PROBLEM_REPACKING_H_
