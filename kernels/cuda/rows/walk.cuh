#ifndef KERNELS_CUDA_ROWS_WALK_CUH_
#define KERNELS_CUDA_ROWS_WALK_CUH_

#include "kernels/cuda/move.cuh"
#include "kernels/cuda/pick.h"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/rows/args.h"

namespace normd::internal {

// The walk for parameters that differ along the statistic, as in layer norm.
// Some threads share a row, each holding up to kPackets of its packets. They
// keep those columns from row to row, and so keep their parameters and
// parameter sums in registers, while later rows arrive in shared memory.
template <Types kTypes, int kPackets, bool kPlain>
class RowsWalk {
  using Move = Mover<kTypes, kPlain>;
  static constexpr int kElements = Move::kElements;

 public:
  // A row whose packets have landed, or, if `exists` is false, no row.
  struct Row {
    bool exists;
    int statistic;
    int64_t offset;
    Slot stage;
  };

  NORMD_DEVICE explicit RowsWalk(const RowsArgs& args)
      : set(static_cast<int>(blockIdx.x)), row(static_cast<int>(threadIdx.x)), args_(args) {
    split = args.splits.Peel(set);
    lane = args.threads_per_row.Peel(row);
    statistic_ = set * args.rows_per_set + split * args.rows_per_step + row;
    const int64_t start = int64_t{statistic_} * args.width;
    column_ = lane * kElements - (kPlain ? 0 : static_cast<int>(start) & (kElements - 1));
    offset_ = start + column_;
    masks_ = 0;
#pragma unroll
    for (int k = 0; k < kPackets; ++k)
      masks_ |= MaskOf<kElements>(Column(k), args.width) << (k * kElements);
    first_ = Move::FirstSlot();
  }

  NORMD_DEVICE int Column(int k) const {
    return column_ + k * args_.threads_per_row.value * kElements;
  }
  NORMD_DEVICE uint32_t Mask(int k) const {
    return masks_ >> (k * kElements) & kFullMask<kElements>;
  }
  NORMD_DEVICE bool Holds(int k) const {
    return (masks_ & (kFullMask<kElements> << (k * kElements))) != 0;
  }
  NORMD_DEVICE int Held() const { return __popc(masks_); }
  NORMD_DEVICE int FirstStatistic() const { return statistic_; }
  NORMD_DEVICE int StatisticStep() const { return args_.splits.value * args_.rows_per_step; }
  NORMD_DEVICE bool Exists(int statistic) const {
    return statistic < (set + 1) * args_.rows_per_set;
  }

  NORMD_DEVICE Slot SlotOf(Slot stage, int k) const {
    return stage + k * Threads() * Move::kSlotPitch;
  }

  NORMD_DEVICE void Write(const FullOperand& tensor, const Row& to, int k,
                          const float (&values)[kElements]) const {
    Move::Store(args_.op, tensor, to.offset + k * args_.threads_per_row.value * kElements, Mask(k),
                values);
  }

  // Comes before any other access to global memory.
  template <bool kBackward>
  NORMD_DEVICE void Start() const {
    if (IsEarly(args_.op)) Anticipate(kBackward ? kEarlySteps / 2 : kEarlySteps);
    Enter(args_.op);
#pragma unroll 1
    for (int i = 0; i < args_.stages; ++i) {
      Prefetch<kBackward>(statistic_ + i * StatisticStep(), offset_ + i * args_.step_pitch,
                          first_ + i * StagePitch());
    }
  }

  // Every thread of the block makes the same number of calls.
  template <bool kBackward, typename Use>
  NORMD_DEVICE void ForEachRow(Use use) {
    const int stages = args_.stages;
    Row here{true, statistic_, offset_, first_};
#pragma unroll 1
    while (Exists(here.statistic - row)) {
      static_assert(kMaxRowStages == 4);
      AwaitCopies<3>();
      if (stages <= 3) AwaitCopies<2>();
      if (stages <= 2) AwaitCopies<1>();
      if (stages <= 1) AwaitCopies<0>();
      here.exists = Exists(here.statistic);
      use(here);
      Prefetch<kBackward>(here.statistic + stages * StatisticStep(),
                          here.offset + stages * args_.step_pitch, here.stage);
      here.statistic += StatisticStep();
      here.offset += args_.step_pitch;
      here.stage =
          here.stage == first_ + (stages - 1) * StagePitch() ? first_ : here.stage + StagePitch();
    }
  }

  // Gives every thread of a row the merger of their partials.
  template <typename P>
  NORMD_DEVICE P MergeRow(const P& own) {
    const int lanes = args_.threads_per_row.value;
    const P partial = own.MergeLanes(args_.lane_shift);
    if (lanes <= kWarp) return partial;
    // Two areas in turn save a second barrier.
    area_ ^= kMaxThreads / kWarp;
    P* warps = SharedAt<P>(args_.scratch) + area_;
    if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = partial;
    __syncthreads();
    const int count = lanes / kWarp;
    const int index = lane & ((1 << args_.warp_shift) - 1);
    return (index < count ? warps[row * count + index] : P{}).MergeLanes(args_.warp_shift);
  }

