#ifndef KERNELS_PYTHON_HELD_PLAN_H_
#define KERNELS_PYTHON_HELD_PLAN_H_

#include <memory>
#include <optional>
#include <vector>

#include "kernels/c/device_plan.h"

namespace normd::python {

// What a plan's capsule holds.
struct HeldPlan {
  static constexpr const char* kCapsuleName = "normd.plan";

  // A call with another momentum replaces this, while other threads may still be running it.
  std::shared_ptr<const internal::DevicePlan> plan;
  // For each array of a call, the input that it is, if it is one.
  std::vector<std::optional<Operand>> inputs;
  std::vector<Operand> outputs;
};

}  // namespace normd::python

#endif  // KERNELS_PYTHON_HELD_PLAN_H_
