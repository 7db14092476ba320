// The arguments of the kernel that adds up dscale and dbias.

#ifndef KERNELS_CUDA_SUM_ARGS_H_
#define KERNELS_CUDA_SUM_ARGS_H_

#include <algorithm>

#include "kernels/cuda/divisor.h"
#include "kernels/problem/layouts.h"

namespace normd::internal {

// Which terms of a dense array go into which output.
struct SumShape {
  static constexpr int kMostAxes = kMaxKeptAxes + 2;

  struct Axis {
    Divisor extent;
    int64_t stride;
    int32_t out_stride;
  };
  // Both lists start with the innermost axis.
  Axis kept[kMostAxes];
  Axis summed[kMostAxes];
  int kept_rank = 0;
  int summed_rank = 0;
  int outputs = 1;
  int terms = 1;

  // Adds the array's next axis outward. An `out_stride` of 0 sums over it.
  void AddAxis(int64_t extent, int64_t out_stride) {
    if (extent == 1) return;
    const bool keeps = out_stride != 0;
    const int64_t stride = int64_t{outputs} * terms;
    Axis* axes = keeps ? kept : summed;
    int& rank = keeps ? kept_rank : summed_rank;
    Axis& last = axes[std::max(rank - 1, 0)];
    const int64_t inner = last.extent.value;
    if (rank > 0 && last.stride * inner == stride && last.out_stride * inner == out_stride) {
      last.extent = Divisor::Of(inner * extent);
    } else {
      axes[rank++] = {Divisor::Of(extent), stride, static_cast<int32_t>(out_stride)};
    }
    (keeps ? outputs : terms) *= static_cast<int>(extent);
  }
};

struct SumArgs {
  static constexpr int kOutputsPerBlock = 8;

  SumShape shape;
  const void* sums;  // Pairs of (dbias, dscale).
  float* dscale;
  float* dbias;
};

const void* SumKernel();

}  // namespace normd::internal

#endif  // KERNELS_CUDA_SUM_ARGS_H_