  // The parameters of packet k, one load at a time.
  NORMD_DEVICE void LoadSlowly(const SmallOperand& operand, int k,
                               float (&values)[kElements]) const {
    const int base = Position(args_.op, set * args_.rows_per_set, 0).In(operand);
#pragma unroll
    for (float& value : values) value = 0;
#pragma unroll 1
    for (int j = 0; j < kElements; ++j) {
      if ((Mask(k) >> j & 1) == 0) continue;
      const float value =
          Pending(operand, base + (Column(k) + j) * operand.depth_stride).Get(operand);
#pragma unroll
      for (int i = 0; i < kElements; ++i) values[i] = i == j ? value : values[i];
    }
  }

  // A plain kernel needs parameters that are packed, aligned and not float64.
  NORMD_DEVICE void LoadParameters(const SmallOperand& operand, float absent,
                                   float (&values)[kPackets][kElements]) const {
#pragma unroll
    for (int i = 0; i < kPackets * kElements; ++i) values[i / kElements][i % kElements] = absent;
    if (operand.data == nullptr) return;
    if (operand.dtype == DType::kFloat32) return LoadAs<float>(operand, values);
    if (operand.dtype == DType::kFloat16) return LoadAs<__half>(operand, values);
    if (operand.dtype == DType::kBFloat16) return LoadAs<__nv_bfloat16>(operand, values);
    if constexpr (!kPlain) LoadAs<double>(operand, values);
  }

  int set;
  int split;
  int row;  // Among those that the block takes in one step.
  int lane;

 private:
  NORMD_DEVICE int StagePitch() const {
    return args_.packets_per_thread * Threads() * Move::kSlotPitch;
  }

  NORMD_DEVICE void Anticipate(int steps) const {
#pragma unroll 1
    for (int i = 0; i < steps && Exists(statistic_ + i * StatisticStep()); ++i) {
#pragma unroll
      for (int k = 0; k < kPackets; ++k) {
        if (!Holds(k)) continue;
        Move::Anticipate(
            args_.op, offset_ + i * args_.step_pitch + k * args_.threads_per_row.value * kElements);
      }
    }
  }

  template <bool kBackward>
  NORMD_DEVICE void Prefetch(int statistic, int64_t offset, Slot stage) const {
    const auto fetch = [&](const FullOperand& tensor) {
#pragma unroll
      for (int k = 0; k < kPackets; ++k) {
        if (!Holds(k)) continue;
        Move::Fetch(args_.op, tensor, offset + k * args_.threads_per_row.value * kElements,
                    SlotOf(stage, k), true);
      }
    };
    if (Exists(statistic)) {
      fetch(args_.op.x);
      if (kBackward) fetch(args_.op.dy);
      if (args_.op.residual.data != nullptr) fetch(args_.op.residual);
    }
    CommitCopies();
  }

  // All the loads are started before the first is converted.
  template <typename P>
  NORMD_DEVICE void LoadAs(const SmallOperand& operand,
                           float (&values)[kPackets][kElements]) const {
    const P* base = static_cast<const P*>(operand.data) +
                    Position(args_.op, set * args_.rows_per_set, 0).In(operand);
    if constexpr (kPlain) {
      using Wide = Packet<P, kElements>;
      Wide packets[kPackets];
#pragma unroll
      for (int k = 0; k < kPackets; ++k)
        packets[k] = *reinterpret_cast<const Wide*>(base + (Holds(k) ? Column(k) : 0));
#pragma unroll
      for (int k = 0; k < kPackets; ++k) packets[k].Unpack(values[k]);
    } else {
#pragma unroll
      for (int i = 0; i < kPackets * kElements; ++i) {
        const int column = masks_ >> i & 1 ? Column(i / kElements) + i % kElements : 0;
        values[i / kElements][i % kElements] =
            static_cast<float>(base[column * operand.depth_stride]);
      }
    }
  }

  const RowsArgs& args_;
  int statistic_;
  int column_;
  int area_ = 0;
  uint32_t masks_;
  Slot first_;
  int64_t offset_;
};

// Returns pick(types, elements_per_thread, plain), with each as a constant.
template <typename Pick>
const void* PickRows(Types types, int elements_per_thread, bool plain, const Pick& pick) {
  return PickFloatTypes(types, [&](auto some_types) {
    return PickAmong<16, 32>(elements_per_thread, [&](auto elements) {
      return PickBool(plain, [&](auto is_plain) { return pick(some_types, elements, is_plain); });
    });
  });
}

}  // namespace normd::internal

#endif  // KERNELS_CUDA_ROWS_WALK_CUH_
