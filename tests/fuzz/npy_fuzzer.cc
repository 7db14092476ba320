// Any file is refused, or is read as an array that survives writing and reading again.

#include <cstdlib>

#include "client/files/npy.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using normd::cli::FormatNpy;
  using normd::cli::ParseNpy;
  const auto array = ParseNpy({reinterpret_cast<const char*>(data), size});
  if (!array.ok()) return 0;
  const std::string written = FormatNpy(*array);
  const auto again = ParseNpy(written);
  if (!again.ok() || again->spec.shape != array->spec.shape || FormatNpy(*again) != written)
    std::abort();
  return 0;
}
