// The reduction core: what a thread sums, and how such sums merge.

#ifndef KERNELS_CUDA_REDUCE_CUH_
#define KERNELS_CUDA_REDUCE_CUH_

#include "kernels/cuda/packet.cuh"

namespace normd::internal {

inline constexpr uint32_t kAllLanes = 0xffffffffU;

// Sums of squares are kept times this, so that they overflow only when the
// variance itself does.
inline constexpr float kSquareScale = 0x1p-40F;

// Adds `values` over aligned sets of 2^shift lanes; every lane gets the same
// bits. The whole warp must call it.
template <typename... Values>
NORMD_DEVICE void AddLanes(int shift, Values&... values) {
#pragma unroll
  for (int level = 0; level < 5; ++level) {
    if (level >= shift) return;
    ((values += __shfl_xor_sync(kAllLanes, values, 1 << level)), ...);
  }
}

// Forward's partial result. It may be empty.
struct alignas(16) Moments {
  float count;
  float mean;
  float squares;  // About the mean, times kSquareScale.
  float unused;

  // Merges a few partials, by sums about the first one's mean.
  struct Merger {
    float count = 0, origin = 0, sum = 0, squares = 0;

    NORMD_DEVICE void Add(const Moments& part) {
      origin = count == 0 ? part.mean : origin;
      AddAfterStart(part);
    }
    // A shorter way, if the first partial is empty only when all are.
    NORMD_DEVICE void Start(const Moments& part) {
      *this = {part.count, part.mean, 0, part.squares};
    }
    NORMD_DEVICE void AddAfterStart(const Moments& part) {
      const float gap = part.mean - origin;
      const float weighted = gap * part.count;
      count += part.count;
      sum += weighted;
      squares = fmaf(weighted * kSquareScale, gap, squares + part.squares);
    }
    NORMD_DEVICE Moments Result() const { return About(count, origin, sum, squares); }
  };

  // From the sums of distances to `origin`, and of their scaled squares.
  NORMD_DEVICE static Moments About(float count, float origin, float sum, float squares) {
    const float shift = sum * FastReciprocal(fmaxf(count, 1));
    return {count, origin + shift, fmaf(shift * -kSquareScale, sum, squares)};
  }

  NORMD_DEVICE static Moments FromPair(float count, float2 pair) { return {count, pair.x, pair.y}; }
  NORMD_DEVICE float2 Pair() const { return {mean, squares}; }
  NORMD_DEVICE float Count() const { return count; }

  NORMD_DEVICE Partial Widen(double unit) const {
    return {count, mean * unit, FastMath::PositivePart(squares) * (unit * unit / kSquareScale)};
  }

  // What goes under the root: the variance, or for RMS the mean square.
  NORMD_DEVICE float Spread(const Operation& op) const { return Spread(op, op.share); }
  NORMD_DEVICE float Spread(const Operation& op, float share) const {
    const float variance = FastMath::PositivePart(squares) * (share * (1 / kSquareScale));
    return op.features.has(kCentered) ? variance : fmaf(mean, mean, variance);
  }

  // In two passes, the mean and then the squares about it. As AddLanes.
  NORMD_DEVICE Moments MergeLanes(int shift) const {
    if (shift == 0) return *this;
    const int first = static_cast<int>(threadIdx.x) & (kWarp - 1) & (~0U << shift);
    const int filled = __ffs(static_cast<int>(__ballot_sync(kAllLanes, count > 0) >> first)) - 1;
    const float origin = __shfl_sync(kAllLanes, mean, first + (filled & ((1 << shift) - 1)));
    Moments total{count, (mean - origin) * count};
    AddLanes(shift, total.count, total.mean);
    total.mean = fmaf(total.mean, FastReciprocal(fmaxf(total.count, 1)), origin);
    const float gap = mean - total.mean;
    total.squares = fmaf(gap * (count * kSquareScale), gap, squares);
    AddLanes(shift, total.squares);
    return total;
  }
};

// Backward's partial result.
template <typename Real>
struct alignas(2 * sizeof(Real)) SumsOf {
  Real gradient;
  Real moment;  // Of the gradient about the mean of x.

