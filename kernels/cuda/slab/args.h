// The arguments of the slab kernel.

#ifndef KERNELS_CUDA_SLAB_ARGS_H_
#define KERNELS_CUDA_SLAB_ARGS_H_

#include "kernels/cuda/operation.h"

namespace normd::internal {

// The names are those of SlabTiling and Dense. Pitches count elements.
struct SlabArgs {
  Divisor writers, groups, threads_per_row, rows_per_step;
  int32_t rows;
  int32_t depth;
  int64_t row_pitch;
  int64_t step_pitch;
  int32_t table;
  int32_t partials;

  Operation op;
};

}  // namespace normd::internal

#endif  // KERNELS_CUDA_SLAB_ARGS_H_
