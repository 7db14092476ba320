// The GPU planner: a pure function from a problem and a device's properties to
// the launches that solve it.

#ifndef KERNELS_CUDA_PLAN_SCHEDULE_H_
#define KERNELS_CUDA_PLAN_SCHEDULE_H_

#include <cstddef>
#include <optional>
#include <string>

#include "kernels/cuda/plan/candidates.h"
#include "kernels/general/program.h"

namespace normd::internal {

inline constexpr int kSmallThreads = 512;

struct Schedule {
  cuda::Tier tier;
  bool dependent_launch;
  // The general tiers' steps, or the ones that the tuned path borrows.
  Program program;
  // Backward without saved statistics: the launch that finds them again.
  std::optional<Tiling> statistics;
  // The tuned launch, which the split tier runs once to reduce and once more
  // to apply.
  Tiling tiling;
  bool reduces;
  bool applies;
  // Whether a second kernel has to add up dscale and dbias across blocks.
  bool sums_parameters;

  // Byte offsets into the workspace, which starts with the program's.
  size_t exchange;
  size_t parameter_sums;
  size_t workspace_bytes;

  bool tuned() const { return tier < cuda::Tier::kGeneral; }
};

// Empty only if `tier` is set and cannot run this problem on this device.
std::optional<Schedule> MakeSchedule(const Form& form, const cuda::DeviceInfo& device,
                                     std::optional<cuda::Tier> tier);

// The two halves of MakeSchedule's tuned path, so that tests and the tuner can
// run tilings that the planner would not choose.
std::optional<Task> FindTask(const Form& form);
std::optional<Schedule> MakeSchedule(const Task& task, const Tiling& tiling,
                                     const cuda::DeviceInfo& device);

std::string Describe(const Schedule& schedule);

}  // namespace normd::internal

#endif  // KERNELS_CUDA_PLAN_SCHEDULE_H_
