// What the launcher needs of each kernel family. A family's folder defines both of its functions.

#ifndef KERNELS_CUDA_FAMILIES_H_
#define KERNELS_CUDA_FAMILIES_H_

#include <algorithm>
#include <bit>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/cuda/operation.h"
#include "kernels/cuda/plan/launches.h"

namespace normd::internal {

// A WalkLaunch whose operands have their addresses.
struct BoundLaunch {
  const Form& form;
  const WalkLaunch& launch;
  Operation op;
  char* family_memory;  // The part of the workspace that the family lays out.
  const int64_t* lengths;
  // Enqueues a kernel on the launch's grid, with this as its one argument.
  absl::FunctionRef<absl::Status(const void* kernel, void* args)> enqueue;

  const Tiling& tiling() const { return launch.tiling; }
  bool addresses_aligned() const { return op.last_whole_packet >= 0; }

  // Gives a small addend's packets their place in shared memory. It comes after StageInputs.
  void PlaceSmallAddend(int shared_offset) {
    if (op.small_addend.data == nullptr) return;
    const DType dtype = op.small_addend.dtype;
    op.addend = {nullptr, shared_offset, dtype, static_cast<uint8_t>(SizeOf(dtype))};
  }

  // Gives each input room for `packets` in shared memory, one input after another. The residual
  // comes last, so it may have less.
  void StageInputs(int packets) {
    int offset = 0;
    for (const auto& [operand, field] : kFullOperands) {
      if (!IsInput(operand)) continue;
      (op.*field).shared_offset = offset;
      offset += packets * PacketElements(tiling().types) * (op.*field).element_bytes;
    }
  }
};

absl::Status Enqueue(const TileTiling& tiling, BoundLaunch& bound);
absl::Status Enqueue(const SlabTiling& tiling, BoundLaunch& bound);
absl::Status Enqueue(const RowsTiling& tiling, BoundLaunch& bound);
absl::Status Enqueue(const DirectTiling& tiling, BoundLaunch& bound);
absl::Status Enqueue(const ColumnsTiling& tiling, BoundLaunch& bound);
absl::Status EnqueueColumnSum(const RowsTiling& tiling, BoundLaunch& bound);

// These append every kernel of a family, or null for one that is not built.
void ListTileKernels(Types types, bool plain, std::vector<const void*>& kernels);
void ListSlabKernels(Types types, bool plain, std::vector<const void*>& kernels);
void ListRowsKernels(Types types, bool plain, std::vector<const void*>& kernels);
void ListColumnsKernels(Types types, bool plain, std::vector<const void*>& kernels);

// The logarithm of the most lanes that each of `outputs` can have and use to merge its `inputs`.
inline int MergeShift(int threads, int outputs, int inputs) {
  const unsigned most = std::min(
      {std::bit_ceil<unsigned>(inputs), static_cast<unsigned>(threads / outputs), unsigned{kWarp}});
  return std::max(0, static_cast<int>(std::bit_width(most)) - 1);
}

}  // namespace normd::internal

#endif  // KERNELS_CUDA_FAMILIES_H_
