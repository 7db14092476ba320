#ifndef KERNELS_PLAN_COST_H_
#define KERNELS_PLAN_COST_H_

#include "kernels/plan/candidates.h"

namespace normd::internal {

// The predicted time of `task` under `tiling`, in microseconds.
double Cost(const Task& task, const Tiling& tiling, const cuda::DeviceInfo& device);

}  // namespace normd::internal

#endif  // KERNELS_PLAN_COST_H_
