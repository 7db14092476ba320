// Tensors by their paths, in any of the formats. Errors name the path.

#ifndef CLIENT_FILES_TENSOR_FILES_H_
#define CLIENT_FILES_TENSOR_FILES_H_

#include <map>
#include <optional>

#include "client/files/io.h"
#include "client/files/npz.h"
#include "client/files/safetensors.h"

namespace normd::cli {

// Opens each file once, however many tensors are taken from it.
class TensorReader {
 public:
  // From a safetensors or .npz file this takes the tensor with the operand's name, or else the only
  // one, unless that is named for another use. The path FILE:NAME picks any.
  absl::StatusOr<Array> Read(const std::string& path, Operand operand);
  // The names in such a file. There are none for a .npy file, or for a path that picks one.
  absl::StatusOr<std::vector<std::string>> Names(const std::string& path);

 private:
  struct File {
    MappedFile mapped;
    // A .npy file has neither.
    std::optional<Safetensors> safetensors;
    std::optional<Npz> npz;

    std::vector<std::string> names() const;
  };

  absl::StatusOr<File*> Open(const std::string& path);

  std::map<std::string, File> files_;
};

// The path without any :NAME.
std::string FileOf(const std::string& path);
bool HasSafetensorsName(const std::string& path);
// Refuses a name that promises a format other than .npy and safetensors.
absl::Status CheckOutputName(const std::string& path);
// The path decides the format. A .npy file takes only one array.
absl::StatusOr<std::string> FormatTensors(const std::string& path,
                                          const std::map<std::string, const Array*>& arrays);

}  // namespace normd::cli

#endif  // CLIENT_FILES_TENSOR_FILES_H_
