// Lists the tilings of the rows family.

#include <bit>

#include "kernels/cuda/plan/fit.h"

namespace normd::internal {
namespace {

using cuda::Tier;

// A narrower row is never shared among blocks.
constexpr int kLeastSharedWidth = 4097;

Rows RowsOf(const Task& task) {
  if (task.layouts.rows) return *task.layouts.rows;
  const Columns& columns = *task.layouts.columns;
  return {.sets = 1,
          .rows_per_set = task.form.statistics,
          .width = columns.depth,
          .alignment = columns.depth,
          .axes = columns.axes};
}

class RowsEnumerator {
 public:
  RowsEnumerator(const Task& task, const cuda::DeviceInfo& device, TilingVisitor visit)
      : task_(task),
        rows_(RowsOf(task)),
        device_(device),
        visit_(visit),
        types_(task.types()),
        packet_(PacketElements(types_)),
        packets_(static_cast<int>(PacketsToCover(rows_.width, rows_.width, packet_))),
        start_{.rows = rows_,
               .aligned = rows_.alignment % packet_ == 0,
               .parameters_packed = IsPacked(kScale) && IsPacked(kBias),
               .across = !task.layouts.rows} {}

  void Run() const {
    // Only packed tensors have their packets at the same places in a row.
    if (rows_.gapped && !start_.aligned) return;
    TryDirect();
    if (start_.across) return;
    const int most = RowsElementsPerThread(task_.backward) / packet_;
    for (const int per_thread : {most, most / 2}) {
      if (packets_ <= kMaxThreads * per_thread && (per_thread == most || packets_ > per_thread))
        TryWholeRows(per_thread);
    }
    for (const int threads : {kMaxThreads / 2, kMaxThreads}) {
      const int parts = CeilDiv(packets_, threads * most);
      if (parts > 1 && rows_.width >= kLeastSharedWidth) TryParts(parts, most);
    }
    // With little shared memory, even those parts may not fit.
    constexpr int kLeastThreads = kThreadCounts[0];
    if (device_.shared_bytes_per_block < 100 << 10 && packets_ > kLeastThreads * most)
      TryParts(CeilDiv(packets_, kLeastThreads * most), most);
  }

 private:
  bool IsPacked(Operand parameter) const {
    const Form& form = task_.form;
    if (!form.has(parameter)) return true;
    const DType dtype = form.dtype[parameter];
    return StrideOn(form, rows_.axes.depth, parameter) == 1 && dtype != DType::kFloat64 &&
           std::ranges::all_of(rows_.axes.kept, [&](int axis) {
             return StrideOn(form, axis, parameter) * SizeOf(dtype) % 16 == 0;
           });
  }

  // The threads of a row merge by shuffles, so they are a power of two or whole warps.
  RowShare Share(int packets, int most_per_thread) const {
    RowShare share = start_;
    const int lanes = CeilDiv(packets, most_per_thread);
    share.threads_per_row =
        lanes < kWarp ? static_cast<int>(std::bit_ceil<unsigned>(lanes)) : RoundUp(lanes, kWarp);
    share.packets_per_thread = CeilDiv(packets, share.threads_per_row);
    return share;
  }

  // Calls visit(threads) for each size of block, with share.rows_per_step set.
  template <typename Visit>
  static void ForEachBlockSize(RowShare& share, const Visit& visit) {
    for (const int threads : kThreadCounts) {
      const int rows = threads / share.threads_per_row;
      if (rows == 0 || rows == share.rows_per_step) continue;
      share.rows_per_step = rows;
      visit(rows * share.threads_per_row);
    }
  }

  void TryDirect() const {
    const Features features = task_.features() | start_.features();
    const Variant* variant = FindVariant(kDirectVariants, types_, features);
    // The variant with edges is only there for misaligned addresses.
    if (task_.backward || features.has(kEdges) || variant == nullptr ||
        (start_.across && rows_.width * task_.layouts.columns->inner > kMaxCount)) {
      return;
    }
    const auto offer = [&](const DirectTiling& t, int partials) {
      const int threads = t.rows_per_step * t.threads_per_row;
      const int resident = ResidentBlocks(device_, threads, partials * kPartialBytes,
                                          DirectResidentThreads(*variant, t.packets_per_thread));
      if (resident == 0) return;
      const int64_t blocks = CeilDiv<int64_t>(task_.form.statistics, t.rows_per_step);
      visit_({Tier::kBlock, types_,
              MakeGrid(task_, device_, blocks, threads, partials * kPartialBytes, resident), t});
    };
    for (int per_thread = 1; per_thread <= DirectMostPackets(*variant, types_); ++per_thread) {
      DirectTiling t{Share(packets_, per_thread)};
      if (!t.across) {
        if (t.packets_per_thread == per_thread)
          ForEachBlockSize(t, [&](int /*threads*/) { offer(t, kMaxThreads / kWarp); });
        continue;
      }
      for (const int rows : {4, 8, 16, 32, 64}) {
        t.rows_per_step = rows;
        t.threads_per_row = RoundUp(CeilDiv(packets_, per_thread), CeilDiv(kWarp, rows));
        t.packets_per_thread = CeilDiv(packets_, t.threads_per_row);
        if (t.packets_per_thread == per_thread && t.threads_per_row <= kMaxThreads / rows)
          offer(t, rows * (t.threads_per_row + 1) + static_cast<int>(rows_.width / 2));
      }
    }
  }

