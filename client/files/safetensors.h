// The safetensors format: the length of a JSON header, the header, and the bytes of named tensors.

#ifndef CLIENT_FILES_SAFETENSORS_H_
#define CLIENT_FILES_SAFETENSORS_H_

#include <map>

#include "client/files/array.h"

namespace normd::cli {

class Safetensors {
 public:
  // Whether the file starts as such a file does.
  static bool Resembles(std::string_view file);
  // Checks how the file is laid out. `file` must outlive the result.
  static absl::StatusOr<Safetensors> Parse(std::string_view file);

  std::vector<std::string> names() const;
  // Only now is the tensor's type looked at, so a file may also hold types that normd cannot read.
  absl::StatusOr<Array> Read(const std::string& name) const;

 private:
  struct Entry {
    std::string dtype;
    Dims shape;
    std::string_view data;
  };

  std::map<std::string, Entry> entries_;
};

// Every tensor keeps its type, and is stored in row-major order.
std::string FormatSafetensors(const std::map<std::string, const Array*>& arrays);

}  // namespace normd::cli

#endif  // CLIENT_FILES_SAFETENSORS_H_
