#include "normd/kernels/tensor_spec.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_join.h"
#include "absl/types/span.h"
#include "normd/kernels/status.h"

namespace normd {
namespace {

// Far above any real memory, and low enough that sums of sizes in bytes cannot
// overflow.
constexpr int64_t kMaxElements = int64_t{1} << 48;

}  // namespace

std::string ToString(const Dims& dims) {
  constexpr size_t kShown = 12;
  return absl::StrCat("[", absl::StrJoin(absl::MakeSpan(dims).subspan(0, kShown), ", "),
                      dims.size() > kShown ? ", ...]" : "]");
}

absl::Status TensorSpec::Validate(absl::string_view name) const {
  if (shape.empty() || shape.size() > kMaxRank) {
    return Invalid(name, ".shape has rank ", shape.size(), "; expected 1 to ", kMaxRank);
  }
  // Zeros are skipped: an empty x can still ask for many statistics.
  int64_t product = 1;
  for (const int64_t extent : shape) {
    if (extent < 0) {
      return Invalid(name, ".shape is ", ToString(shape), "; expected no negative extent");
    }
    if (extent > kMaxElements / product) {
      return Invalid(name, ".shape is ", ToString(shape), "; expected a product of at most 2^48");
    }
    product *= std::max<int64_t>(extent, 1);
  }
  if (!strides.empty() && strides.size() != shape.size()) {
    return Invalid(name, ".strides is ", ToString(strides),
                   "; expected one stride for each axis of ", ToString(shape));
  }
  for (size_t i = 0; i < strides.size(); ++i) {
    if (strides[i] < 0 || strides[i] > kMaxElements / std::max<int64_t>(shape[i], 1)) {
      return Invalid(name, ".strides is ", ToString(strides),
                     "; expected none negative, and offsets below 2^48");
    }
  }
  if (dtype != DType::kInt8 && quant_scale != 0) {
    return Invalid(name, ".quant_scale is ", quant_scale, "; expected none, because the type is ",
                   Name(dtype));
  }
  if (dtype == DType::kInt8 && !(quant_scale > 0 && std::isfinite(quant_scale))) {
    return Invalid(name, ".quant_scale is ", quant_scale, "; int8 needs a positive, finite scale");
  }
  return absl::OkStatus();
}

absl::Status TensorSpec::CheckPayload(absl::string_view name, int64_t bytes) const {
  if (strides.empty() ? bytes == Bytes() : bytes >= Bytes()) return absl::OkStatus();
  return Invalid(name, " holds ", bytes, " bytes; ", Name(dtype), " of shape ", ToString(shape),
                 strides.empty() ? " needs exactly "
                                 : " with strides " + ToString(strides) + " needs at least ",
                 Bytes());
}

int64_t TensorSpec::Elements() const {
  int64_t product = 1;
  for (const int64_t extent : shape) product *= extent;
  return product;
}

int64_t TensorSpec::Bytes() const {
  const int64_t elements = Elements();
  return elements == 0 ? 0 : (Offset(elements - 1) + 1) * SizeOf(dtype);
}

Dims TensorSpec::EffectiveStrides() const {
  if (!strides.empty()) return strides;
  Dims dense(shape.size());
  int64_t stride = 1;
  for (size_t i = shape.size(); i-- > 0;) {
    dense[i] = stride;
    stride *= std::max<int64_t>(shape[i], 1);
  }
  return dense;
}

int64_t TensorSpec::Offset(int64_t index) const {
  if (strides.empty()) return index;
  int64_t offset = 0;
  for (size_t i = shape.size(); i-- > 0;) {
    offset += index % shape[i] * strides[i];
    index /= shape[i];
  }
  return offset;
}

}  // namespace normd
