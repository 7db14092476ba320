#ifndef KERNELS_CUDA_ROWS_WALK_CUH_
#define KERNELS_CUDA_ROWS_WALK_CUH_

#include "kernels/cuda/tile.cuh"

namespace normd::internal {

// The walk for parameters that differ along the statistic, as in layer norm.
// `lanes` threads share a row, each holding up to kPackets of its packets. They
// keep those columns from row to row, and so keep their parameters and
// parameter sums in registers, while later rows arrive in shared memory.
template <typename T, int kPackets>
class RowsWalk {
  static constexpr int kElements = kPacketElements<T>;

 public:
  NORMD_DEVICE explicit RowsWalk(const WalkArgs& args)
      : outer(static_cast<int>(blockIdx.x)), row(static_cast<int>(threadIdx.x)), args_(args) {
    const Tiling& t = args.tiling;
    split = args.splits.Peel(outer);
    lane = args.lanes.Peel(row);
    first_row_ = split * t.rows_per_step + row;
    const int64_t start = (int64_t{outer} * args.total + first_row_) * args.pitch;
    column_ = lane * kElements - (static_cast<int>(start) & (kElements - 1));
    offset_ = start + column_;
    masks_ = 0;
#pragma unroll
    for (int k = 0; k < kPackets; ++k) masks_ |= MaskOf<kElements>(Column(k), t.width) << (k * kElements);
    stream_stride_ = args.lanes.Divide(t.packets_per_run + t.lanes - 1) * t.threads;
  }

  NORMD_DEVICE bool Has(int step) const { return Row(step) < args_.total; }
  NORMD_DEVICE int Statistic(int step) const { return outer * args_.total + Row(step); }
  NORMD_DEVICE int Column(int k) const { return column_ + k * args_.tiling.lanes * kElements; }
  NORMD_DEVICE uint32_t Mask(int k) const { return masks_ >> (k * kElements) & kFullMask<kElements>; }

  NORMD_DEVICE int64_t Offset(int step, int k) const {
    return offset_ + step * args_.step_pitch + k * args_.tiling.lanes * kElements;
  }

  NORMD_DEVICE Packet<T>* Slot(int stage, int stream, int k) const {
    return reinterpret_cast<Packet<T>*>(SharedMemory()) + (stage * args_.tiling.streams + stream) * stream_stride_ +
           k * args_.tiling.threads + threadIdx.x;
  }

  // Starts to copy a row of each tensor into a stage.
  NORMD_DEVICE void Prefetch(int step, int stage) const {
    if (Has(step)) {
      const int residual_stream = args_.tiling.streams - 1;
#pragma unroll
      for (int k = 0; k < kPackets; ++k) {
        if (Mask(k) == 0) continue;
        const int64_t offset = Offset(step, k);
        Fetch(args_, args_.x, offset, Slot(stage, 0, k), true);
        if (args_.dy != nullptr) Fetch(args_, args_.dy, offset, Slot(stage, 1, k), true);
        if (args_.residual != nullptr) Fetch(args_, args_.residual, offset, Slot(stage, residual_stream, k), true);
      }
    }
    CommitCopies();
  }

  NORMD_DEVICE void Start() const {
#pragma unroll 1
    for (int stage = 0; stage < args_.tiling.slots; ++stage) Prefetch(stage, stage);
  }

  // Calls use(step, stage) for each row once it has landed. Every thread makes
  // the same number of calls, so `use` may synchronize, but must check Has.
  template <typename Use>
  NORMD_DEVICE void ForEachRow(Use use) const {
    const int stages = args_.tiling.slots;
    static_assert(kMaxRowStages == 4);
    int stage = 0;
#pragma unroll 1
    for (int step = 0; Row(step) - row < args_.total; ++step) {
      AwaitCopies<3>();
      if (stages <= 3) AwaitCopies<2>();
      if (stages <= 2) AwaitCopies<1>();
      if (stages <= 1) AwaitCopies<0>();
      use(step, stage);
      Prefetch(step + stages, stage);
      stage = stage + 1 == stages ? 0 : stage + 1;
    }
  }

