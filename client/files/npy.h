// NumPy's .npy files.

#ifndef CLIENT_FILES_NPY_H_
#define CLIENT_FILES_NPY_H_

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

// Takes floats and integers of either byte order, in C or Fortran order. int8
// stays int8, with no scale set; other integers become floats that hold them.
absl::StatusOr<Array> ParseNpy(std::string_view file);

// Always in C order. NumPy has no bfloat16, so that becomes float32.
std::string FormatNpy(const Array& array);

// Rounds to another float type.
Array Convert(const Array& array, DType dtype);

// Random float32 of mean 3 and deviation 2. Errors blame `name`.
absl::StatusOr<Array> Sample(const std::vector<int64_t>& shape, const char* name, unsigned seed);

// Errors name the path. The path "-" is standard input or output.
absl::StatusOr<std::string> ReadFile(const std::string& path);
absl::StatusOr<Array> ReadNpy(const std::string& path);
// The file appears whole or not at all.
absl::Status WriteFile(const std::string& path, const std::string& bytes);
// Refuses a name that promises another format.
absl::Status CheckNpyName(const std::string& path);
absl::Status WriteNpy(const std::string& path, const Array& array);

}  // namespace normd::cli

#endif  // CLIENT_FILES_NPY_H_
