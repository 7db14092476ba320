#ifndef KERNELS_CUDA_TILE_STASH_CUH_
#define KERNELS_CUDA_TILE_STASH_CUH_

#include "kernels/cuda/arch.cuh"

namespace normd::internal {

// Registers that hold a thread's first few slots of shared memory, each of
// kTensors 16-byte packets. A register cannot be indexed, so all move at once.
template <int kMostSlots, int kTensors>
class Stash {
 public:
  static constexpr bool kExists = kMostSlots > 0;

  struct Slots {
    SharedAddress first;
    int count;
    int slot_bytes;
    int tensor_bytes;
  };

  NORMD_DEVICE void Save(const Slots& slots) {
    ForEach(slots, [](SharedAddress at, uint32_t(&words)[4]) { LoadShared(at, words); });
  }

  NORMD_DEVICE void Restore(const Slots& slots) {
    ForEach(slots, [](SharedAddress at, uint32_t(&words)[4]) { StoreShared(at, words); });
  }

 private:
  template <typename Move>
  NORMD_DEVICE void ForEach(const Slots& slots, Move move) {
#pragma unroll
    for (int slot = 0; slot < kMostSlots; ++slot) {
      if (slot >= slots.count) break;
#pragma unroll
      for (int tensor = 0; tensor < kTensors; ++tensor) {
        move(slots.first + slot * slots.slot_bytes + tensor * slots.tensor_bytes,
             words_[slot][tensor]);
      }
    }
  }

  uint32_t words_[kExists ? kMostSlots : 1][kTensors][4];
};

}  // namespace normd::internal

#endif  // KERNELS_CUDA_TILE_STASH_CUH_
