#ifndef KERNELS_CUDA_PLAN_CANDIDATES_H_
#define KERNELS_CUDA_PLAN_CANDIDATES_H_

#include "absl/functional/function_ref.h"
#include "kernels/cuda/plan/tiling.h"

namespace normd::internal {

// What one launch has to do.
struct Task {
  const Form& form;
  Dense dense;
  bool backward;
  bool reduces;
  bool applies;

  int element_bytes() const { return SizeOf(form.dtype[kX]); }
  int packet() const { return PacketElements(element_bytes()); }
  // Backward, the residual matters only to undo an activation.
  bool reads_residual() const {
    return form.has(kResidual) &&
           (backward ? form.settings.activation != Activation::kNone : applies);
  }
  bool has_int8() const {
    return form.dtype[kX] == DType::kInt8 || (form.has(kY) && form.dtype[kY] == DType::kInt8);
  }
  int streams() const { return (backward ? 2 : 1) + (reads_residual() ? 1 : 0); }
};

// Visits every tiling that is worth considering. All of them are correct and
// fit the device; they differ in speed. For a task that reduces and applies, a
// tiling of the split tier serves both launches.
void ForEachTiling(const Task& task, const cuda::DeviceInfo& device,
                   absl::FunctionRef<void(const Tiling&)> visit);

}  // namespace normd::internal

#endif  // KERNELS_CUDA_PLAN_CANDIDATES_H_
