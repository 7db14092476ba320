// Parameters and statistics, whose types and strides are run-time values.

#ifndef KERNELS_CUDA_SMALL_OPERANDS_CUH_
#define KERNELS_CUDA_SMALL_OPERANDS_CUH_

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/cuda/arch.cuh"
#include "kernels/cuda/operation.h"
#include "kernels/general/formulas.h"

namespace normd::internal {

// A position on the kept axes and on depth.
class Position {
 public:
  NORMD_DEVICE Position(const Operation& op, int statistic, int depth) : depth_(depth) {
    inner_ = op.kept_inner.Peel(statistic);
    middle_ = op.kept_middle.Peel(statistic);
    outer_ = statistic;
  }

  NORMD_DEVICE int In(const SmallOperand& operand) const {
    return outer_ * operand.kept_stride[0] + middle_ * operand.kept_stride[1] +
           inner_ * operand.kept_stride[2] + depth_ * operand.depth_stride;
  }

  NORMD_DEVICE int64_t Along(const int64_t (&kept_stride)[kMaxKeptAxes]) const {
    return outer_ * kept_stride[0] + middle_ * kept_stride[1] + inner_ * kept_stride[2];
  }

 private:
  int outer_, middle_, inner_, depth_;
};

// A load that has been started. Conversion is a separate step, so that several loads can be in
// flight before any is waited for.
class Pending {
 public:
  Pending() = default;

  NORMD_DEVICE Pending(const SmallOperand& operand, int offset) {
    const int size = operand.element_bytes;
    LoadBySize(static_cast<const char*>(operand.data) + int64_t{offset} * size, size, half_,
               single_, double_);
  }

  NORMD_DEVICE Pending(const SmallOperand& operand, const Position& at)
      : Pending(operand, at.In(operand)) {}

  template <typename Real = float>
  NORMD_DEVICE Real Get(const SmallOperand& operand, Real absent = 0) const {
    if (operand.element_bytes == 4) return single_;
    if (operand.element_bytes == 0) return absent;
    if (operand.element_bytes == 8) return static_cast<Real>(double_);
    return operand.dtype == DType::kFloat16 ? __half2float(__ushort_as_half(half_))
                                            : __uint_as_float(uint32_t{half_} << 16);
  }

 private:
  uint16_t half_ = 0;
  float single_ = 0;
  double double_ = 0;
};

NORMD_DEVICE float ScaleFrom(const Operation& op, const Pending& scale) {
  return scale.Get(op.scale, 1.0F) + op.scale_offset;
}

// The loads of what is known of a channel before x is read.
struct PendingChannel {
  Pending scale, bias, mean, spread;
  double count;

  // The statistics are those that the launch is given, or else the running ones that it updates.
  NORMD_DEVICE static PendingChannel Ask(const Operation& op, const Position& at) {
    PendingChannel channel{{op.scale, at}, {op.bias, at}};
    if (op.mean.data != nullptr || op.inv_variance.data != nullptr) {
      channel.mean = {op.mean, at};
      channel.spread = {op.variance.data != nullptr ? op.variance : op.inv_variance, at};
      if (op.count.data != nullptr)
        channel.count = static_cast<const double*>(op.count.data)[at.In(op.count)];
    } else if (op.old_mean.data != nullptr) {
      channel.mean = {op.old_mean, at};
      channel.spread = {op.old_variance, at};
    }
    return channel;
  }

  // The inverse variance that a launch is given, or that follows from the variance it is given.
  NORMD_DEVICE float InvVariance(const Operation& op) const {
    if (op.variance.data == nullptr) return spread.Get(op.inv_variance);
    if (op.count.data == nullptr) return FastInverseDeviation(spread.Get(op.variance), op.epsilon);
    // This repeats the general path's arithmetic, since ranks on any path must get the same bits.
    return static_cast<float>(
        InverseDeviation(spread.Get<double>(op.variance) / count, op.exact_epsilon));
  }
};

NORMD_DEVICE Partial& ShardOf(const Operation& op, int statistic) {
  return static_cast<Partial*>(op.shard.data)[Position(op, statistic, 0).In(op.shard)];
}

// Running statistics that are updated in place may have any float type.
NORMD_DEVICE void PutAnyType(const SmallOperand& operand, const Position& position, float value) {
  const int offset = position.In(operand);
  if (operand.element_bytes == 4) {
    static_cast<float*>(operand.data)[offset] = value;
  } else if (operand.element_bytes == 8) {
    static_cast<double*>(operand.data)[offset] = value;
  } else if (operand.dtype == DType::kFloat16) {
    static_cast<__half*>(operand.data)[offset] = __float2half_rn(value);
  } else if (operand.data != nullptr) {
    static_cast<__nv_bfloat16*>(operand.data)[offset] = __float2bfloat16_rn(value);
  }
}

// On the tuned path, every other small output is float32.
NORMD_DEVICE void Put(const SmallOperand& operand, int offset, float value) {
  if (operand.data != nullptr) static_cast<float*>(operand.data)[offset] = value;
}

NORMD_DEVICE void Put(const SmallOperand& operand, const Position& position, float value) {
  if (operand.data != nullptr) Put(operand, position.In(operand), value);
}

}  // namespace normd::internal

#endif  // KERNELS_CUDA_SMALL_OPERANDS_CUH_
