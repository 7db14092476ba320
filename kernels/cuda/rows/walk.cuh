#ifndef KERNELS_CUDA_ROWS_WALK_CUH_
#define KERNELS_CUDA_ROWS_WALK_CUH_

#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/small_operands.cuh"

namespace normd::internal {

// The walk for parameters that differ along the statistic, as in layer norm.
// `lanes` threads share a row, each holding up to kPackets of its packets. They
// keep those columns from row to row, and so keep their parameters and
// parameter sums in registers, while later rows arrive in shared memory.
template <typename T, int kPackets, bool kPlain>
class RowsWalk {
  static constexpr int kElements = kPacketElements<T>;
  static constexpr int kBytes = sizeof(Packet<T>);

 public:
  // A row whose packets have landed, or, if `exists` is false, no row.
  struct Row {
    bool exists;
    int statistic;
    int64_t offset;
    SharedAddress stage;
  };

  NORMD_DEVICE explicit RowsWalk(const WalkArgs& args)
      : outer(static_cast<int>(blockIdx.x)), row(static_cast<int>(threadIdx.x)), args_(args) {
    const Tiling& t = args.tiling;
    split = args.splits.Peel(outer);
    lane = args.lanes.Peel(row);
    statistic_ = outer * args.total + split * t.rows_per_step + row;
    const int64_t start = statistic_ * args.pitch;
    column_ = lane * kElements - (kPlain ? 0 : static_cast<int>(start) & (kElements - 1));
    offset_ = start + column_;
    masks_ = 0;
#pragma unroll
    for (int k = 0; k < kPackets; ++k)
      masks_ |= MaskOf<kElements>(Column(k), t.width) << (k * kElements);
    first_ = AddressOf(SharedAt<Packet<T>>(0) + threadIdx.x);
  }

  NORMD_DEVICE int Column(int k) const { return column_ + k * args_.tiling.lanes * kElements; }
  NORMD_DEVICE uint32_t Mask(int k) const {
    return masks_ >> (k * kElements) & kFullMask<kElements>;
  }
  NORMD_DEVICE bool Holds(int k) const {
    return (masks_ & (kFullMask<kElements> << (k * kElements))) != 0;
  }
  NORMD_DEVICE int Held() const { return __popc(masks_); }
  NORMD_DEVICE int FirstStatistic() const { return statistic_; }
  NORMD_DEVICE int StatisticStep() const {
    return args_.tiling.splits * args_.tiling.rows_per_step;
  }
  NORMD_DEVICE bool Exists(int statistic) const { return statistic < (outer + 1) * args_.total; }

  NORMD_DEVICE SharedAddress Slot(SharedAddress stage, int stream, int k) const {
    return stage + (stream * args_.step_packets + k) * args_.tiling.threads * kBytes;
  }

  NORMD_DEVICE void Write(void* tensor, const Row& to, int k,
                          const float (&values)[kElements]) const {
    Store<T, kPlain>(args_, tensor, to.offset + k * args_.tiling.lanes * kElements, Mask(k),
                     values);
  }

  // Comes before any other access to global memory. kTensors is how many are
  // read besides the residual.
  template <int kTensors>
  NORMD_DEVICE void Start() const {
    if (IsEarly(args_)) Anticipate(kEarlySteps / kTensors);
    AwaitPredecessor();
    if (args_.tiling.admits_early) AdmitSuccessor();
#pragma unroll 1
    for (int i = 0; i < args_.tiling.slots; ++i) {
      Prefetch<kTensors>(statistic_ + i * StatisticStep(), offset_ + i * args_.step_pitch,
                         first_ + i * StageBytes());
    }
  }

  // Every thread of the block makes the same number of calls.
  template <int kTensors, typename Use>
  NORMD_DEVICE void ForEachRow(Use use) {
    const int stages = args_.tiling.slots;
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
      Prefetch<kTensors>(here.statistic + stages * StatisticStep(),
                         here.offset + stages * args_.step_pitch, here.stage);
      here.statistic += StatisticStep();
      here.offset += args_.step_pitch;
      here.stage =
          here.stage == first_ + (stages - 1) * StageBytes() ? first_ : here.stage + StageBytes();
    }
  }

