// Turns a chosen tiling into the launches that run it.

#ifndef KERNELS_CUDA_PLAN_SEQUENCE_H_
#define KERNELS_CUDA_PLAN_SEQUENCE_H_

#include "kernels/cuda/plan/schedule.h"

namespace normd::internal {

// `statistics` is the tiling of StatisticsTask, for a backward pass that has to find them again.
Schedule Sequence(const Task& task, const Tiling& tiling, const std::optional<Tiling>& statistics,
                  const cuda::DeviceInfo& device);

// The workspace in which blocks leave their shares of dscale and dbias.
size_t ParameterSumBytes(const Task& task, const Tiling& tiling);

}  // namespace normd::internal

#endif  // KERNELS_CUDA_PLAN_SEQUENCE_H_
