#ifndef KERNELS_CUDA_ROWS_WALK_CUH_
#define KERNELS_CUDA_ROWS_WALK_CUH_

#include "kernels/cuda/cluster.cuh"
#include "kernels/cuda/pick.h"
#include "kernels/cuda/rows/row.cuh"

namespace normd::internal {

// The same arguments, with what `kCode` promises of them written as constants. The compiler then
// drops the branches on those.
template <RowsCode kCode, bool kBackward>
NORMD_DEVICE decltype(auto) Narrowed(const RowsArgs& given) {
  if constexpr (IsUsual(kCode)) {
    RowsArgs args = given;
    Operation& op = args.op;
    op.reduces = op.applies = true;
    op.residual.data = op.dresidual.data = op.daddend.data = nullptr;
    if (kCode == RowsCode::kUsual) op.sum.data = op.dsum.data = nullptr;
    if (kCode == RowsCode::kUsual || kBackward) op.addend = {};
    op.partials = nullptr;
    op.given_sums = nullptr;
    return args;
  } else {
    return given;
  }
}

// The walk for parameters that differ along the statistic, as in layer norm. Some threads share a
// row, or a part of a wide one, and each holds up to kPackets of its packets. They keep those
// columns from row to row, and so keep their parameters and parameter sums in registers, while
// later rows arrive in shared memory.
template <Types kTypes, RowsCode kCode, bool kBackward>
class RowsWalk {
  static constexpr bool kPlain = kCode != RowsCode::kAny;
  using Move = Mover<kTypes, kPlain>;
  static constexpr int kElements = Move::kElements;

 public:
  static constexpr int kPackets = RowsElementsPerThread(kBackward) / kElements;
  using PerColumn = float[kPackets][kElements];

  // A row whose packets have landed, or, if `exists` is false, no row.
  struct Row {
    bool exists;
    int statistic;
    Slot stage;
  };

