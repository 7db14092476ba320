// What every kernel of the rows family does with one row.

#ifndef KERNELS_CUDA_ROWS_ROW_CUH_
#define KERNELS_CUDA_ROWS_ROW_CUH_

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/rows/args.h"

namespace normd::internal {

template <typename V>
NORMD_DEVICE int64_t RowStart(const RowsArgs& args, Operand tensor, int statistic) {
  if (!V::Has(args.op, kStrided)) return int64_t{statistic} * args.width;
  return Position(args.op, statistic, 0).Along(args.strides[PlaceOf(tensor)].kept);
}

template <typename V>
NORMD_DEVICE void PutStatistics(const Operation& op, int statistic, float mean,
                                float inv_variance) {
  const auto put = [&](const SmallOperand& out, float value) {
    Put(out, V::Has(op, kOddStatistics) ? Position(op, statistic, 0).In(out) : statistic, value);
  };
  if (V::Can(kCentered)) put(op.mean_out, mean);
  put(op.inv_variance_out, inv_variance);
}

// A thread's moments of one row, by sums about a pivot.
template <Types kTypes>
class RowMoments {
 public:
  NORMD_DEVICE float pivot() const { return pivot_; }

  // The mean of one packet is near enough: a thread has so few that even an outlier there cancels
  // little. It is found about a value of the packet, so that a constant is exact.
  template <int kElements>
  NORMD_DEVICE void SetPivot(const float (&x)[kElements]) {
    float sum = 0;
#pragma unroll
    for (int j = 1; j < kElements; ++j) sum += x[j] - x[0];
    pivot_ = fmaf(sum, 1.0F / kElements, x[0]);
  }

  // Only `count` elements are ours, and any others equal the pivot.
  template <int kElements>
  NORMD_DEVICE void Add(const float (&x)[kElements], int count) {
    count_ += static_cast<float>(count);
    float subtotal = 0;
#pragma unroll
    for (const float value : x) {
      const float gap = value - pivot_;
      sum_ += gap;
      subtotal = fmaf(kIsWide<kTypes> ? gap * kSquareScale : gap, gap, subtotal);
    }
    squares_ += subtotal;
  }

  NORMD_DEVICE float scaled_squares() const {
    return kIsWide<kTypes> ? squares_ : squares_ * kSquareScale;
  }
  NORMD_DEVICE Moments Result() const {
    return Moments::About(count_, pivot_, sum_, scaled_squares());
  }

 private:
  float count_ = 0, pivot_ = 0, sum_ = 0, squares_ = 0;
};

// Gives every thread of a row in this block the merger of their partials. `area` has room for a
// partial from each warp. The whole block must call it.
template <typename P>
NORMD_DEVICE P MergeRowInBlock(const RowsArgs& args, int row, int lane, P* area, const P& own) {
  if (args.threads_per_row.value < kWarp) return own.MergeLanes(args.lane_shift);
  const P partial = own.MergeLanes(5);
  if (args.threads_per_row.value == kWarp) return partial;
  if (threadIdx.x % kWarp == 0) area[threadIdx.x / kWarp] = partial;
  __syncthreads();
  const int warps = args.threads_per_row.value / kWarp;
  const int index = lane & ((1 << args.warp_shift) - 1);
  return (index < warps ? area[row * warps + index] : P{}).MergeLanes(args.warp_shift);
}

// Calls body with a value of a parameter's type, which must not be float64.
template <typename V, typename Body>
NORMD_DEVICE void WithParameterType(const SmallOperand& operand, const Body& body) {
  if constexpr (V::Always(kOwnParameters)) {
    body(typename Mover<V>::In());
  } else if (V::Always(kFloatParameters) || operand.element_bytes == 4) {
    body(float());
  } else if (operand.dtype == DType::kFloat16) {
    body(__half());
  } else {
    body(__nv_bfloat16());
  }
}

}  // namespace normd::internal

#endif  // KERNELS_CUDA_ROWS_ROW_CUH_
