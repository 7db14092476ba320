// How one launch of a tuned kernel shares out a dense problem.

#ifndef KERNELS_CUDA_PLAN_TILING_H_
#define KERNELS_CUDA_PLAN_TILING_H_

#include <cstdint>

#include "kernels/problem/dense.h"
#include "normd/kernels/device_info.h"

namespace normd::internal {

enum class Walk : uint8_t {
  kRuns,         // A thread stays in one channel and moves along its runs.
  kInterleaved,  // A thread holds a packet of channels and moves down the rows.
  kRows,         // As interleaved, but every row is a statistic of its own.
};

inline constexpr int kWarp = 32;
inline constexpr int kMaxThreads = 512;

// Packets that a thread keeps in flight, for each tensor that it reads.
inline constexpr int kForwardDepth = 8;
inline constexpr int kBackwardDepth = 4;
inline constexpr int kMaxRowStages = 4;
inline constexpr int kMaxRereadRows = 4096;

// Steps of x that an early block asks for. More would leave L2 before their turn.
inline constexpr int kEarlySteps = 4;

// Rows that one thread merges when the interleaved walk gathers its sums.
inline constexpr int kRowsPerSlice = 8;

// Per-channel arrays that a block keeps in shared memory.
inline constexpr int kTableColumns = 5;

// Elements in a packet, the unit in which threads read and write.
NORMD_HOST_DEVICE constexpr int PacketElements(int element_bytes) {
  return element_bytes == 4 ? 4 : 8;
}

// How many threads of a kernel fit a multiprocessor's registers. The kernels'
// launch bounds enforce this, so the planner can count on it.
NORMD_HOST_DEVICE constexpr int ResidentThreads(Walk walk, bool backward, int elements_per_thread) {
  const bool lean =
      walk == Walk::kRuns || elements_per_thread <= 4 || (!backward && elements_per_thread <= 16);
  return lean ? 2 * kMaxThreads : kMaxThreads;
}

// A block that has a multiprocessor to itself can hold packets in its spare
// registers too. The fewer threads it may have, the more are spare.
enum class Hold : uint8_t { kNone, kWideBlock, kNarrowBlock };
inline constexpr Hold kHolds[] = {Hold::kNone, Hold::kWideBlock, Hold::kNarrowBlock};

NORMD_HOST_DEVICE constexpr int MostThreads(Hold hold) {
  return hold == Hold::kNarrowBlock ? kMaxThreads / 2 : kMaxThreads;
}

// With any more, the compiler would spill.
NORMD_HOST_DEVICE constexpr int MostHeldSteps(Hold hold, bool backward) {
  if (hold == Hold::kNarrowBlock) return backward ? 18 : 42;
  if (hold == Hold::kWideBlock) return backward ? 4 : 15;
  return 0;
}

// For a tile kernel's launch bounds.
NORMD_HOST_DEVICE constexpr int LeastBlocks(Hold hold, Walk walk, bool backward, int packet) {
  return hold == Hold::kNone ? ResidentThreads(walk, backward, packet) / kMaxThreads : 1;
}

// Byte offsets into a block's shared memory, which starts with its packets.
struct SharedLayout {
  int table;
  int table_pitch;    // In floats.
  int scratch;        // Two planes of [row][channel].
  int scratch_pitch;  // In floats.
  int scratch_plane;  // In floats.
  int partials;       // [channel][slice]
  int inbox;          // [group][member], filled by the cluster.
  int arrivals;       // The barrier that counts the inbox's bytes.
  int totals;         // [group]
  int bytes;
};

// A tile is `width` channels: whole groups, or one of a group's `parts`. Its
// rows (for runs, its packets) are cut into `splits` pieces of `span` each,
// and a block takes one piece. The parts * splits blocks that share statistics
// are a team.
struct Tiling {
  Dense dense;
  Walk walk;
  cuda::Tier tier;
  int threads;
  int width;
  int parts;
  int splits;
  int span;
  int units;  // Teams for each outer index.
  // Runs: threads for each channel. Otherwise: threads across a row.
  int lanes;
  int rows_per_step;
  // Rows that are taken as one, to fill whole packets.
  int fold;
  int packets_per_run;
  int slices;               // Partials that the block has for each channel.
  int elements_per_thread;  // In each step.
  int steps;                // Of the busiest thread.
  int slots;                // Steps that stay in shared memory.
  int held;                 // And in registers.
  int streams;              // Tensors that are read.
  bool aligned;             // No packet straddles an edge.
  int resident;             // Blocks on one multiprocessor.
  bool rereads;             // Rows: ColumnSum finds dscale and dbias.
  bool admits_early;        // The next kernel may start beside this one.
  int early_blocks;         // The first so many ask L2 for x while they wait for the last kernel.
  bool slab;                // Interleaved, by the short kernel for one small statistic.
  SharedLayout shared;

  int groups() const { return parts > 1 ? 1 : width / static_cast<int>(dense.depth); }
  int team() const { return parts * splits; }
  int64_t blocks() const { return dense.outer * units * team(); }
  bool ragged() const { return !aligned || fold > 1; }
  Hold hold() const {
    if (held == 0) return Hold::kNone;
    return threads <= MostThreads(Hold::kNarrowBlock) ? Hold::kNarrowBlock : Hold::kWideBlock;
  }
};

}  // namespace normd::internal

#endif  // KERNELS_CUDA_PLAN_TILING_H_
