// The arguments of the kernel that adds up the gradients of small operands.

#ifndef KERNELS_CUDA_SUM_ARGS_H_
#define KERNELS_CUDA_SUM_ARGS_H_

#include <algorithm>
#include <bit>

#include "kernels/cuda/divisor.h"
#include "normd/kernels/form.h"

namespace normd::internal {

// Which terms of a dense array go into which output.
struct SumShape {
  struct Axis {
    Divisor extent;
    int64_t stride;
    int32_t out_stride;
  };
  int kept_rank = 0;
  int summed_rank = 0;
  int outputs = 1;
  int terms = 1;
  // Both lists start with the innermost axis.
  Axis kept[kMaxAxes];
  Axis summed[kMaxAxes];

  // The threads that share the terms of one output. Each loads four terms at once.
  int sharers() const {
    if (terms <= 8 || outputs >= 1 << 16) return 1;
    // Many outputs fill the chip anyway.
    const unsigned most = outputs >= 2048 ? 32 : 128;
    return static_cast<int>(std::clamp(std::bit_ceil((terms + 3U) / 4), 4U, most));
  }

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

// A pair is a term of dbias and one of dscale.
enum class SumTerm : uint8_t { kFloat, kFloatPair, kDoublePair };
inline constexpr SumTerm kSumTerms[] = {SumTerm::kFloat, SumTerm::kFloatPair, SumTerm::kDoublePair};

struct SumArgs {
  static constexpr int kSharedOutputs = 8;

  const void* terms;
  // The sums of each pair's two values go here, unless the pointer is null.
  float* firsts;
  float* seconds;
  bool shares;  // A block has kSharedOutputs outputs, and not one for each thread.
  int32_t blocks;
  SumShape shape;
};

// With `two_sums`, the kernel takes a second SumArgs, of float terms, for its last blocks.
const void* SumKernel(SumTerm term, bool two_sums);

}  // namespace normd::internal

#endif  // KERNELS_CUDA_SUM_ARGS_H_
