// Whole files. The path "-" is standard input or output, and errors name the path.

#ifndef CLIENT_FILES_IO_H_
#define CLIENT_FILES_IO_H_

#include <string>

#include "absl/status/statusor.h"

namespace normd::cli {

absl::StatusOr<std::string> ReadFile(const std::string& path);
// The file appears whole or not at all.
absl::Status WriteFile(const std::string& path, const std::string& bytes);

// The same error, with the path before its message.
absl::Status Blame(const std::string& path, const absl::Status& status);

}  // namespace normd::cli

#endif  // CLIENT_FILES_IO_H_
