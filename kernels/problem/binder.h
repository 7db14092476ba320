#ifndef KERNELS_PROBLEM_BINDER_H_
#define KERNELS_PROBLEM_BINDER_H_

#include <array>

#include "absl/status/status.h"
#include "normd/kernels/problem.h"

namespace normd::internal {

// Lines every operand up with the axes of x. This is the only place that knows
// how the kinds differ: afterwards there are just axes, reduced or kept, with a
// stride for each operand.
//
// `spec` must have passed CheckFields, whose result is in form.present. Fills
// `specs`, and leaves form.axes in the caller's order, not yet collapsed.
absl::Status BindOperands(const ProblemSpec& spec, std::array<TensorSpec, kNumOperands>& specs,
                          Form& form);

}  // namespace normd::internal

#endif  // KERNELS_PROBLEM_BINDER_H_
