// The arguments of the rows kernels.

#ifndef KERNELS_CUDA_ROWS_ARGS_H_
#define KERNELS_CUDA_ROWS_ARGS_H_

#include "kernels/cuda/operation.h"

namespace normd::internal {

// The names are those of RowsTiling.
struct RowsArgs {
  Divisor splits, threads_per_row;
  int32_t sets;
  int32_t rows_per_set;
  int32_t width;
  int32_t rows_per_step;
  int32_t packets_per_thread;
  int32_t stages;
  int64_t step_pitch;  // In elements.
  // The logarithms of the lanes that share a row's merge within a warp, and across warps.
  int32_t lane_shift, warp_shift;
  int32_t scratch;

  Operation op;
};

// These give null for a kernel that is not built.
const void* RowsForwardKernel(Types types, int elements_per_thread, bool plain);
const void* RowsBackwardKernel(Types types, int elements_per_thread, bool plain, bool sums_columns);
const void* ColumnSumKernel(Types types);

}  // namespace normd::internal

#endif  // KERNELS_CUDA_ROWS_ARGS_H_
