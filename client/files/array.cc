#include "client/files/array.h"

#include <cstring>
#include <random>

#include "absl/strings/escaping.h"
#include "normd/kernels/elements.h"
#include "normd/kernels/status.h"

namespace normd::cli {
namespace {

double IntegerAt(const char* bytes, StoredType type) {
  uint64_t bits = 0;
  std::memcpy(&bits, bytes, type.size);
  const int unused = 64 - 8 * type.size;
  return type.family == 'i' ? static_cast<double>(static_cast<int64_t>(bits << unused) >> unused)
                            : static_cast<double>(bits);
}

DType TypeFor(StoredType type) {
  if (type.family == 'i' && type.size == 1) return DType::kInt8;
  if (type.family == 'B') return DType::kBFloat16;
  if (type.family != 'f') return type.size <= 2 ? DType::kFloat32 : DType::kFloat64;
  if (type.size == 2) return DType::kFloat16;
  return type.size == 4 ? DType::kFloat32 : DType::kFloat64;
}

}  // namespace

absl::StatusOr<Array> FromStored(StoredType type, const Dims& shape, std::string data) {
  NORMD_RETURN_IF_ERROR((TensorSpec{.shape = shape}.Validate("the array")));
  Array array{{TypeFor(type), shape}, std::move(data)};
  const int64_t elements = array.spec.Elements();
  if (std::ssize(array.data) != elements * type.size) {
    return Invalid("it has ", array.data.size(), " bytes of data; shape ", ToString(shape),
                   " needs ", elements * type.size);
  }
  if (type.family == 'f' || type.family == 'B' || array.spec.dtype == DType::kInt8) return array;
  const std::string integers = std::exchange(array.data, std::string(array.spec.Bytes(), 0));
  for (int64_t i = 0; i < elements; ++i)
    StoreElement(array.data.data(), array.spec.dtype, i, IntegerAt(&integers[i * type.size], type));
  return array;
}

Array Convert(const Array& array, DType dtype) {
  Array converted{{dtype, array.spec.shape}};
  converted.data.resize(converted.spec.Bytes());
  const int64_t elements = array.spec.Elements();
  for (int64_t i = 0; i < elements; ++i) {
    StoreElement(converted.data.data(), dtype, i,
                 LoadElement(array.data.data(), array.spec.dtype, array.spec.Offset(i)));
  }
  return converted;
}

absl::StatusOr<Array> Sample(const std::vector<int64_t>& shape, const char* name, unsigned seed) {
  Array array{{DType::kFloat32, {shape.begin(), shape.end()}}};
  NORMD_RETURN_IF_ERROR(array.spec.Validate(name));
  if (array.spec.Bytes() >> 31 != 0)
    return Invalid(name, " is ", ToString(array.spec.shape), "; expected under 2 GiB");
  array.data.resize(array.spec.Bytes());
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(3, 2);
  const int64_t elements = array.spec.Elements();
  for (int64_t i = 0; i < elements; ++i)
    StoreElement(array.data.data(), DType::kFloat32, i, normal(random));
  return array;
}

std::string QuoteName(std::string_view name) {
  return absl::StrCat("'", absl::Utf8SafeCHexEscape(std::string(name.substr(0, 200))), "'");
}

}  // namespace normd::cli
