// How packets fit a row, and how blocks fit a device. Every family's planner uses these.

#ifndef KERNELS_CUDA_PLAN_FIT_H_
#define KERNELS_CUDA_PLAN_FIT_H_

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>
#include <utility>

#include "kernels/cuda/plan/tiling.h"
#include "kernels/general/formulas.h"

namespace normd::internal {

inline constexpr int kThreadCounts[] = {128, 256, kMaxThreads};

// Kernels count blocks, rows and packets in 32 bits, with room to step past the end.
inline constexpr int64_t kMaxCount = std::numeric_limits<int32_t>::max() / 2;

// A float32 sum of n like terms drifts by up to n / 3 * 2^-24, which must stay below the error
// bound's 1e-5.
inline constexpr int kMaxSteps = 320;

// The most that a partial result takes in shared memory.
inline constexpr int kPartialBytes = 4 * sizeof(float);

// The widest tile, in channels.
inline constexpr int kMaxWidth = 1024;

// Packets are aligned to the tensor, so a span that starts at a multiple of `start` may need one
// more packet to cover it.
inline int64_t PacketsToCover(int64_t span, int64_t start, int packet) {
  return CeilDiv<int64_t>(span + packet - std::gcd<int64_t>(start, packet), packet);
}

// Rows this far apart start at the same place in a packet, so a thread that steps by a multiple of
// the period always sees the same columns.
inline int Period(int64_t pitch, int packet) {
  return static_cast<int>(packet / std::gcd<int64_t>(pitch, packet));
}

// Hands out a block's shared memory.
class SharedLayout {
 public:
  explicit SharedLayout(int taken) : bytes_(RoundUp(taken, 16)) {}

  // Returns the offset of the new part.
  int Take(int bytes) { return std::exchange(bytes_, bytes_ + RoundUp(bytes, 16)); }
  int bytes() const { return bytes_; }

 private:
  int bytes_;
};

// CUDA keeps this much of each block's shared memory, and allocates the rest in these units.
inline constexpr int kReservedShared = 1024;
inline constexpr int kSharedUnit = 256;

// The shared memory that each of `resident` blocks on a multiprocessor can have.
inline int SharedBudget(const cuda::DeviceInfo& device, int resident) {
  const int share = device.shared_bytes_per_multiprocessor / resident - kReservedShared;
  return std::min(device.shared_bytes_per_block, share - share % kSharedUnit);
}

// How many blocks fit a multiprocessor, whose registers hold `resident_threads` of this kernel's.
inline int ResidentBlocks(const cuda::DeviceInfo& device, int threads, int shared_bytes,
                          int resident_threads) {
  if (shared_bytes > device.shared_bytes_per_block) return 0;
  // Registers come in four banks, and a block's warps are spread over them.
  const int taken = RoundUp(threads, threads > 2 * kWarp ? 4 * kWarp : kWarp);
  return std::min({std::min(device.threads_per_multiprocessor, resident_threads) / taken, 16,
                   device.shared_bytes_per_multiprocessor /
                       (RoundUp(shared_bytes, kSharedUnit) + kReservedShared)});
}

// How many blocks the chip holds at `each` on a multiprocessor. A cluster stays within one group of
// multiprocessors. The groups differ from card to card, and a plan must not, so this assumes the
// usual groups and one short one.
inline int Places(const cuda::DeviceInfo& device, int each, int cluster) {
  constexpr int kGroup = 17;
  if (cluster <= 2) return device.multiprocessors * each;
  const int last = std::max(device.multiprocessors % kGroup - 3, 0);
  // Groups really have 16 or 18, which only a cluster of an odd size can tell.
  const int usable = std::has_single_bit<unsigned>(cluster) ? kGroup : kGroup - 1;
  const int clusters =
      device.multiprocessors / kGroup * (usable * each / cluster) + last * each / cluster;
  return std::max(1, clusters) * cluster;
}

// Decides how a launch overlaps the kernels before and after it.
inline Grid MakeGrid(const Task& task, const cuda::DeviceInfo& device, int64_t blocks, int threads,
                     int shared_bytes, int resident) {
  const int wave = device.multiprocessors * resident;
  // Blocks that start early pile up wherever there is room, which unbalances a grid that neither
  // fills the chip nor has a multiprocessor for each block.
  const bool admits_early = blocks <= device.multiprocessors || blocks * 16 >= int64_t{wave} * 15;
  // For a small tensor, asking early takes longer than it saves.
  const bool prefetches =
      device.dependent_launch && task.form.elements() * task.x_bytes() > 4 << 20;
  return {blocks, threads, shared_bytes, resident, admits_early, prefetches ? wave : 0};
}

}  // namespace normd::internal

#endif  // KERNELS_CUDA_PLAN_FIT_H_
