// The arguments that every tuned kernel takes: what to compute, and on which memory. Each family
// adds a geometry of its own, which says how its threads share the work.

#ifndef KERNELS_CUDA_OPERATION_H_
#define KERNELS_CUDA_OPERATION_H_

#include <bit>
#include <cstdint>

#include "kernels/cuda/divisor.h"
#include "kernels/cuda/features.h"
#include "kernels/cuda/limits.h"
#include "kernels/problem/layouts.h"

namespace normd::internal {

// A tensor of the shape of x.
struct FullOperand {
  void* data;
  int32_t shared_offset;  // Where an input's packets start in shared memory, in bytes.
  DType dtype;
  uint8_t element_bytes;
};

// A parameter or a statistic, of any float type and any strides. It is absent if `data` is null.
struct SmallOperand {
  void* data;
  int32_t kept_stride[kMaxKeptAxes];
  int32_t depth_stride;
  int32_t element_bytes;  // 0 if absent.
  DType dtype;
};

inline constexpr uint32_t kFullOperandBits = kElementwiseSet.bits();
inline constexpr int kNumFullOperands = std::popcount(kFullOperandBits);

// A tensor's number among those of the shape of x.
NORMD_HOST_DEVICE int PlaceOf(Operand operand) {
  const uint32_t earlier = kFullOperandBits & ((1U << operand) - 1);
#ifdef __CUDA_ARCH__
  return __popc(earlier);
#else
  return std::popcount(earlier);
#endif
}

struct Operation {
  Features features;
  int64_t elements;
  // Packets that start past here are moved element by element. That is the tensor's last packet,
  // or all of them if an address is misaligned.
  int64_t last_whole_packet;

  int32_t early_blocks;  // The first so many ask L2 for x while the kernel before drains.
  bool admits_early;     // The next kernel may start beside this one.
  bool reduces;
  bool applies;
  Exchange exchange;

  Activation activation;
  bool uniform_scale;
  float alpha;
  float scale_offset;
  float epsilon;
  float share;           // One element's share of its statistic.
  float out_multiplier;  // Turns y into int8 steps.
  float x_unit;          // The size of a step of an int8 x, and otherwise 1.
  double x_quant_scale;
  double exact_epsilon;

  // These turn a statistic's number into its position on the kept axes.
  Divisor kept_middle, kept_inner;
  FullOperand tensors[kNumFullOperands];
  SmallOperand scale, bias;
  SmallOperand mean_out, inv_variance_out;
  // A kernel makes packets of this in shared memory, which the tensor kAddend then describes.
  SmallOperand small_addend;
  // Statistics that the launch is given: a mean, with an inverse variance or a variance.
  SmallOperand mean, inv_variance, variance;
  SmallOperand count;          // With this, `variance` has yet to be divided by it.
  SmallOperand dscale, dbias;  // Absent if a later launch adds up `parameter_sums`.

  SmallOperand shard;    // Partials: given to a launch that applies, and written by any other.
  Partial* partials;     // [statistic][member] if deferred, and otherwise [statistic].
  void* parameter_sums;  // [split][outer][channel] of (dbias, dscale)

  // The running statistics that the launch updates.
  SmallOperand old_mean, old_variance, new_mean, new_variance;
  float keep;  // 1 - momentum.
  float momentum;
  float unbias;  // Turns a variance into the running one's target.

  NORMD_HOST_DEVICE FullOperand& operator[](Operand operand) { return tensors[PlaceOf(operand)]; }
  NORMD_HOST_DEVICE const FullOperand& operator[](Operand operand) const {
    return tensors[PlaceOf(operand)];
  }
};

}  // namespace normd::internal

#endif  // KERNELS_CUDA_OPERATION_H_
