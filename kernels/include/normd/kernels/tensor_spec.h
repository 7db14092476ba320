#ifndef NORMD_KERNELS_TENSOR_SPEC_H_
#define NORMD_KERNELS_TENSOR_SPEC_H_

#include <cstdint>
#include <string>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "normd/kernels/types.h"

namespace normd {

using Dims = absl::InlinedVector<int64_t, kMaxRank>;

// A tensor without its data.
struct TensorSpec {
  DType dtype = DType::kFloat32;
  Dims shape;
  // Strides count elements, and a stride of 0 broadcasts. With none, the tensor is dense and
  // row-major.
  Dims strides;
  // int8 only: the real value of q is q * quant_scale.
  double quant_scale = 0;

  // Checks the spec by itself. `name` is the field that errors blame.
  absl::Status Validate(absl::string_view name) const;

  // The functions below need a spec that has passed Validate.

  // Checks that a buffer covers the furthest element, and that it fits exactly
  // when there are no strides.
  absl::Status CheckPayload(absl::string_view name, int64_t bytes) const;
  int64_t Elements() const;
  // Counts the bytes from the first element to the end of the furthest one.
  int64_t Bytes() const;
  // Gives `strides`, or row-major strides if it is empty.
  Dims EffectiveStrides() const;
  // Gives the offset, in elements, of the index-th element in row-major order.
  int64_t Offset(int64_t index) const;
};

// Gives text such as "[2, 3, 4]". A very long list is cut short.
std::string ToString(const Dims& dims);

}  // namespace normd

#endif  // NORMD_KERNELS_TENSOR_SPEC_H_
