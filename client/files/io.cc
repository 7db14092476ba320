#include "client/files/io.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "normd/kernels/status.h"

namespace normd::cli {
namespace {

absl::Status SystemError(const std::string& path) {
  return Blame(path, Invalid(std::generic_category().message(errno)));
}

namespace fs = std::filesystem;

// A device or a pipe, such as /dev/null, must not be renamed over.
bool IsStream(const std::string& path) {
  std::error_code ignored;
  return path == "-" || fs::is_other(path, ignored);
}

// This also follows a link to a file that does not exist yet.
fs::path Resolve(fs::path path) {
  constexpr int kMostLinks = 40;
  std::error_code ignored;
  for (int i = 0; i < kMostLinks && fs::is_symlink(path, ignored); ++i)
    path = path.parent_path() / fs::read_symlink(path, ignored);
  return fs::weakly_canonical(fs::absolute(path, ignored), ignored);
}

absl::Status WriteStream(const std::string& path, const std::string& bytes) {
  std::ofstream file;
  if (path != "-") file.open(path, std::ios::binary);
  if (((path == "-" ? std::cout : file) << bytes).flush()) return absl::OkStatus();
  return SystemError(path == "-" ? "standard output" : path);
}

// Writes the file that is to be renamed over `path`.
absl::Status WritePartial(const std::string& path, const std::string& partial,
                          const std::string& bytes) {
  struct stat old{};
  const bool replaces = stat(path.c_str(), &old) == 0;
  if (replaces && S_ISDIR(old.st_mode)) return Blame(path, Invalid("this is a folder"));
  if (replaces ? access(path.c_str(), W_OK) != 0 : errno != ENOENT) return SystemError(path);
  // Nobody else may open it before it has the old file's mode.
  const int file = open(partial.c_str(), O_WRONLY | O_CREAT | O_EXCL, replaces ? 0600 : 0666);
  if (file < 0) return SystemError(path);
  bool ok = true;
  if (replaces) {
    // Only some users may give a file away. The mode for its group is then not for ours.
    const bool same_group =
        fchown(file, old.st_uid, old.st_gid) == 0 || fchown(file, -1, old.st_gid) == 0;
    ok = fchmod(file, old.st_mode & (same_group ? 0777 : 0707)) == 0;
  }
  for (std::string_view rest = bytes; ok && !rest.empty();) {
    const ssize_t written = write(file, rest.data(), rest.size());
    ok = written > 0;
    if (ok) rest.remove_prefix(written);
  }
  const absl::Status status = ok ? absl::OkStatus() : SystemError(path);
  return close(file) != 0 && ok ? SystemError(path) : status;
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

absl::StatusOr<MappedFile> MapFile(const std::string& path) {
  std::error_code unknown_size;
  const size_t size = path == "-" ? 0 : fs::file_size(path, unknown_size);
  if (unknown_size || size == 0) {
    NORMD_ASSIGN_OR_RETURN(std::string bytes, ReadFile(path));
    const auto owner = std::make_shared<const std::string>(std::move(bytes));
    return MappedFile{*owner, owner};
  }
  const int file = open(path.c_str(), O_RDONLY);
  if (file < 0) return SystemError(path);
  const absl::Cleanup closer = [file] { close(file); };
  void* start = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0);
  if (start == MAP_FAILED) return SystemError(path);
  return MappedFile{{static_cast<const char*>(start), size},
                    {start, [size](void* mapped) { munmap(mapped, size); }}};
}

absl::Status WriteFiles(const std::map<std::string, std::string>& files) {
  std::vector<std::pair<std::string, std::string>> renames;
  const absl::Cleanup remover = [&renames] {
    for (const auto& [partial, target] : renames) unlink(partial.c_str());
  };
  for (const auto& [path, bytes] : files) {
    if (IsStream(path)) continue;
    const std::string target = Resolve(path);
    renames.emplace_back(absl::StrCat(target, ".partial-", getpid()), target);
    NORMD_RETURN_IF_ERROR(WritePartial(path, renames.back().first, bytes));
  }
  for (const auto& [path, bytes] : files) {
    if (IsStream(path)) NORMD_RETURN_IF_ERROR(WriteStream(path, bytes));
  }
  for (const auto& [partial, target] : renames) {
    if (std::rename(partial.c_str(), target.c_str()) != 0) return SystemError(target);
  }
  return absl::OkStatus();
}

bool IsSameFile(const std::string& one, const std::string& other) {
  if (one.empty() || other.empty() || IsStream(one) || IsStream(other)) return false;
  std::error_code ignored;
  return fs::equivalent(one, other, ignored) || Resolve(one) == Resolve(other);
}

}  // namespace normd::cli
