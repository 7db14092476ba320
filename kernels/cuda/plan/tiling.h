// How one launch of a tuned kernel shares out a problem. docs/kernels.md has a picture of each.

#ifndef KERNELS_CUDA_PLAN_TILING_H_
#define KERNELS_CUDA_PLAN_TILING_H_

#include <cstdint>
#include <string>
#include <variant>

#include "absl/functional/function_ref.h"
#include "kernels/cuda/plan/task.h"
#include "normd/kernels/device_info.h"

namespace normd::internal {

// A tile is `width` channels: whole groups, or one of a group's `parts`. It is cut into `splits`
// pieces, and a block takes one piece. The parts * splits blocks that share statistics are a team.
struct TileTiling {
  Dense dense;
  TileWalk walk;
  int width;
  int parts;
  int splits;
  int teams_per_outer;
  int slices;    // The partials that a block has for each channel.
  int steps;     // The packets of the busiest thread.
  int slots;     // The steps that stay in shared memory.
  int held;      // The steps that stay in registers.
  bool aligned;  // No packet straddles an edge.
  struct {
    int threads_per_channel;
    int packets_per_run;
  } runs;
  struct {
    int threads_per_row;
    int rows_per_step;
    int fold = 1;  // The rows that are taken as one, to fill whole packets.
  } interleaved;
  TileShared shared;

  int groups() const { return parts > 1 ? 1 : width / static_cast<int>(dense.depth); }
  int team() const { return parts * splits; }
  int64_t blocks() const { return dense.outer * teams_per_outer * team(); }
  bool ragged() const { return !aligned || interleaved.fold > 1; }
};

// A block takes one small channels-last statistic whole.
struct SlabTiling {
  Dense dense;
  int threads_per_row;
  int rows_per_step;
  int steps;
  int writers;  // The blocks that each find the statistic and share out the writing.
  // Byte offsets into shared memory.
  int table;
  int partials;
};

// Every row is a statistic, and a block takes `rows_per_step` of them at a time. The rows of a set
// share their parameters, and `splits` blocks take them in turn.
struct RowsTiling {
  Dense dense;  // A set for each outer index, and a row for each row.
  int elements_per_thread;
  int threads_per_row;
  int packets_per_thread;
  int rows_per_step;
  int splits;
  int steps;
  int stages;    // The steps that are in flight.
  bool aligned;  // No packet straddles two rows.
  bool rereads;  // ColumnSum finds dscale and dbias from a second reading.
  int scratch;   // A byte offset into shared memory.
};

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes;
  int resident;       // The blocks that fit one multiprocessor.
  bool admits_early;  // The next kernel may start beside this one.
  int early_blocks;   // The first so many ask L2 for x while the kernel before drains.
};

struct Tiling {
  cuda::Tier tier;
  Types types;
  Grid grid;
  std::variant<TileTiling, SlabTiling, RowsTiling> family;

  template <typename Family>
  const Family* As() const {
    return std::get_if<Family>(&family);
  }
  const Dense& dense() const {
    return std::visit([](const auto& own) -> const Dense& { return own.dense; }, family);
  }
  // The blocks that pool their sums for one statistic.
  int team() const { return As<TileTiling>() != nullptr ? As<TileTiling>()->team() : 1; }
};

inline Hold HoldOf(const TileTiling& tile, int threads) {
  if (tile.held == 0) return Hold::kNone;
  return threads <= MostThreads(Hold::kNarrowBlock) ? Hold::kNarrowBlock : Hold::kWideBlock;
}

using TilingVisitor = absl::FunctionRef<void(const Tiling&)>;

// Visits every tiling that is worth considering. All of them are correct and fit the device, and
// they differ only in speed. A tiling of the split tier serves both of its launches.
void ForEachTiling(const Task& task, const cuda::DeviceInfo& device, TilingVisitor visit);

// The families behind ForEachTiling. The last returns whether its family suits the task.
void ForEachTileTiling(const Task& task, const cuda::DeviceInfo& device, TilingVisitor visit);
void ForEachSlabTiling(const Task& task, const Dense& dense, const cuda::DeviceInfo& device,
                       TilingVisitor visit);
bool ForEachRowsTiling(const Task& task, const cuda::DeviceInfo& device, TilingVisitor visit);

// One line that tells a task's tilings apart.
std::string Describe(const Tiling& tiling);

}  // namespace normd::internal

#endif  // KERNELS_CUDA_PLAN_TILING_H_
