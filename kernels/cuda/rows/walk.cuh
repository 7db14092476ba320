#ifndef KERNELS_CUDA_ROWS_WALK_CUH_
#define KERNELS_CUDA_ROWS_WALK_CUH_

#include "kernels/cuda/cluster.cuh"
#include "kernels/cuda/rows/row.cuh"

namespace normd::internal {

// The walk for parameters that differ along the statistic, as in layer norm. Some threads share a
// row, or a part of a wide one, and each holds up to kPackets of its packets. They keep those
// columns from row to row, and so keep their parameters and parameter sums in registers, while
// later rows arrive in shared memory.
template <typename V, bool kBackward>
class RowsWalk {
  static constexpr bool kPlain = !V::Can(kEdges);
  using Move = Mover<V>;
  static constexpr int kElements = V::kElements;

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
    first_statistic_ = set * args.rows_per_set + split * args.rows_per_step.value + row;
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
    return kPlain ? kFullMask<kElements> : masks_ >> (k * kElements) & kFullMask<kElements>;
  }
  NORMD_DEVICE bool Holds(int k) const {
    return (masks_ & (kFullMask<kElements> << (k * kElements))) != 0;
  }
  NORMD_DEVICE int FirstStatistic() const { return first_statistic_; }
  NORMD_DEVICE int StatisticStep() const { return args_.splits.value * args_.rows_per_step.value; }
  NORMD_DEVICE bool Exists(int statistic) const {
    return statistic < (set + 1) * args_.rows_per_set;
  }

  NORMD_DEVICE bool reduces() const { return !V::Can(kPartOfCall) || op_.reduces; }
  NORMD_DEVICE bool applies() const { return !V::Can(kPartOfCall) || op_.applies; }

  // Calls visit(k) for each packet that this thread holds.
  template <typename Visit>
  NORMD_DEVICE void ForEachPacket(const Visit& visit) const {
#pragma unroll
    for (int k = 0; k < kPackets; ++k) {
      if (!Holds(k)) break;
      visit(k);
    }
  }

  struct Step : StagedStep<V> {
    int64_t daddend_offset;

    NORMD_DEVICE void Store(Operand output, const float (&values)[kElements]) const {
      const int64_t to = output == kDaddend ? daddend_offset : this->offset;
      Move::Store(this->op, output, to, this->mask, values);
    }
  };

  // Calls visit(k, step) for each packet that this thread holds of a row.
  template <typename Visit>
  NORMD_DEVICE void ForEachStep(const Row& of, const Visit& visit) const {
    const int64_t start = RowStart<V>(args_, kBackward ? kDx : kY, of.statistic);
    const int64_t daddend_start = RowStart<V>(args_, kDaddend, of.statistic);
    ForEachPacket([&](int k) {
      visit(k, Step{{op_, SlotOf(of.stage, k), start + Column(k), Mask(k)},
                    daddend_start + Column(k)});
    });
  }

  // This comes before any other access to global memory.
  NORMD_DEVICE void Start() const {
    if (op_.exchange == Exchange::kCluster) {
      InboxOf(0).Open();
      InboxOf(1).Open();
      Inbox::AnnounceOpen();
    }
    if (IsEarly(op_) && Exists(first_statistic_)) {
      const int64_t start = RowStart<V>(args_, kX, first_statistic_);
      ForEachPacket([&](int k) { PrefetchToL2(op_[kX], start + Column(k)); });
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
      if constexpr (V::Can(kResidual)) {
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
    if (V::Can(kPartOfCall) && op_.partials != nullptr && of.exists && lane == 0)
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
    WithParameterType<V>(operand, [&]<typename T>(T) { LoadAs<T>(operand, values); });
  }

  NORMD_DEVICE void LoadScale(PerColumn& scale) const {
    LoadParameters(op_.scale, 1, scale);
    if (!V::Has(op_, kScaleOffset)) return;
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

  NORMD_DEVICE Slot SlotOf(Slot stage, int k) const {
    return stage + k * Threads() * Move::kSlotPitch;
  }

  NORMD_DEVICE void Prefetch(int statistic, Slot stage) const {
    const auto fetch = [&](Operand input) {
      const int64_t start = RowStart<V>(args_, input, statistic);
      ForEachPacket(
          [&](int k) { Move::Fetch(op_, input, start + Column(k), SlotOf(stage, k), applies()); });
    };
    if (Exists(statistic)) {
      ForEachInput<V, kBackward>(op_, fetch);
      if (V::Has(op_, kResidual)) fetch(kResidual);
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

}  // namespace normd::internal

#endif  // KERNELS_CUDA_ROWS_WALK_CUH_
