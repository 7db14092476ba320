// Lists the tilings of the rows walk.

#include <bit>

#include "kernels/cuda/plan/fit.h"

namespace normd::internal {
namespace {

bool CanReread(const Task& task, const Dense& dense) {
  const Form& form = task.form;
  const auto per_column = [&](Operand out) {
    return !form.has(out) || form.axes[dense.depth_axis].stride[out] != 0;
  };
  return task.backward && form.has_parameter_gradients() && per_column(kDscale) &&
         per_column(kDbias) && form.settings.activation == Activation::kNone && dense.outer == 1 &&
         dense.rows <= kMaxRereadRows;
}

bool Offer(const Task& task, const cuda::DeviceInfo& device, RowsTiling t, bool only_rereading,
           TilingVisitor visit) {
  const int threads = t.rows_per_step * t.threads_per_row;
  const int stage = threads * t.packets_per_thread * task.packet() * task.Bytes(task.reads);
  // Backward, the packets' memory is reused to add up the parameter sums.
  const int sums = task.backward ? t.rows_per_step * static_cast<int>(t.dense.depth) * 8 : 0;
  SharedLayout layout(std::max(stage * t.stages, sums));
  t.scratch = layout.Take(2 * (kMaxThreads / kWarp) * 16);
  const int resident = ResidentBlocks(device, threads, layout.bytes(),
                                      RowsResidentThreads(task.backward, t.elements_per_thread));
  if (resident == 0) return false;
  const int64_t all_steps = CeilDiv<int64_t>(t.dense.rows, t.rows_per_step);
  int64_t period = Period(t.dense.depth, task.packet());
  period /= std::gcd(period, t.rows_per_step);
  for (const int waves : {1, 3, 8, 20}) {
    int64_t splits = int64_t{device.multiprocessors} * resident * waves / t.dense.outer;
    splits =
        std::max(splits - splits % period, RoundUp(CeilDiv<int64_t>(all_steps, kMaxSteps), period));
    splits = std::min(splits, all_steps);
    if (splits == t.splits) break;
    t.splits = static_cast<int>(splits);
    t.steps = static_cast<int>(CeilDiv(all_steps, splits));
    for (const bool rereads : {false, true}) {
      if (rereads ? !CanReread(task, t.dense) : only_rereading) continue;
      t.rereads = rereads;
      Grid grid = MakeGrid(task, device, t.dense.outer * splits, threads, layout.bytes(), resident);
      grid.admits_early |= rereads;
      // Many waves of rows end so gradually that what was asked of L2 is gone again.
      if (grid.blocks > grid.early_blocks) grid.early_blocks = 0;
      visit({cuda::Tier::kBlock, task.types, grid, t});
    }
  }
  return true;
}

}  // namespace

bool ForEachRowsTiling(const Task& task, const cuda::DeviceInfo& device, TilingVisitor visit) {
  Dense dense = task.dense;
  if (dense.length > 1 || dense.rows > 1 || dense.depth_axis < 0 || task.has_int8()) return false;
  dense.rows = StatisticsPerParameterSet(task.form, dense);
  dense.outer = dense.groups / dense.rows;
  dense.groups = 1;
  // A block loads its parameters once, and needs rows to spread that over.
  if (dense.rows < 4 && dense.outer > 1) return false;
  const int64_t packets = PacketsToCover(dense.depth, dense.depth, task.packet());
  bool found = false;
  for (const int elements : {16, 32}) {
    const int64_t lanes = CeilDiv<int64_t>(packets, elements / task.packet());
    if (lanes > kMaxThreads) continue;
    // With sums for each column, the larger size spills registers.
    const bool spills = found && task.backward;
    RowsTiling t{.dense = dense, .elements_per_thread = elements};
    t.aligned = dense.depth % task.packet() == 0;
    t.threads_per_row = static_cast<int>(lanes < kWarp ? std::bit_ceil<uint64_t>(lanes)
                                                       : RoundUp<int64_t>(lanes, kWarp));
    t.packets_per_thread = static_cast<int>(CeilDiv<int64_t>(packets, t.threads_per_row));
    for (const int threads : kThreadCounts) {
      if (threads < t.threads_per_row || threads / t.threads_per_row == t.rows_per_step) continue;
      t.rows_per_step = threads / t.threads_per_row;
      for (t.stages = 1; t.stages <= (task.backward ? 3 : kMaxRowStages); ++t.stages)
        found |= Offer(task, device, t, spills, visit);
    }
  }
  return found;
}

}  // namespace normd::internal
