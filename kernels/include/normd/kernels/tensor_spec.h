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
  // In elements; 0 broadcasts. Empty means dense row-major.
  Dims strides;
  // int8 only: the real value of q is q * quant_scale.
  double quant_scale = 0;

  // Checks the spec by itself. `name` is the field that errors blame.
  absl::Status Validate(absl::string_view name) const;

  // The rest need a spec that passed Validate.

  // Checks that a buffer covers the furthest element, and that it fits exactly
  // when there are no strides.
  absl::Status CheckPayload(absl::string_view name, int64_t bytes) const;
  int64_t Elements() const;
  // From the first element to the end of the furthest one.
  int64_t Bytes() const;
  // `strides`, or the row-major ones that its absence stands for.
  Dims EffectiveStrides() const;
  // The offset, in elements, of the index-th element in row-major order.
  int64_t Offset(int64_t index) const;
};

// "[2, 3, 4]", cut short if the list is absurdly long.
std::string ToString(const Dims& dims);

}  // namespace normd

#endif  // NORMD_KERNELS_TENSOR_SPEC_H_
