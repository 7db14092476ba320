// The GPU planner: a pure function from a problem and a device's properties to the launches that
// solve it.

#ifndef KERNELS_CUDA_PLAN_SCHEDULE_H_
#define KERNELS_CUDA_PLAN_SCHEDULE_H_

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "kernels/cuda/plan/launches.h"
#include "kernels/problem/repacking.h"

namespace normd::internal {

inline constexpr int kSmallThreads = 512;

struct Schedule {
  cuda::Tier tier;
  bool dependent_launch;
  // The general tiers' steps, or the ones that the tuned path borrows.
  Program program;
  std::optional<Tiling> tiling;  // Empty on the general tiers.
  std::vector<Launch> launches;

  // The operands that the tuned path finds in the workspace, and not in the caller's buffers.
  std::vector<Copy> copies;

  // The workspace holds the copies and then, from here, the program's memory.
  size_t program_offset;
  // The kernel family's own memory, and then the parameter sums, count from program_offset.
  size_t family_memory;
  size_t parameter_sums;

  size_t workspace_bytes;
};

// Empty only if `tier` is set and cannot run this problem on this device.
std::optional<Schedule> MakeSchedule(const Form& form, cuda::DeviceInfo device,
                                     std::optional<cuda::Tier> tier,
                                     cuda::PlanOptions options = {});

// Lets tests and the tuner run a tiling that the planner would not choose.
std::optional<Schedule> MakeSchedule(const Task& task, const Tiling& tiling,
                                     const cuda::DeviceInfo& device);

std::string Describe(const Schedule& schedule);

}  // namespace normd::internal

#endif  // KERNELS_CUDA_PLAN_SCHEDULE_H_
