// The reduction core: what a thread sums, and how such sums merge.

#ifndef KERNELS_CUDA_REDUCE_CUH_
#define KERNELS_CUDA_REDUCE_CUH_

#include "kernels/cuda/packet.cuh"

namespace normd::internal {

inline constexpr uint32_t kAllLanes = 0xffffffffU;

// Sums of squares are kept times this, so that they overflow only when the
// variance itself does.
inline constexpr float kSquareScale = 0x1p-40F;

// Forward's partial result.
struct Moments {
  float count;
  float mean;
  float squares;  // About the mean, times kSquareScale.

  NORMD_DEVICE static Moments FromPair(float count, float2 pair) { return {count, pair.x, pair.y}; }
  NORMD_DEVICE float2 Pair() const { return {mean, squares}; }
  NORMD_DEVICE float Origin() const { return mean; }
  NORMD_DEVICE Moments Shifted(float by) const { return {count, mean + by, squares}; }
  NORMD_DEVICE float Variance() const { return squares / count * (1 / kSquareScale); }

  NORMD_DEVICE Partial Widen(double unit) const {
    return {count, mean * unit, squares * (unit * unit / kSquareScale)};
  }

  // Chan's formula. Either side may be empty.
  NORMD_DEVICE void Merge(const Moments& other) {
    const float total = count + other.count;
    const float gap = other.mean - mean;
    const float step = gap * (other.count * FastReciprocal(fmaxf(total, 1)));
    squares = fmaf(step * (count * kSquareScale), gap, squares + other.squares);
    mean = count == 0 ? other.mean : mean + step;
    count = total;
  }

  NORMD_DEVICE Moments OfLane(int lane) const {
    return {__shfl_sync(kAllLanes, count, lane), __shfl_sync(kAllLanes, mean, lane),
            __shfl_sync(kAllLanes, squares, lane)};
  }
};

// Backward's partial result.
struct Sums {
  float gradient;
  float moment;  // Of the gradient about the mean of x.

  NORMD_DEVICE static Sums FromPair(float, float2 pair) { return {pair.x, pair.y}; }
  NORMD_DEVICE float2 Pair() const { return {gradient, moment}; }
  NORMD_DEVICE float Origin() const { return 0; }
  NORMD_DEVICE Sums Shifted(float) const { return *this; }
  NORMD_DEVICE Partial Widen(double) const { return {0, gradient, moment}; }

  NORMD_DEVICE void Merge(const Sums& other) {
    gradient += other.gradient;
    moment += other.moment;
  }

  NORMD_DEVICE Sums OfLane(int lane) const {
    return {__shfl_sync(kAllLanes, gradient, lane), __shfl_sync(kAllLanes, moment, lane)};
  }
};

// A thread's running moments over packets of T, for one channel or for one
// channel per element.
//
// It sums distances from a pivot, three operations an element. The pivot
// starts as the first value and moves to the mean at growing intervals, so
// neither a large mean nor an outlier causes cancellation, and a constant is
// exact.
template <typename T, int kChannels>
class MomentSum {
  static constexpr int kElements = kPacketElements<T>;
  static constexpr int kPerChannel = kElements / kChannels;

 public:
  // `mask` counts only for a single channel; other elements are summed as they
  // come, and their channels are thrown away.
  NORMD_DEVICE void Add(float (&values)[kElements], uint32_t mask) {
    const bool masked = kChannels == 1 && mask != kFullMask<kElements>;
    if (masked && mask == 0) return;
    if (count_ >= next_move_) MovePivot(values, mask);
    if (masked) {
      Blank(mask, pivot_[0], values);
      count_ -= static_cast<float>(kElements - __popc(mask));
    }
    count_ += kPerChannel;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      // Subtotals keep the chain of roundings as short as the number of steps.
      float sum = kChannels == 1 ? 0 : sum_[c];
      float squares = kChannels == 1 ? 0 : squares_[c];
#pragma unroll
      for (int j = 0; j < kPerChannel; ++j) {
        const float gap = values[c + j] - pivot_[c];
        sum += gap;
        squares = fmaf(Scaled(gap), gap, squares);
      }
      sum_[c] = kChannels == 1 ? sum_[c] + sum : sum;
      squares_[c] = kChannels == 1 ? squares_[c] + squares : squares;
    }
  }

