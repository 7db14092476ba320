// What the launcher needs of each kernel family. A family's folder defines its Enqueue.

#ifndef KERNELS_CUDA_FAMILIES_H_
#define KERNELS_CUDA_FAMILIES_H_

#include <algorithm>
#include <bit>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/cuda/kernel_list.h"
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

  // Enqueues the first of `kernels` that has this shape and can run args.op.
  template <typename Args>
  absl::Status Start(const KernelList& kernels, int shape, Args& args) const {
    const auto found = std::ranges::find_if(kernels, [&](const Kernel& kernel) {
      return kernel.shape == shape && kernel.variant.Runs(tiling().types, args.op.features);
    });
    return enqueue(found == kernels.end() ? nullptr : found->entry, &args);
  }

  // Gives a small addend's packets their place in shared memory. It comes after StageInputs.
  void PlaceSmallAddend(int shared_offset) {
    if (!op.features.has(kSmallAddend)) return;
    const DType dtype = op.small_addend.dtype;
    op[kAddend] = {nullptr, shared_offset, dtype, static_cast<uint8_t>(SizeOf(dtype))};
  }

  // Gives each input room for `packets` in shared memory, one input after another. The residual
  // comes last, so it may have less.
  void StageInputs(int packets) {
    int offset = 0;
    for (const Operand input : kElementwiseSet - kOutputSet - OperandSet{kResidual}) {
      op[input].shared_offset = offset;
      offset += packets * PacketElements(tiling().types) * op[input].element_bytes;
    }
    op[kResidual].shared_offset = offset;
  }
};

absl::Status Enqueue(const TileTiling& tiling, BoundLaunch& bound);
absl::Status Enqueue(const SlabTiling& tiling, BoundLaunch& bound);
absl::Status Enqueue(const RowsTiling& tiling, BoundLaunch& bound);
absl::Status Enqueue(const DirectTiling& tiling, BoundLaunch& bound);
absl::Status Enqueue(const ColumnsTiling& tiling, BoundLaunch& bound);
absl::Status EnqueueColumnSum(const RowsTiling& tiling, BoundLaunch& bound);

// The logarithm of the most lanes that each of `outputs` can have and use to merge its `inputs`.
inline int MergeShift(int threads, int outputs, int inputs) {
  const unsigned most = std::min(
      {std::bit_ceil<unsigned>(inputs), static_cast<unsigned>(threads / outputs), unsigned{kWarp}});
  return std::max(0, static_cast<int>(std::bit_width(most)) - 1);
}

}  // namespace normd::internal

#endif  // KERNELS_CUDA_FAMILIES_H_
