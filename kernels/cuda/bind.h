#ifndef KERNELS_CUDA_BIND_H_
#define KERNELS_CUDA_BIND_H_

#include "kernels/cuda/operation.h"
#include "kernels/cuda/plan/launches.h"

namespace normd::internal {

// The arguments that every family shares. `program` must have been bound to its buffers.
Operation BindOperation(const Program& program, const WalkLaunch& launch, void* parameter_sums);

}  // namespace normd::internal

#endif  // KERNELS_CUDA_BIND_H_
