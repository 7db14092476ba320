#ifndef KERNELS_CUDA_PLAN_REPACK_TILING_H_
#define KERNELS_CUDA_PLAN_REPACK_TILING_H_

#include <optional>

#include "kernels/cuda/plan/launches.h"
#include "kernels/problem/repacking.h"

namespace normd::internal {

// The launch that makes a copy which does not sum. Empty if its tiles would be too many to count.
std::optional<RepackLaunch> PlanRepack(const Copy& copy, const cuda::DeviceInfo& device);

}  // namespace normd::internal

#endif  // KERNELS_CUDA_PLAN_REPACK_TILING_H_
