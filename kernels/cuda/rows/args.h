// The arguments of the rows kernels.

#ifndef KERNELS_CUDA_ROWS_ARGS_H_
#define KERNELS_CUDA_ROWS_ARGS_H_

#include "kernels/cuda/operation.h"

namespace normd::internal {

// A tensor's strides on the kept axes, in elements.
struct RowStrides {
  int64_t kept[kMaxKeptAxes];
};

// The names are those of RowsTiling and Rows.
struct RowsArgs {
  Divisor threads_per_row, rows_per_step;
  int32_t width;
  int32_t pitch;
  int32_t packets_per_thread;
  int32_t rows;  // Of all sets.
  // The logarithms of the lanes that share a row's merge within a warp, across warps and across
  // the blocks of a cluster.
  int32_t lane_shift, warp_shift, part_shift;

  // The direct kernel needs none of this group.
  Divisor parts, splits;
  int32_t sets;
  int32_t rows_per_set;
  int32_t stages;
  RowsShared shared;

  Operation op;
  RowStrides strides[kNumFullOperands];  // These count only under kStrided.
};

// It gives null for a kernel that is not built.
const void* ColumnSumKernel(Types types);

}  // namespace normd::internal

#endif  // KERNELS_CUDA_ROWS_ARGS_H_
