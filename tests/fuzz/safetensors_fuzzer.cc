// Any file is refused, or its tensors are read as arrays that survive writing and reading again.

#include <cstdlib>

#include "client/files/safetensors.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using normd::cli::Safetensors;
  const auto file = Safetensors::Parse({reinterpret_cast<const char*>(data), size});
  if (!file.ok()) return 0;
  for (const std::string& name : file->names()) {
    const auto array = file->Read(name);
    if (!array.ok()) continue;
    const std::string written = normd::cli::FormatSafetensors({{name, &*array}});
    const auto again = Safetensors::Parse(written).value().Read(name).value();
    if (again.spec.dtype != array->spec.dtype || again.spec.shape != array->spec.shape ||
        again.data != array->data)
      std::abort();
  }
  return 0;
}
