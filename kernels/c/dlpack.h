// Between DLPack's description of a tensor and ours.

#ifndef KERNELS_C_DLPACK_H_
#define KERNELS_C_DLPACK_H_

#include <dlpack/dlpack.h>

#include <algorithm>
#include <array>

#include "absl/status/statusor.h"
#include "normd/kernels/tensor_spec.h"

namespace normd::internal {

// The types of values, and that of lengths.
inline constexpr auto kTensorTypes = [] {
  std::array<DType, kDTypes.size() + 1> types{DType::kInt64};
  std::copy(kDTypes.begin(), kDTypes.end(), types.begin() + 1);
  return types;
}();

struct PlacedTensor {
  TensorSpec spec;
  int device;  // As for DevicePlan.
  void* data;
};

// `name` is the operand that errors blame.
absl::StatusOr<PlacedTensor> FromDlpack(const DLTensor& tensor, const char* name);

DLDataType ToDlpack(DType dtype);

}  // namespace normd::internal

#endif  // KERNELS_C_DLPACK_H_