  void TryWholeRows(int per_thread) const {
    RowsTiling t{Share(packets_, per_thread)};
    t.parts = 1;
    ForEachBlockSize(t, [&](int /*threads*/) { TryStages(t, Tier::kBlock); });
  }

  void TryParts(int parts, int per_thread) const {
    RowsTiling t{Share(CeilDiv(packets_, parts), per_thread)};
    t.parts = CeilDiv(packets_, t.threads_per_row * t.packets_per_thread);
    t.rows_per_step = 1;
    const bool clusters = task_.reduces && task_.applies && t.parts <= device_.max_cluster_blocks;
    if (clusters) TryStages(t, Tier::kCluster);
    // A second reading is worth timing only where a cluster would be large.
    if (!clusters || t.parts > 4) TryStages(t, Tier::kSplit);
  }

  void TryStages(RowsTiling t, Tier tier) const {
    const int threads = t.rows_per_step * t.threads_per_row;
    const int elements = threads * t.packets_per_thread * packet_;
    const bool keeps_bias = task_.backward && task_.form.settings.activation != Activation::kNone;
    for (t.stages = 1; t.stages <= kMaxRowStages; ++t.stages) {
      // Backward, the packets' memory is reused to add up the parameter sums.
      const int sums = task_.backward ? elements * 2 * static_cast<int>(sizeof(float)) : 0;
      SharedLayout layout(std::max(elements * task_.Bytes(task_.reads) * t.stages, sums));
      t.shared.warps = layout.Take(2 * (kMaxThreads / kWarp) * kPartialBytes);
      t.shared.inboxes = layout.Take(tier == Tier::kCluster ? 2 * t.parts * kPartialBytes : 0);
      t.shared.arrivals = layout.Take(2 * sizeof(uint64_t));
      t.shared.bias = layout.Take(
          keeps_bias ? threads * RowsElementsPerThread(true) * static_cast<int>(sizeof(float)) : 0);
      const int resident = ResidentBlocks(device_, threads, layout.bytes(), kRowsResidentThreads);
      if (resident > 0) TrySplits(t, tier, layout.bytes(), resident);
    }
  }

  void TrySplits(RowsTiling t, Tier tier, int shared_bytes, int resident) const {
    const int64_t all_steps = CeilDiv<int64_t>(rows_.rows_per_set, t.rows_per_step);
    int64_t period = Period(rows_.width, packet_);
    period /= std::gcd(period, t.rows_per_step);
    const int64_t places = Places(device_, resident, tier == Tier::kCluster ? t.parts : 1);
    for (const int waves : {1, 3, 8, 20}) {
      int64_t splits = places * waves / (rows_.sets * t.parts);
      splits = std::max(splits - splits % period,
                        RoundUp(CeilDiv<int64_t>(all_steps, kMaxSteps), period));
      splits = std::min(splits, all_steps);
      const int64_t blocks = rows_.sets * splits * t.parts;
      if (splits == t.splits || blocks > kMaxCount) continue;
      t.splits = static_cast<int>(splits);
      t.steps = static_cast<int>(CeilDiv(all_steps, splits));
      if (t.stages > t.steps) continue;
      Grid grid = MakeGrid(task_, device_, blocks, t.rows_per_step * t.threads_per_row,
                           shared_bytes, resident);
      t.rereads = false;
      visit_({tier, types_, grid, t});
      if (tier == Tier::kSplit || !CanReread()) continue;
      t.rereads = grid.admits_early = true;
      visit_({tier, types_, grid, t});
    }
  }

  bool CanReread() const {
    const Form& form = task_.form;
    const auto per_column = [&](Operand out) {
      return !form.has(out) || StrideOn(form, rows_.axes.depth, out) != 0;
    };
    return task_.backward && form.has_parameter_gradients() && per_column(kDscale) &&
           per_column(kDbias) && form.settings.activation == Activation::kNone &&
           types_ != Types::kMixed && !form.has(kAddend) && !rows_.gapped && rows_.sets == 1 &&
           rows_.rows_per_set <= kMaxRereadRows;
  }

  const Task& task_;
  const Rows rows_;
  const cuda::DeviceInfo& device_;
  const TilingVisitor visit_;
  const Types types_;
  const int packet_;
  const int packets_;  // Of one row.
  const RowShare start_;
};

}  // namespace

void ForEachRowsTiling(const Task& task, const cuda::DeviceInfo& device, TilingVisitor visit) {
  RowsEnumerator(task, device, visit).Run();
}

}  // namespace normd::internal
