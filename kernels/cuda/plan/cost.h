// The planner's model of time: a weighted sum of terms that follow from a
// tiling's sizes and the device's properties.

#ifndef KERNELS_CUDA_PLAN_COST_H_
#define KERNELS_CUDA_PLAN_COST_H_

#include <array>

#include "kernels/cuda/plan/candidates.h"

namespace normd::internal {

inline constexpr int kNumCostTerms = 43;
using CostTerms = std::array<double, kNumCostTerms>;

CostTerms TermsOf(const Task& task, const Tiling& tiling, const cuda::DeviceInfo& device);

// Roughly microseconds on an H100, but only meant to rank one task's tilings.
double Cost(const Task& task, const Tiling& tiling, const cuda::DeviceInfo& device);

}  // namespace normd::internal

#endif  // KERNELS_CUDA_PLAN_COST_H_
