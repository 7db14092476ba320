// What the planner and the kernels must agree on.

#ifndef KERNELS_CUDA_LIMITS_H_
#define KERNELS_CUDA_LIMITS_H_

#include <cstdint>

#include "normd/kernels/types.h"

namespace normd::internal {

inline constexpr int kWarp = 32;
inline constexpr int kMaxThreads = 512;

// The registers that each thread may have, if so many are to fit a multiprocessor.
constexpr int RegistersFor(int resident_threads) { return 65536 / resident_threads / 8 * 8; }

// The types that a kernel is compiled for.
enum class Types : uint8_t {
  // Every tensor of the shape of x has this type.
  kFloat32,
  kFloat16,
  kBFloat16,
  kInt8,
  kFloat16ToInt8,
  // Each tensor has a type of its own, which the kernel learns at run time.
  kMixed,
};
inline constexpr Types kAllTypes[] = {Types::kFloat32, Types::kFloat16,       Types::kBFloat16,
                                      Types::kInt8,    Types::kFloat16ToInt8, Types::kMixed};

// The elements in a packet, which is the unit in which threads read and write. The widest tensor
// has 16-byte packets, so that every access of a warp is contiguous.
NORMD_HOST_DEVICE constexpr int PacketElements(Types types) {
  return types == Types::kFloat32 || types == Types::kMixed ? 4 : 8;
}

// How the blocks that share a statistic pool their sums.
enum class Exchange : uint8_t {
  kNone,
  kCluster,
  kGrid,
  kDeferred,  // Each block leaves a Partial, which a step of the general path merges.
  // These are the two halves of kGrid, with the end of a launch in place of its barrier.
  kPost,
  kCollect,
};

// The tile family.

enum class TileWalk : uint8_t {
  kRuns,         // A thread stays in one channel and moves along its runs.
  kInterleaved,  // A thread holds a packet of channels and moves down the rows.
};

// The steps whose packets a thread keeps in flight.
NORMD_HOST_DEVICE constexpr int StepsInFlight(bool backward) { return backward ? 4 : 8; }

// The residual is never kept on the chip. It passes through this many slots of its own.
inline constexpr int kResidualSlots = 4;

// The rows that one thread merges when the interleaved walk gathers its sums.
inline constexpr int kRowsPerSlice = 8;

// The per-channel arrays that a block keeps in shared memory.
inline constexpr int kTableColumns = 5;
// A small addend has one more.
inline constexpr int kAddendColumn = kTableColumns;

// A block that has a multiprocessor to itself can hold packets in its spare registers too. The
// fewer threads it may have, the more registers are spare.
enum class RegisterCache : uint8_t { kNone, kWideBlock, kNarrowBlock };
inline constexpr RegisterCache kRegisterCaches[] = {RegisterCache::kNone, RegisterCache::kWideBlock,
                                                    RegisterCache::kNarrowBlock};

NORMD_HOST_DEVICE constexpr int MostThreads(RegisterCache cache) {
  return cache == RegisterCache::kNarrowBlock ? kMaxThreads / 2 : kMaxThreads;
}

NORMD_HOST_DEVICE constexpr bool CanCacheInRegisters(Types types) {
  return types == Types::kFloat32 || types == Types::kFloat16 || types == Types::kBFloat16;
}

// With any more, the compiler would spill.
NORMD_HOST_DEVICE constexpr int MostHeldSteps(RegisterCache cache, bool backward) {
  if (cache == RegisterCache::kNarrowBlock) return backward ? 18 : 42;
  if (cache == RegisterCache::kWideBlock) return backward ? 4 : 15;
  return 0;
}

// How many of a kernel's threads fit a multiprocessor's registers. The kernel's launch bounds
// enforce this, so the planner can count on it.
NORMD_HOST_DEVICE constexpr int TileResidentThreads(TileWalk walk, bool backward, int packet) {
  return walk == TileWalk::kInterleaved && backward && packet > 4 ? kMaxThreads : 2 * kMaxThreads;
}

inline constexpr int kFrozenResidentThreads = kMaxThreads;

// Byte offsets into a block's shared memory, which starts with its packets.
struct TileShared {
  int table;
  int table_pitch;    // In floats.
  int scratch;        // Two planes of [row][channel].
  int counts;         // [row], where padding makes the rows' counts differ.
  int positions;      // [sample], under padding.
  int addend;         // The packets of a small addend.
  int scratch_pitch;  // In floats.
  int scratch_plane;  // In floats.
  int partials;       // [channel][slice]
  int inbox;          // [group][member], filled by the cluster.
  int arrivals;       // The barrier that counts the inbox's bytes.
  int totals;         // [group]
  int exact_table;    // [channel] of four float64 values, for frozen statistics.
};

// The rows family.

inline constexpr int kMaxRowStages = 4;
inline constexpr int kMaxRereadRows = 4096;

// The elements of a row that one thread can take. Backward also keeps two sums for each.
NORMD_HOST_DEVICE constexpr int RowsElementsPerThread(bool backward) { return backward ? 16 : 32; }
inline constexpr int kRowsResidentThreads = kMaxThreads;

// Byte offsets into a block's shared memory, which starts with its packets.
struct RowsShared {
  int warps;     // Two areas of a partial for each warp.
  int inboxes;   // Two of a partial for each part.
  int arrivals;  // Their barriers.
  int bias;      // [column / 4][thread] of four floats.
};

// The direct kernel holds a row in registers. With few packets, it has room to load the parameters
// along with x.
inline constexpr int kDirectFewPackets = 2;

// The packets of the smallest kernel that holds `packets`.
NORMD_HOST_DEVICE constexpr int DirectKernelPackets(int packets) {
  return packets <= 2 ? 2 : packets <= 4 ? 4 : 8;
}

// The columns family.

NORMD_HOST_DEVICE constexpr int ColumnsResidentThreads(bool backward, int packet) {
  return backward && packet > 4 ? kMaxThreads : 2 * kMaxThreads;
}

// Byte offsets into a block's shared memory, which starts with its packets.
struct ColumnsShared {
  int parameters;     // [depth] of (scale, bias)
  int table;          // Four arrays of [position].
  int table_pitch;    // In floats.
  int scratch;        // Two planes of [row][position].
  int scratch_pitch;  // In floats.
  int scratch_plane;  // In floats.
  int sums;           // [step][thread] of (dbias, dscale)
};

// The repacking kernel.

inline constexpr int kRepackThreads = 256;
inline constexpr int kRepackResidentBlocks = 4;
inline constexpr int kRepackVector = 4;

// A block's table has a place for each line of a tile, and the spare steps.
inline constexpr int kRepackTablePlaces = 512;

NORMD_HOST_DEVICE constexpr int RepackElementsPerThread(int element_bytes) {
  return element_bytes <= 2 ? 32 : 64 / element_bytes;
}

// A tile in shared memory has gaps, which spread it over the banks.
NORMD_HOST_DEVICE constexpr int RepackSharedElements(int element_bytes) {
  return kRepackThreads * RepackElementsPerThread(element_bytes) / 4 * 5;
}

}  // namespace normd::internal

#endif  // KERNELS_CUDA_LIMITS_H_