  struct Merger {
    Real gradient = 0, moment = 0;

    NORMD_DEVICE void Add(const SumsOf& part) {
      gradient += part.gradient;
      moment += part.moment;
    }
    NORMD_DEVICE void Start(const SumsOf& part) { *this = {part.gradient, part.moment}; }
    NORMD_DEVICE void AddAfterStart(const SumsOf& part) { Add(part); }
    NORMD_DEVICE SumsOf Result() const { return {gradient, moment}; }
  };

  NORMD_DEVICE static SumsOf FromPair(float, float2 pair) { return {pair.x, pair.y}; }
  NORMD_DEVICE float2 Pair() const { return {gradient, moment}; }
  NORMD_DEVICE float Count() const { return 0; }
  NORMD_DEVICE Partial Widen(double) const { return {0, gradient, moment}; }

  NORMD_DEVICE SumsOf MergeLanes(int shift) const {
    SumsOf total = *this;
    AddLanes(shift, total.gradient, total.moment);
    return total;
  }
};
using Sums = SumsOf<float>;

// A thread's running moments over its packets, for one channel or for one
// channel per element.
//
// It sums distances from a pivot, three operations an element. The pivot
// starts as the first value and moves to the mean at growing intervals, so
// neither a large mean nor an outlier causes cancellation, and a constant is
// exact.
template <Types kTypes, int kChannels>
class MomentSum {
  static constexpr int kElements = PacketElements(kTypes);
  static constexpr int kPerChannel = kElements / kChannels;

 public:
  // `mask` counts only for a single channel; other elements are summed as they
  // come, and their channels are thrown away.
  NORMD_DEVICE void Add(float (&values)[kElements], uint32_t mask) {
    const bool masked = kChannels == 1 && mask != kFullMask<kElements>;
    if (masked && mask == 0) return;
    if (count_ >= next_move_) [[unlikely]]
      MovePivot(values, mask);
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
    return Moments::About(count_, pivot_[c], sum_[c],
                          kIsWide<kTypes> ? squares_[c] : squares_[c] * kSquareScale);
  }

 private:
  NORMD_DEVICE static float Scaled(float gap) { return kIsWide<kTypes> ? gap * kSquareScale : gap; }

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

// For each of `outputs`, 2^shift lanes merge load(output, 0 .. inputs - 1), and
// each calls store(output, lane, result). The whole block must call it.
template <typename P, typename Load, typename Store>
NORMD_DEVICE void MergeMany(int shift, int outputs, int inputs, Load load, Store store) {
  const int thread = static_cast<int>(threadIdx.x);
  const int lanes = 1 << shift;
  const int lane = thread & (lanes - 1);
#pragma unroll 1
  for (int warp = (thread & -kWarp) >> shift; warp < outputs;
       warp += static_cast<int>(blockDim.x) >> shift) {
    const int output = warp + ((thread & (kWarp - 1)) >> shift);
    const int end = output < outputs ? inputs : 0;
    P own{};
    if (inputs <= lanes) {
      if (lane < end) own = load(output, lane);
    } else {
      typename P::Merger merger;
      constexpr int kInFlight = 4;
#pragma unroll 1
      for (int i = lane; i < end; i += kInFlight * lanes) {
        P parts[kInFlight];
#pragma unroll
        for (int k = 0; k < kInFlight; ++k)
          parts[k] = k == 0 || i + k * lanes < end ? load(output, i + k * lanes) : P{};
#pragma unroll
        for (const P& part : parts) merger.Add(part);
      }
      own = merger.Result();
    }
    const P total = own.MergeLanes(shift);
    if (output < outputs) store(output, lane, total);
  }
}

}  // namespace normd::internal

#endif  // KERNELS_CUDA_REDUCE_CUH_