  // Gives every thread of a row the merger of their partials.
  template <typename P>
  NORMD_DEVICE P MergeRow(const P& own) {
    const int lanes = args_.tiling.lanes;
    const P partial = own.MergeLanes(args_.group_shift);
    if (lanes <= kWarp) return partial;
    // Two areas in turn save a second barrier.
    area_ ^= kMaxThreads / kWarp;
    P* warps = SharedAt<P>(args_.tiling.shared.scratch) + area_;
    if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = partial;
    __syncthreads();
    const int count = lanes / kWarp;
    const int index = lane & ((1 << args_.team_shift) - 1);
    return (index < count ? warps[row * count + index] : P{}).MergeLanes(args_.team_shift);
  }

  // The parameters of packet k, one load at a time.
  NORMD_DEVICE void LoadSlowly(const SmallOperand& operand, int k,
                               float (&values)[kElements]) const {
    const int base = Position(args_, outer * args_.total, 0).In(operand);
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

  int outer;
  int split;
  int row;  // Among those that the block takes in one step.
  int lane;

 private:
  NORMD_DEVICE int StageBytes() const {
    return args_.tiling.streams * args_.step_packets * args_.tiling.threads * kBytes;
  }

  NORMD_DEVICE void Anticipate(int steps) const {
#pragma unroll 1
    for (int i = 0; i < steps && Exists(statistic_ + i * StatisticStep()); ++i) {
#pragma unroll
      for (int k = 0; k < kPackets; ++k) {
        if (!Holds(k)) continue;
        internal::Anticipate<T>(
            args_, offset_ + i * args_.step_pitch + k * args_.tiling.lanes * kElements);
      }
    }
  }

  template <int kTensors>
  NORMD_DEVICE void Prefetch(int statistic, int64_t offset, SharedAddress stage) const {
    const auto fetch = [&](const void* tensor, int stream) {
#pragma unroll
      for (int k = 0; k < kPackets; ++k) {
        if (!Holds(k)) continue;
        Fetch<T, kPlain>(args_, tensor, offset + k * args_.tiling.lanes * kElements,
                         Slot(stage, stream, k), true);
      }
    };
    if (Exists(statistic)) {
      fetch(args_.x, 0);
      if (kTensors > 1) fetch(args_.dy, 1);
      if (args_.tiling.streams > kTensors) fetch(args_.residual, kTensors);
    }
    CommitCopies();
  }

  // All the loads are started before the first is converted.
  template <typename P>
  NORMD_DEVICE void LoadAs(const SmallOperand& operand,
                           float (&values)[kPackets][kElements]) const {
    const P* base =
        static_cast<const P*>(operand.data) + Position(args_, outer * args_.total, 0).In(operand);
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

  const WalkArgs& args_;
  int statistic_;
  int column_;
  int area_ = 0;
  uint32_t masks_;
  SharedAddress first_;
  int64_t offset_;
};

template <typename T, int kElementsPerThread, bool kIsPlain>
struct RowsShape {
  using Element = T;
  static constexpr int kPerThread = kElementsPerThread;
  static constexpr bool kPlain = kIsPlain;
};

// Turns the run-time choice of a rows kernel into a RowsShape.
template <typename Pick>
const void* PickRows(DType dtype, int elements_per_thread, bool plain, Pick pick) {
  const auto by_size = [&]<typename T>(T) {
    if (elements_per_thread == 16)
      return plain ? pick(RowsShape<T, 16, true>()) : pick(RowsShape<T, 16, false>());
    return plain ? pick(RowsShape<T, 32, true>()) : pick(RowsShape<T, 32, false>());
  };
  if (dtype == DType::kFloat32) return by_size(float{});
  if (dtype == DType::kFloat16) return by_size(__half{});
  return dtype == DType::kBFloat16 ? by_size(__nv_bfloat16{}) : nullptr;
}

}  // namespace normd::internal

#endif  // KERNELS_CUDA_ROWS_WALK_CUH_
