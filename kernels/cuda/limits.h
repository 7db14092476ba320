// What the planner and the kernels must agree on.

#ifndef KERNELS_CUDA_LIMITS_H_
#define KERNELS_CUDA_LIMITS_H_

#include <cstdint>

#include "normd/kernels/types.h"

namespace normd::internal {

inline constexpr int kWarp = 32;
inline constexpr int kMaxThreads = 512;

// The types that a kernel is compiled for.
enum class Types : uint8_t {
  // Every tensor of the shape of x has this type.
  kFloat32,
  kFloat16,
  kBFloat16,
  kInt8,
  kFloat16ToInt8,
};
inline constexpr Types kAllTypes[] = {Types::kFloat32, Types::kFloat16, Types::kBFloat16,
                                      Types::kInt8, Types::kFloat16ToInt8};

// The elements in a packet, which is the unit in which threads read and write.
NORMD_HOST_DEVICE constexpr int PacketElements(Types types) {
  return types == Types::kFloat32 ? 4 : 8;
}

// How the blocks that share a statistic pool their sums.
enum class Exchange : uint8_t {
  kNone,
  kCluster,
  kGrid,
  kDeferred,  // Each block leaves a Partial, which a step of the general path merges.
};

// An early block asks L2 for this many steps of x. More would leave L2 before their turn.
inline constexpr int kEarlySteps = 4;

// The tile family.

enum class TileWalk : uint8_t {
  kRuns,         // A thread stays in one channel and moves along its runs.
  kInterleaved,  // A thread holds a packet of channels and moves down the rows.
};

// The steps whose packets a thread keeps in flight.
NORMD_HOST_DEVICE constexpr int StepsInFlight(bool backward) { return backward ? 4 : 8; }

// The rows that one thread merges when the interleaved walk gathers its sums.
inline constexpr int kRowsPerSlice = 8;

// The per-channel arrays that a block keeps in shared memory.
inline constexpr int kTableColumns = 5;

// A block that has a multiprocessor to itself can hold packets in its spare registers too. The
// fewer threads it may have, the more registers are spare.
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

// How many of a kernel's threads fit a multiprocessor's registers. The kernel's launch bounds
// enforce this, so the planner can count on it.
NORMD_HOST_DEVICE constexpr int TileResidentThreads(TileWalk walk, bool backward, int packet) {
  return walk == TileWalk::kInterleaved && backward && packet > 4 ? kMaxThreads : 2 * kMaxThreads;
}

// Byte offsets into a block's shared memory, which starts with its packets.
struct TileShared {
  int table;
  int table_pitch;    // In floats.
  int scratch;        // Two planes of [row][channel].
  int scratch_pitch;  // In floats.
  int scratch_plane;  // In floats.
  int partials;       // [channel][slice]
  int inbox;          // [group][member], filled by the cluster.
  int arrivals;       // The barrier that counts the inbox's bytes.
  int totals;         // [group]
};

// The rows family.

inline constexpr int kMaxRowStages = 4;
inline constexpr int kMaxRereadRows = 4096;

NORMD_HOST_DEVICE constexpr int RowsResidentThreads(bool backward, int elements_per_thread) {
  return !backward && elements_per_thread <= 16 ? 2 * kMaxThreads : kMaxThreads;
}

}  // namespace normd::internal

#endif  // KERNELS_CUDA_LIMITS_H_
