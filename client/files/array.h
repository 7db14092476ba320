// A tensor in host memory, as files hold one.

#ifndef CLIENT_FILES_ARRAY_H_
#define CLIENT_FILES_ARRAY_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "normd/kernels/tensor_spec.h"

namespace normd::cli {

struct Array {
  TensorSpec spec;
  std::string data;
};

// A type of element that a file may hold.
struct StoredType {
  char family = 0;  // NumPy's f, i, u or b, or B for bfloat16.
  int size = 0;
};

// Takes dense little-endian elements. int8 stays int8, with no scale set; other integers become
// floats that hold them.
absl::StatusOr<Array> FromStored(StoredType type, const Dims& shape, std::string data);

// Rounds to another float type, and lays the elements out in row-major order.
Array Convert(const Array& array, DType dtype);

// Random float32 of mean 3 and deviation 2. Errors blame `name`.
absl::StatusOr<Array> Sample(const std::vector<int64_t>& shape, const char* name, unsigned seed);

// A name as it is safe to print.
std::string QuoteName(std::string_view name);

}  // namespace normd::cli

#endif  // CLIENT_FILES_ARRAY_H_
