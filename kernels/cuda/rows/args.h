// The arguments of the rows kernels.

#ifndef KERNELS_CUDA_ROWS_ARGS_H_
#define KERNELS_CUDA_ROWS_ARGS_H_

#include "kernels/cuda/operation.h"

namespace normd::internal {

// How much a rows kernel leaves out. Its time follows the length of its loop, and all four give
// the same bits.
enum class RowsCode : uint8_t {
  kAny,
  kPlain,  // There are no edges and no misaligned addresses.
  // Besides, one launch does it all, the statistics are packed float32, and the only large tensors
  // are x, dy and the output.
  kUsual,
  // This is kUsual with a transformer's skip: an addend and perhaps the sum, or backward dsum.
  kSkip,
};
inline constexpr RowsCode kRowsCodes[] = {RowsCode::kAny, RowsCode::kPlain, RowsCode::kUsual,
                                          RowsCode::kSkip};

NORMD_HOST_DEVICE constexpr bool IsUsual(RowsCode code) {
  return code == RowsCode::kUsual || code == RowsCode::kSkip;
}

// A tensor's strides on the kept axes, in elements.
struct RowStrides {
  int64_t kept[kMaxKeptAxes];
};

// The names are those of RowsTiling and Rows.
struct RowsArgs {
  Divisor threads_per_row;
  int32_t width;
  int32_t rows_per_step;
  int32_t packets_per_thread;
  int32_t rows;  // Of all sets.
  // The logarithms of the lanes that share a row's merge within a warp, across warps and across
  // the blocks of a cluster.
  int32_t lane_shift, warp_shift, part_shift;
  bool gapped;
  RowsShared shared;

  // The direct kernel needs none of this group.
  Divisor parts, splits;
  int32_t sets;
  int32_t rows_per_set;
  int32_t stages;

  Operation op;
  // These count only if the rows are gapped.
  RowStrides x_strides, dy_strides, residual_strides, out_strides;
  RowStrides addend_strides, dsum_strides, daddend_strides;
};

// These give null for a kernel that is not built. A plain kernel also needs parameters that are
// packed, aligned and not float64.
const void* RowsForwardKernel(Types types, RowsCode code);
const void* RowsBackwardKernel(Types types, RowsCode code);
const void* DirectForwardKernel(Types types, int packets_per_thread, bool plain, bool adds);
const void* ColumnSumKernel(Types types);

}  // namespace normd::internal

#endif  // KERNELS_CUDA_ROWS_ARGS_H_
