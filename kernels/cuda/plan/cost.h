// The planner's model of time: a weighted sum of terms that follow from a tiling's sizes and the
// device's properties.

#ifndef KERNELS_CUDA_PLAN_COST_H_
#define KERNELS_CUDA_PLAN_COST_H_

#include "kernels/cuda/plan/cost_terms.h"
#include "kernels/cuda/plan/tiling.h"
#include "kernels/problem/repacking.h"

namespace normd::internal {

// Each kernel and pass has its own weights, under a name.
struct CostModel {
  const char* name;
  const CostTerms& weights;
};

CostModel ModelOf(const Task& task, const Tiling& tiling);

CostTerms TermsOf(const Task& task, const Tiling& tiling, const cuda::DeviceInfo& device);

// This is roughly microseconds on the device, and is only meant to rank the ways to run one
// problem.
double Cost(const Task& task, const Tiling& tiling, const cuda::DeviceInfo& device);
double CopyCost(const Copy& copy, const cuda::DeviceInfo& device);
// For a launch that has no model of its own, and reads and writes `bytes` in all.
double PassCost(int64_t bytes, const cuda::DeviceInfo& device);

// A problem that fits a layout as it is, and costs less than this, is not worth planning another
// way.
double CostWorthRepacking(const Form& form, const cuda::DeviceInfo& device);

}  // namespace normd::internal

#endif  // KERNELS_CUDA_PLAN_COST_H_
