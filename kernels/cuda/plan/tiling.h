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
  int slices;  // The partials that a block has for each channel.
  int steps;   // The packets of the busiest thread.
  int slots;   // The steps that stay in shared memory.
  int held;    // The steps that stay in registers.
  // The packets of one step that differ in their channels.
  int channel_packets;
  int samples;   // Under padding, the most samples that one block meets.
  bool aligned;  // No packet straddles an edge.
  // On the split tier, the second launch merges the partials itself, so there is no third.
  bool collects;
  bool one_pass;  // Backward writes dx on the way down, since its statistics are frozen or summed.
  bool frozen;    // The kernel for frozen statistics.
  bool extended;  // Only a variant that runs anything can run it.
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
  // Byte offsets into the family's own memory, which starts with the terms of a small daddend.
  struct {
    size_t exchange_pairs;
    size_t exchange_counts;
    size_t end;
  } memory;

  int groups() const { return parts > 1 ? 1 : width / static_cast<int>(dense.depth); }
  int team() const { return parts * splits; }
  int64_t blocks() const { return dense.outer * teams_per_outer * team(); }
  // The threads of a block that share a channel.
  int sharers() const {
    return walk == TileWalk::kRuns ? runs.threads_per_channel
                                   : interleaved.rows_per_step * interleaved.fold;
  }
  const SmallAxes& axes() const { return dense.axes; }
  bool ragged() const { return !aligned || interleaved.fold > 1 || extended; }
  Features features() const { return ragged() ? Features{kEdges} : Features{}; }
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
  int addend;

  const SmallAxes& axes() const { return dense.axes; }
  static int team() { return 1; }
  static Features features() { return {}; }
};

// How a block's threads share its rows.
struct RowShare {
  Rows rows;
  bool aligned;            // No packet straddles two rows.
  bool parameters_packed;  // A row's parameters can be read in whole packets.
  int threads_per_row;
  int packets_per_thread;
  int rows_per_step;
  bool across;  // The rows are the columns of the Columns layout.

  const SmallAxes& axes() const { return rows.axes; }
  Features features() const {
    Features features;
    features.Set(kEdges, !aligned || !parameters_packed);
    features.Set(kStrided, rows.gapped || rows.sets > 1 || across);
    features.Set(kAcross, across);
    return features;
  }
};

// The rows of a set are taken in turn by `splits` teams, and each block of a team takes one of a
// row's `parts`.
struct RowsTiling : RowShare {
  int parts;
  int splits;
  int steps;
  int stages;    // The steps that are in flight.
  bool rereads;  // ColumnSum finds dscale and dbias from a second reading.
  RowsShared shared;

  int team() const { return parts; }
};

// A block takes one step of rows, straight into registers.
struct DirectTiling : RowShare {
  static int team() { return 1; }
};

// A tile is `width` positions at their whole depth, and a block takes up to `rounds` tiles.
struct ColumnsTiling {
  Columns columns;
  bool aligned;  // No packet straddles an edge.
  int width;
  int threads_per_row;
  int rows_per_step;
  int steps;
  int rounds;
  ColumnsShared shared;

  int64_t tiles_per_outer() const { return (columns.inner + width - 1) / width; }
  int64_t tiles() const { return columns.outer * tiles_per_outer(); }
  const SmallAxes& axes() const { return columns.axes; }
  Features features() const { return aligned ? Features{} : Features{kEdges}; }
  static int team() { return 1; }
};

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes;
  int resident;       // The blocks that fit one multiprocessor.
  bool admits_early;  // The next kernel may start beside this one.
  int early_blocks;   // As in Operation.
};

struct Tiling {
  cuda::Tier tier;
  Types types;
  Grid grid;
  std::variant<TileTiling, SlabTiling, RowsTiling, DirectTiling, ColumnsTiling> family;

  template <typename Family>
  const Family* As() const {
    return std::get_if<Family>(&family);
  }
  const SmallAxes& axes() const {
    return std::visit([](const auto& own) -> const SmallAxes& { return own.axes(); }, family);
  }
  // The blocks that pool their sums for one statistic.
  int team() const {
    return std::visit([](const auto& own) { return own.team(); }, family);
  }
  bool collects() const { return As<TileTiling>() != nullptr && As<TileTiling>()->collects; }
  bool one_pass() const { return As<TileTiling>() != nullptr && As<TileTiling>()->one_pass; }
  bool frozen() const { return As<TileTiling>() != nullptr && As<TileTiling>()->frozen; }
  // Whether one launch leaves partials for a step of the general path, and another applies.
  bool defers() const { return tier == cuda::Tier::kSplit && !collects() && !one_pass(); }
  // What the tiling adds to the features of its task.
  Features features() const {
    return std::visit([](const auto& own) { return own.features(); }, family);
  }
  // The workspace that the family lays out for itself.
  size_t family_bytes() const {
    return As<TileTiling>() != nullptr ? As<TileTiling>()->memory.end : 0;
  }
};

inline RegisterCache RegisterCacheOf(const TileTiling& tile, int threads) {
  if (tile.held == 0) return RegisterCache::kNone;
  return threads <= MostThreads(RegisterCache::kNarrowBlock) ? RegisterCache::kNarrowBlock
                                                             : RegisterCache::kWideBlock;
}

using TilingVisitor = absl::FunctionRef<void(const Tiling&)>;

// Visits every tiling that is worth considering. All of them are correct and fit the device, and
// they differ only in speed. A tiling of the split tier serves both of its launches.
void ForEachTiling(const Task& task, const cuda::DeviceInfo& device, TilingVisitor visit);

// The families behind ForEachTiling. Each needs its layout, and rows can also take that of columns.
void ForEachTileTiling(const Task& task, const cuda::DeviceInfo& device, TilingVisitor visit);
void ForEachSlabTiling(const Task& task, const Dense& dense, const cuda::DeviceInfo& device,
                       TilingVisitor visit);
void ForEachRowsTiling(const Task& task, const cuda::DeviceInfo& device, TilingVisitor visit);
void ForEachColumnsTiling(const Task& task, const cuda::DeviceInfo& device, TilingVisitor visit);

std::span<const Variant> VariantsOf(const Tiling& tiling, bool backward);

const char* WalkName(const Tiling& tiling);

// One line that tells a task's tilings apart.
std::string Describe(const Tiling& tiling);

}  // namespace normd::internal

#endif  // KERNELS_CUDA_PLAN_TILING_H_