  // Gives every thread of a row the merger of their partials.
  template <typename P>
  NORMD_DEVICE P MergeRow(int step, P partial) const {
    const int lanes = args_.tiling.lanes;
    const int warp_lane = static_cast<int>(threadIdx.x % kWarp);
    MergeLanes(min(lanes, kWarp), partial);
    if (lanes <= kWarp) return partial.OfLane(warp_lane & -lanes);
    // Two areas in turn save a second barrier.
    P* warps = SharedAt<P>(args_.tiling.shared.scratch) + step % 2 * (kMaxThreads / kWarp);
    if (warp_lane == 0) warps[threadIdx.x / kWarp] = partial;
    __syncthreads();
    const int count = lanes / kWarp;
    partial = warp_lane < count ? warps[row * count + warp_lane] : P{};
    MergeLanes(1 << (32 - __clz(count - 1)), partial);
    return partial.OfLane(0);
  }

  // The parameters of packet k, one load at a time.
  NORMD_DEVICE void LoadSlowly(const SmallOperand& operand, int k, float absent, float (&values)[kElements]) const {
    const int base = Position(args_, outer * args_.total, 0).In(operand);
#pragma unroll
    for (float& value : values) value = absent;
#pragma unroll 1
    for (int j = 0; j < kElements; ++j) {
      if ((Mask(k) >> j & 1) == 0) continue;
      const float value = Pending(operand, base + (Column(k) + j) * operand.depth_stride).Get(operand, absent);
#pragma unroll
      for (int i = 0; i < kElements; ++i) values[i] = i == j ? value : values[i];
    }
  }

  NORMD_DEVICE void LoadParameters(const SmallOperand& operand, float absent,
                                   float (&values)[kPackets][kElements]) const {
    if (operand.dtype == DType::kFloat32 || operand.data == nullptr) return LoadAs<float>(operand, absent, values);
    if (operand.dtype == DType::kFloat16) return LoadAs<__half>(operand, absent, values);
    if (operand.dtype == DType::kBFloat16) return LoadAs<__nv_bfloat16>(operand, absent, values);
#pragma unroll
    for (int k = 0; k < kPackets; ++k) LoadSlowly(operand, k, absent, values[k]);
  }

  int outer;
  int split;
  int row;  // Among those that the block takes in one step.
  int lane;

 private:
  NORMD_DEVICE int Row(int step) const { return first_row_ + step * args_.tiling.splits * args_.tiling.rows_per_step; }

  // All the loads are started before the first is converted.
  template <typename P>
  NORMD_DEVICE void LoadAs(const SmallOperand& operand, float absent, float (&values)[kPackets][kElements]) const {
    using Wide = Packet<P, kElements>;
    const P* base = static_cast<const P*>(operand.data) + Position(args_, outer * args_.total, 0).In(operand);
    const bool present = operand.data != nullptr;
    if (args_.tiling.aligned && operand.depth_stride == 1 && reinterpret_cast<uintptr_t>(base) % 16 == 0) {
      Wide packets[kPackets] = {};
#pragma unroll
      for (int k = 0; k < kPackets; ++k) {
        if (Mask(k) != 0) packets[k] = *reinterpret_cast<const Wide*>(base + Column(k));
      }
#pragma unroll
      for (int k = 0; k < kPackets; ++k) packets[k].Unpack(values[k]);
      return;
    }
#pragma unroll
    for (int i = 0; i < kPackets * kElements; ++i) {
      const int k = i / kElements;
      const int j = i % kElements;
      values[k][j] = present && (masks_ >> i & 1) ? static_cast<float>(base[(Column(k) + j) * operand.depth_stride]) : absent;
    }
  }

  const WalkArgs& args_;
  int first_row_;
  int column_;
  int stream_stride_;
  uint32_t masks_;
  int64_t offset_;
};

}  // namespace normd::internal

#endif  // KERNELS_CUDA_ROWS_WALK_CUH_
