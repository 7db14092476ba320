// NumPy's .npy files.

#ifndef CLIENT_FILES_NPY_H_
#define CLIENT_FILES_NPY_H_

#include "client/files/array.h"

namespace normd::cli {

// Takes floats and integers of either byte order, in C or Fortran order.
absl::StatusOr<Array> ParseNpy(std::string_view file);

// Always in C order. NumPy has no bfloat16, so that becomes float32.
std::string FormatNpy(const Array& array);

}  // namespace normd::cli

#endif  // CLIENT_FILES_NPY_H_
