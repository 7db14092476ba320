// Lists the tilings of the slab kernel.

#include "kernels/cuda/plan/fit.h"

namespace normd::internal {
namespace {

// Past this the loops outweigh what the slab kernel saves around them.
constexpr int kMaxSlabSteps = 7;

}  // namespace

void ForEachSlabTiling(const Task& task, const Dense& dense, const cuda::DeviceInfo& device,
                       TilingVisitor visit) {
  const Form& form = task.form;
  const int packet = PacketElements(task.types());
  if (task.backward || !task.reduces || !task.applies || form.has(kRunningMean) ||
      FindVariant(kSlabVariants, task.types(), task.features()) == nullptr ||
      dense.depth % packet != 0 || dense.depth > kMaxWidth || form.statistics > kMaxCount) {
    return;
  }
  // A full chip is bound by memory, and then neighbours must not share sectors.
  const bool full = form.statistics > device.multiprocessors;
  if (full && dense.depth * task.x_bytes() % 32 != 0) return;
  SlabTiling t{.dense = dense, .threads_per_row = static_cast<int>(dense.depth / packet)};
  for (const int most_threads : kThreadCounts) {
    const int most_steps = full || most_threads == kMaxThreads ? kMaxSlabSteps : 2;
    const int most_rows = most_threads / t.threads_per_row;
    if (dense.rows > most_rows * most_steps) continue;
    t.steps = static_cast<int>(CeilDiv<int64_t>(dense.rows, most_rows));
    t.rows_per_step = static_cast<int>(CeilDiv<int64_t>(dense.rows, t.steps));
    t.writers = full ? 1 : std::min<int>(t.steps, device.multiprocessors / form.statistics);
    const int threads = RoundUp(t.threads_per_row * t.rows_per_step, kWarp);
    SharedLayout layout(threads * t.steps * 16);
    t.table = layout.Take(2 * static_cast<int>(dense.depth) * 4);
    t.partials = layout.Take(kMaxThreads / kWarp * 16);
    t.addend = layout.Take(dense.small_addend ? threads * 16 : 0);
    const int resident = ResidentBlocks(device, threads, layout.bytes(), 2 * kMaxThreads);
    if (resident == 0) return;
    return visit(
        {cuda::Tier::kBlock, task.types(),
         MakeGrid(task, device, form.statistics * t.writers, threads, layout.bytes(), resident),
         t});
  }
}

}  // namespace normd::internal
