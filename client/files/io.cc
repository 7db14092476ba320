#include "client/files/io.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>

#include "normd/kernels/status.h"

namespace normd::cli {
namespace {

absl::Status SystemError(const std::string& path) {
  return Blame(path, Invalid(std::generic_category().message(errno)));
}

}  // namespace

absl::Status Blame(const std::string& path, const absl::Status& status) {
  return {status.code(), absl::StrCat(path, ": ", status.message())};
}

absl::StatusOr<std::string> ReadFile(const std::string& path) {
  std::ifstream file;
  if (path != "-") file.open(path, std::ios::binary);
  if (!file) return SystemError(path);
  std::ostringstream bytes;
  bytes << (path == "-" ? std::cin.rdbuf() : file.rdbuf());
  return std::move(bytes).str();
}

absl::Status WriteFile(const std::string& path, const std::string& bytes) {
  if (path == "-")
    return (std::cout << bytes).flush() ? absl::OkStatus() : SystemError("standard output");
  // A device or a pipe, such as /dev/null, must not be renamed over.
  std::error_code ignored;
  const bool in_place = std::filesystem::is_other(path, ignored);
  const std::string partial = in_place ? path : absl::StrCat(path, ".partial-", getpid());
  std::ofstream file(partial, std::ios::binary);
  file << bytes;
  file.close();
  if (file && (in_place || std::rename(partial.c_str(), path.c_str()) == 0))
    return absl::OkStatus();
  absl::Status status = SystemError(path);
  if (!in_place) std::filesystem::remove(partial, ignored);
  return status;
}

}  // namespace normd::cli
