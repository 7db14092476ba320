// Tensors by their paths, in either format. Errors name the path.

#ifndef CLIENT_FILES_TENSOR_FILES_H_
#define CLIENT_FILES_TENSOR_FILES_H_

#include <map>
#include <optional>

#include "client/files/safetensors.h"

namespace normd::cli {

// Reads each file once, however many tensors are taken from it.
class TensorReader {
 public:
  // From a safetensors file this takes the tensor called `name`, or else the only one. The path
  // FILE.safetensors:NAME picks another.
  absl::StatusOr<Array> Read(const std::string& path, const std::string& name);
  // The names in a safetensors file. There are none for a .npy file, or for a path that picks one.
  absl::StatusOr<std::vector<std::string>> Names(const std::string& path);

 private:
  struct File {
    std::string bytes;
    std::optional<Safetensors> named;
  };

  absl::StatusOr<const File*> Open(const std::string& path);

  std::map<std::string, File> files_;
};

bool HasSafetensorsName(const std::string& path);
// Refuses a name that promises a format other than the two.
absl::Status CheckOutputName(const std::string& path);
// The name decides the format. A .npy file takes only one array.
absl::Status WriteTensors(const std::string& path,
                          const std::map<std::string, const Array*>& arrays);

}  // namespace normd::cli

#endif  // CLIENT_FILES_TENSOR_FILES_H_
