#ifndef KERNELS_CUDA_LAUNCH_H_
#define KERNELS_CUDA_LAUNCH_H_

#include <cuda_runtime_api.h>

#include "absl/status/status.h"
#include "kernels/cuda/plan/schedule.h"
#include "normd/kernels/cuda_status.h"

namespace normd::internal {

// Enqueues a schedule's launches. The buffers and workspace are not checked.
absl::Status Enqueue(const Schedule& schedule, const Buffers& buffers, void* workspace,
                     cudaStream_t stream);

}  // namespace normd::internal

#endif  // KERNELS_CUDA_LAUNCH_H_