  NORMD_DEVICE Moments Result(int c) const {
    const float shift = sum_[c] * FastReciprocal(fmaxf(count_, 1));
    const float squares = PositivePart(fmaf(-Scaled(shift), sum_[c], squares_[c]));
    return {count_, pivot_[c] + shift, kIsWide<T> ? squares : squares * kSquareScale};
  }

 private:
  NORMD_DEVICE static float Scaled(float gap) { return kIsWide<T> ? gap * kSquareScale : gap; }

  NORMD_DEVICE void MovePivot(const float (&values)[kElements], uint32_t mask) {
    if (count_ == 0) {
#pragma unroll
      for (int j = kElements - 1; j >= 0; --j) {
        if (kChannels > 1 || (mask >> j & 1)) pivot_[j % kChannels] = values[j];
      }
      next_move_ = 8;
      return;
    }
    const float share = FastReciprocal(count_);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      const float pivot = fmaf(sum_[c], share, pivot_[c]);
      // By the step really taken: what it rounded off stays in the sum.
      const float step = pivot - pivot_[c];
      const float sum = fmaf(-count_, step, sum_[c]);
      squares_[c] = fmaf(-Scaled(step), sum_[c] + sum, squares_[c]);
      sum_[c] = sum;
      pivot_[c] = pivot;
    }
    next_move_ = count_ * 4;
  }

  float count_ = 0;
  float next_move_ = 0;
  float pivot_[kChannels] = {};
  float sum_[kChannels] = {};
  float squares_[kChannels] = {};
};

// Merges aligned sets of `lanes` lanes, a power of two, into the first of each.
// The whole warp must call it.
template <typename P>
NORMD_DEVICE void MergeLanes(int lanes, P& partial) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    partial.Merge(partial.OfLane(static_cast<int>(threadIdx.x) + distance));
  }
}

// For each of `outputs`, merges load(output, 0 .. inputs - 1) and hands the
// result to store(output, result). The whole block must call it. The order of
// the merges depends only on the three sizes.
template <typename P, typename Load, typename Store>
NORMD_DEVICE void MergeMany(int outputs, int inputs, Load load, Store store) {
  const auto ceil_log2 = [](int n) { return 32 - __clz(n - 1); };
  const int threads = static_cast<int>(blockDim.x);
  const int thread = static_cast<int>(threadIdx.x);
  const int shift = max(0, min(min(5, ceil_log2(inputs)), 31 - __clz(threads) - ceil_log2(outputs)));
  const int lanes = 1 << shift;
  const int lane = thread & (lanes - 1);
  for (int base = 0; base + ((thread & -kWarp) >> shift) < outputs; base += threads >> shift) {
    const int output = base + (thread >> shift);
    P total{};
    float origin = 0;
    if (output < outputs) {
      // Means are merged relative to the first, where small steps still count.
      origin = load(output, 0).Origin();
      constexpr int kInFlight = 4;
      for (int i = lane; i < inputs; i += kInFlight * lanes) {
        P parts[kInFlight];
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) parts[k] = i + k * lanes < inputs ? load(output, i + k * lanes) : P{};
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) {
          if (i + k * lanes < inputs) total.Merge(parts[k].Shifted(-origin));
        }
      }
    }
    MergeLanes(lanes, total);
    if (output < outputs && lane == 0) store(output, total.Shifted(origin));
  }
}

}  // namespace normd::internal

#endif  // KERNELS_CUDA_REDUCE_CUH_
