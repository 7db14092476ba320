#ifndef SERVER_STORE_SHARED_FILE_H_
#define SERVER_STORE_SHARED_FILE_H_

#include <sys/stat.h>

#include <memory>
#include <optional>
#include <string>

#include "server/base/mutex.h"
#include "server/device/device.h"

namespace normd::store {

// A caller's shared-memory file, which may shrink at any moment. So the CPU never
// touches a mapping of it, where that would be a SIGBUS. It goes through read and
// write, and a GPU's copies use pages that are pinned. Thread-safe.
class SharedFile {
 public:
  // `prefix` is a folder and the start of a file's name, which `name` must share.
  static absl::StatusOr<std::shared_ptr<SharedFile>> Open(const std::string& prefix,
                                                          std::string_view name);
  ~SharedFile();

  // Says which bytes Pinned covers, and who pins them. Call it before sharing this.
  void Share(size_t offset, size_t bytes, device::Device* gpu);

  size_t opened_bytes() const { return opened_.st_size; }
  bool SameFile(const SharedFile& other) const {
    return opened_.st_dev == other.opened_.st_dev && opened_.st_ino == other.opened_.st_ino;
  }

  // Offsets are from the start of the file.
  absl::Status CheckReaches(size_t end) const;
  absl::Status Read(size_t offset, size_t bytes, char* to) const;
  absl::Status Write(size_t offset, size_t bytes, const char* from);
  // For a GPU's copies alone. Null if the pages cannot be pinned.
  device::Block Pinned(size_t offset);

 private:
  SharedFile(int descriptor, std::string_view name) : descriptor_(descriptor), name_(name) {}

  // The time of the file's last change.
  using Stamp = std::optional<std::pair<int64_t, int64_t>>;

  absl::Status Shrunk() const;
  Stamp ReadStamp() const;
  absl::Status WriteAll(size_t offset, size_t bytes, const char* from) const;

  const int descriptor_;
  const std::string name_;
  struct stat opened_{};
  size_t begin_ = 0;  // On a page boundary.
  size_t end_ = 0;
  device::Device* gpu_ = nullptr;
  Mutex mutex_;
  device::Block pinned_ ABSL_GUARDED_BY(mutex_);
  // While the file has this stamp, the pinned pages are its own.
  Stamp stamp_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace normd::store

#endif  // SERVER_STORE_SHARED_FILE_H_