  NORMD_DEVICE explicit RowsWalk(const RowsArgs& args)
      : set(static_cast<int>(blockIdx.x)),
        row(static_cast<int>(threadIdx.x)),
        args_(args),
        op_(args.op) {
    part = args.parts.Peel(set);
    split = args.splits.Peel(set);
    lane = args.threads_per_row.Peel(row);
    first_statistic_ = set * args.rows_per_set + split * args.rows_per_step + row;
    const uint32_t start = static_cast<uint32_t>(first_statistic_) * args.width;
    column_ = (part * args.packets_per_thread * args.threads_per_row.value + lane) * kElements -
              (kPlain ? 0 : static_cast<int>(start & (kElements - 1)));
#pragma unroll
    for (int k = 0; k < kPackets; ++k) {
      if (k < args.packets_per_thread)
        masks_ |= MaskOf<kElements>(Column(k), args.width) << (k * kElements);
    }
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
  NORMD_DEVICE int FirstStatistic() const { return first_statistic_; }
  NORMD_DEVICE int StatisticStep() const { return args_.splits.value * args_.rows_per_step; }
  NORMD_DEVICE bool Exists(int statistic) const {
    return statistic < (set + 1) * args_.rows_per_set;
  }

  // Where a row's value lies in a tensor of statistics.
  NORMD_DEVICE int PlaceIn(const SmallOperand& operand, int statistic) const {
    return IsUsual(kCode) ? statistic : Position(op_, statistic, 0).In(operand);
  }

  // Calls visit(k) for each packet that this thread holds.
  template <typename Visit>
  NORMD_DEVICE void ForEachPacket(const Visit& visit) const {
#pragma unroll
    for (int k = 0; k < kPackets; ++k) {
      if (!Holds(k)) break;
      visit(k);
    }
  }

  NORMD_DEVICE void Read(const FullOperand& input, const Row& of, PerColumn& values) const {
    Move::ReadEach(input, [&](const auto& read) {
      ForEachPacket([&](int k) { read(SlotOf(of.stage, k), values[k]); });
    });
  }

  // Reads x + addend.
  NORMD_DEVICE void ReadX(const Row& of, PerColumn& values) const {
    if (!op_.adds()) return Read(op_.x, of, values);
    ForEachPacket(
        [&](int k) { Move::ReadSum(op_, SlotOf(of.stage, k), SlotOf(of.stage, k), values[k]); });
  }

  // Adds an input, if the launch has it.
  NORMD_DEVICE void Add(const FullOperand& input, const Row& of, PerColumn& values) const {
    if (input.data == nullptr) return;
    ForEachPacket([&](int k) { Move::Add(input, SlotOf(of.stage, k), values[k]); });
  }

  NORMD_DEVICE void Store(const FullOperand& output, const RowStrides& strides, const Row& of,
                          const PerColumn& values) const {
    const int64_t start = RowStart(args_, strides, of.statistic);
    Move::StoreEach(op_, output, [&](const auto& store) {
      ForEachPacket([&](int k) { store(start + Column(k), Mask(k), values[k]); });
    });
  }

  NORMD_DEVICE Slot SlotOf(Slot stage, int k) const {
    return stage + k * Threads() * Move::kSlotPitch;
  }

  // This comes before any other access to global memory.
  NORMD_DEVICE void Start() const {
    if (op_.exchange == Exchange::kCluster) {
      InboxOf(0).Open();
      InboxOf(1).Open();
      Inbox::AnnounceOpen();
    }
    if (IsEarly(op_) && Exists(first_statistic_)) {
      const int64_t start = RowStart(args_, args_.x_strides, first_statistic_);
      ForEachPacket([&](int k) { PrefetchToL2(op_.x, start + Column(k)); });
    }
    Enter(op_);
#pragma unroll 1
    for (int i = 0; i < args_.stages; ++i)
      Prefetch(first_statistic_ + i * StatisticStep(), first_ + i * StagePitch());
    if (op_.exchange == Exchange::kCluster) Inbox::AwaitOpen();
  }

  // Every thread of the block, and of its cluster, makes the same number of calls.
  template <typename Use>
  NORMD_DEVICE void ForEachRow(Use use) {
    const int stages = args_.stages;
    Row here{true, first_statistic_, first_};
#pragma unroll 1
    for (; Exists(here.statistic - row); ++round_) {
      static_assert(kMaxRowStages == 4);
      AwaitCopies<3>();
      if (stages <= 3) AwaitCopies<2>();
      if (stages <= 2) AwaitCopies<1>();
      if (stages <= 1) AwaitCopies<0>();
      // The longer loops have no registers for what follows from the column and the masks.
      if constexpr (!IsUsual(kCode)) {
        OptimizationBarrier(column_);
        OptimizationBarrier(masks_);
      }
      here.exists = Exists(here.statistic);
      use(here);
      Prefetch(here.statistic + stages * StatisticStep(), here.stage);
      here.statistic += StatisticStep();
      here.stage =
          here.stage == first_ + (stages - 1) * StagePitch() ? first_ : here.stage + StagePitch();
    }
  }

  // Gives every thread of a row the merger of their partials. If a later launch is to merge the
  // row's parts, this leaves the block's partial for it.
  template <typename P>
  NORMD_DEVICE P MergeRow(const Row& of, const P& own) const {
    // Taking two areas and two inboxes in turn saves a second barrier.
    const int turn = round_ & 1;
    P* area = SharedAt<P>(args_.shared.warps) + turn * (kMaxThreads / kWarp);
    const P total = MergeRowInBlock(args_, row, lane, area, own);
    const int parts = args_.parts.value;
    if (op_.partials != nullptr && of.exists && lane == 0)
      op_.partials[int64_t{of.statistic} * parts + part] = total.Widen(op_.x_quant_scale);
    if (op_.exchange != Exchange::kCluster) return total;
    if (lane < parts)
      InboxOf(turn).Send(lane, part, {total.Pair().x, total.Pair().y, total.Count(), 0});
    const float4* messages = InboxOf(turn).Receive(parts, round_ >> 1);
    const int index = lane & ((1 << args_.part_shift) - 1);
    const float4 message = index < parts ? messages[index] : float4{};
    return P::FromPair(message.z, {message.x, message.y}).MergeLanes(args_.part_shift);
  }

  NORMD_DEVICE void LoadParameters(const SmallOperand& operand, float absent,
                                   PerColumn& values) const {
#pragma unroll
    for (int i = 0; i < kPackets * kElements; ++i) values[i / kElements][i % kElements] = absent;
    if (operand.data == nullptr) return;
    if constexpr (!kPlain) {
      if (operand.dtype == DType::kFloat64) return LoadAs<double>(operand, values);
    }
    WithParameterType(operand, [&]<typename T>(T) { LoadAs<T>(operand, values); });
  }

  NORMD_DEVICE void LoadScale(PerColumn& scale) const {
    LoadParameters(op_.scale, 1, scale);
    if (op_.scale_offset == 0) return;
#pragma unroll
    for (int i = 0; i < kPackets * kElements; ++i)
      scale[i / kElements][i % kElements] += op_.scale_offset;
  }

  int set;
  int split;
  int part;
  int row;  // Among those that the block takes in one step.
  int lane;

 private:
  NORMD_DEVICE int StagePitch() const {
    return args_.packets_per_thread * Threads() * Move::kSlotPitch;
  }

  NORMD_DEVICE Inbox InboxOf(int turn) const {
    return {args_.shared.inboxes + turn * args_.parts.value * Inbox::kMessageBytes,
            args_.shared.arrivals + turn * static_cast<int>(sizeof(uint64_t))};
  }

  NORMD_DEVICE void Fetch(const FullOperand& input, const RowStrides& strides, int statistic,
                          Slot stage) const {
    const int64_t start = RowStart(args_, strides, statistic);
    Move::FetchEach(op_, input, op_.applies, [&](const auto& fetch) {
      ForEachPacket([&](int k) { fetch(start + Column(k), SlotOf(stage, k)); });
    });
  }

  NORMD_DEVICE void Prefetch(int statistic, Slot stage) const {
    if (Exists(statistic)) {
      Fetch(op_.x, args_.x_strides, statistic, stage);
      if (kBackward) Fetch(op_.dy, args_.dy_strides, statistic, stage);
      if (op_.adds()) Fetch(op_.addend, args_.addend_strides, statistic, stage);
      if (kBackward && op_.dsum.data != nullptr)
        Fetch(op_.dsum, args_.dsum_strides, statistic, stage);
      if (op_.residual.data != nullptr)
        Fetch(op_.residual, args_.residual_strides, statistic, stage);
    }
    CommitCopies();
  }

  // All the loads are started before the first is converted.
  template <typename T>
  NORMD_DEVICE void LoadAs(const SmallOperand& operand, PerColumn& values) const {
    const T* base = static_cast<const T*>(operand.data) +
                    Position(op_, set * args_.rows_per_set, 0).In(operand);
    if constexpr (kPlain) {
      using Wide = Packet<T, kElements>;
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
  const Operation& op_;
  const Slot first_ = Move::FirstSlot();
  int first_statistic_;
  int column_;
  int round_ = 0;
  uint32_t masks_ = 0;
};

// Returns pick(types, code), with each as a constant.
template <typename Pick>
const void* PickRows(Types types, RowsCode code, const Pick& pick) {
  return PickTypes(types, [&](auto some_types) {
    return PickAmong<RowsCode::kAny, RowsCode::kPlain, RowsCode::kUsual, RowsCode::kSkip>(
        code, [&](auto a_code) { return pick(some_types, a_code); });
  });
}

}  // namespace normd::internal

#endif  // KERNELS_CUDA_ROWS_WALK_CUH_
