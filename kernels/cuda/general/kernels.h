// The entry points of the general path.

#ifndef KERNELS_CUDA_GENERAL_KERNELS_H_
#define KERNELS_CUDA_GENERAL_KERNELS_H_

namespace normd::internal {

const void* StepKernel();        // Takes a Program and a Step.
const void* SmallKernel();       // Takes a Program.
const void* SmallTableKernel();  // Takes an array of Programs, and has a block for each.

}  // namespace normd::internal

#endif  // KERNELS_CUDA_GENERAL_KERNELS_H_
