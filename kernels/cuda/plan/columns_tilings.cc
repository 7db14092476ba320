// Lists the tilings of the columns walk.

#include "kernels/cuda/plan/fit.h"

namespace normd::internal {
namespace {

// Fills t.shared, and returns the block's bytes.
int64_t LayOut(const Task& task, int threads, int packet, ColumnsTiling& t) {
  constexpr int kPairBytes = 2 * sizeof(float);
  SharedLayout layout(threads * t.steps * packet * task.Bytes(task.reads));
  ColumnsShared& shared = t.shared;
  shared.parameters = layout.Take(static_cast<int>(t.columns.depth) * kPairBytes);
  shared.table_pitch = t.threads_per_row * packet;
  shared.table = layout.Take(shared.table_pitch * 2 * kPairBytes);
  // The spare places spread the rows over the banks.
  shared.scratch_pitch = RoundUp(t.width, 8) + 4;
  shared.scratch_plane = shared.scratch_pitch * t.rows_per_step;
  shared.scratch = layout.Take(shared.scratch_plane * kPairBytes);
  shared.sums = layout.Take(task.backward ? threads * t.steps * kPairBytes : 0);
  return layout.bytes();
}

void TryRounds(const Task& task, const cuda::DeviceInfo& device, ColumnsTiling t,
               TilingVisitor visit) {
  const int packet = PacketElements(task.types());
  // Backward, one thread loads the statistics of each position.
  const int threads = RoundUp(std::max(t.threads_per_row * t.rows_per_step, t.width), kWarp);
  const auto shared_bytes = static_cast<int>(LayOut(task, threads, packet, t));
  const int resident =
      ResidentBlocks(device, threads, shared_bytes, ColumnsResidentThreads(task.backward, packet));
  if (resident == 0) return;
  for (const int waves : {1, 3, 8, 1000}) {
    const int64_t places = int64_t{device.multiprocessors} * resident * waves;
    const int64_t rounds = std::min<int64_t>(CeilDiv(t.tiles(), places), kMaxSteps);
    if (rounds == t.rounds) continue;
    t.rounds = static_cast<int>(rounds);
    const int64_t blocks = std::max(std::min(places, t.tiles()), CeilDiv(t.tiles(), rounds));
    visit({cuda::Tier::kBlock, task.types(),
           MakeGrid(task, device, blocks, threads, shared_bytes, resident), t});
  }
}

}  // namespace

void ForEachColumnsTiling(const Task& task, const cuda::DeviceInfo& device, TilingVisitor visit) {
  const Columns& columns = *task.layouts.columns;
  const int packet = PacketElements(task.types());
  const int period = Period(columns.inner, packet);
  ColumnsTiling t{.columns = columns, .aligned = period == 1};
  // Where the tensor allows it, tiles end on whole packets and whole 32-byte sectors.
  const int64_t unit =
      t.aligned ? std::gcd<int64_t>(columns.inner, std::max(packet, 32 / task.x_bytes())) : 1;
  for (const int lanes : {2, 4, 8, 16, 32}) {
    const int64_t tiles = CeilDiv<int64_t>(columns.inner, (t.aligned ? lanes : lanes - 1) * packet);
    const auto width = static_cast<int>(RoundUp(CeilDiv(columns.inner, tiles), unit));
    if (width == t.width) continue;
    t.width = width;
    t.threads_per_row =
        static_cast<int>(PacketsToCover(width, std::gcd<int64_t>(columns.inner, width), packet));
    t.steps = 0;
    for (const int threads : kThreadCounts) {
      const int most_rows = threads / t.threads_per_row / period * period;
      if (most_rows == 0) continue;
      const int64_t steps = CeilDiv<int64_t>(columns.depth, most_rows);
      if (steps == t.steps || steps > kMaxSteps) continue;
      t.steps = static_cast<int>(steps);
      t.rows_per_step = static_cast<int>(
          steps == 1 ? columns.depth : RoundUp<int64_t>(CeilDiv(columns.depth, steps), period));
      TryRounds(task, device, t, visit);
    }
  }
}

}  // namespace normd::internal
