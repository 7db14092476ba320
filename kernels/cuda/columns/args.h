// The arguments of the columns kernels.

#ifndef KERNELS_CUDA_COLUMNS_ARGS_H_
#define KERNELS_CUDA_COLUMNS_ARGS_H_

#include "kernels/cuda/operation.h"

namespace normd::internal {

// The names are those of ColumnsTiling and Columns.
struct ColumnsArgs {
  Divisor tiles_per_outer, threads_per_row, rows_per_step;
  int32_t tiles;
  int32_t width;
  int32_t depth;
  int32_t inner;
  int32_t steps;
  int32_t longer_rows;  // The first so many rows of threads have all steps, and the rest one less.
  int64_t step_pitch;   // In elements.
  // The logarithms of the lanes that share the merge of a position's sums, and of a parameter's.
  int32_t position_shift, parameter_shift;
  ColumnsShared shared;

  Operation op;
};

}  // namespace normd::internal

#endif  // KERNELS_CUDA_COLUMNS_ARGS_H_
