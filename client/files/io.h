// Whole files. The path "-" is standard input or output, and errors name the path.

#ifndef CLIENT_FILES_IO_H_
#define CLIENT_FILES_IO_H_

#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace normd::cli {

absl::StatusOr<std::string> ReadFile(const std::string& path);

// A file's bytes. Those of a regular file are read only where they are looked at.
struct MappedFile {
  std::string_view bytes;
  std::shared_ptr<const void> owner;
};
absl::StatusOr<MappedFile> MapFile(const std::string& path);

// Writes each path's bytes. The files appear whole, and none does unless all could be written. A
// link is followed, and a file that is replaced keeps its mode.
absl::Status WriteFiles(const std::map<std::string, std::string>& files);
inline absl::Status WriteFile(const std::string& path, const std::string& bytes) {
  return WriteFiles({{path, bytes}});
}

// Whether both paths lead to one regular file, which need not exist yet.
bool IsSameFile(const std::string& one, const std::string& other);

// The same error, with the path before its message.
absl::Status Blame(const std::string& path, const absl::Status& status);

}  // namespace normd::cli

#endif  // CLIENT_FILES_IO_H_
