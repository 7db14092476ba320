#include "server/store/shared_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <system_error>

#include "normd/kernels/status.h"
#include "server/base/quote.h"

namespace normd::store {
namespace {

std::string LastError() { return std::generic_category().message(errno); }

}  // namespace

absl::StatusOr<std::shared_ptr<SharedFile>> SharedFile::Open(const std::string& prefix,
                                                             std::string_view name) {
  if (prefix.empty()) {
    return absl::FailedPreconditionError(
        "shared memory is off; start the server with --allow-shared-memory");
  }
  // As shm_open takes it.
  if (name.starts_with('/')) name.remove_prefix(1);
  const size_t folder = prefix.rfind('/') + 1;
  if (name.empty() || name.find_first_of(std::string_view("/\0", 2)) != std::string_view::npos ||
      !name.starts_with(prefix.substr(folder))) {
    return absl::PermissionDeniedError(
        absl::StrCat("shared_memory is ", Quote(name),
                     "; expected the bare name of a file under --allow-shared-memory, ", prefix));
  }
  const int descriptor = open(prefix.substr(0, folder).append(name).c_str(),
                              O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY);
  if (descriptor < 0) {
    const auto code =
        errno == ENOENT ? absl::StatusCode::kNotFound : absl::StatusCode::kPermissionDenied;
    const std::string cause = errno == ELOOP ? "it is a symbolic link" : LastError();
    return absl::Status(code, absl::StrCat("cannot open shared_memory ", Quote(name), ": ", cause));
  }
  std::shared_ptr<SharedFile> file(new SharedFile(descriptor, name));
  // A second link could bring in a file from outside the prefix.
  if (fstat(descriptor, &file->opened_) != 0 || !S_ISREG(file->opened_.st_mode) ||
      file->opened_.st_nlink > 1) {
    return absl::PermissionDeniedError(
        absl::StrCat("shared_memory ", Quote(name), " is not a regular file with one link"));
  }
  return file;
}

SharedFile::~SharedFile() { close(descriptor_); }

void SharedFile::Share(size_t offset, size_t bytes, device::Device* gpu) {
  begin_ = offset - offset % sysconf(_SC_PAGESIZE);
  end_ = offset + bytes;
  gpu_ = gpu;
  Pinned(offset);
}

absl::Status SharedFile::Shrunk() const {
  return absl::FailedPreconditionError(
      absl::StrCat("shared_memory ", Quote(name_), " has shrunk since it was registered"));
}

absl::Status SharedFile::CheckReaches(size_t end) const {
  struct stat now{};
  return fstat(descriptor_, &now) == 0 && static_cast<size_t>(now.st_size) >= end ? absl::OkStatus()
                                                                                  : Shrunk();
}

absl::Status SharedFile::Read(size_t offset, size_t bytes, char* to) const {
  for (size_t done = 0; done < bytes;) {
    const ssize_t got =
        pread(descriptor_, to + done, bytes - done, static_cast<off_t>(offset + done));
    if (got == 0) return Shrunk();
    if (got < 0 && errno != EINTR)
      return absl::InternalError(
          absl::StrCat(LastError(), ", reading shared_memory ", Quote(name_)));
    done += std::max<ssize_t>(got, 0);
  }
  return absl::OkStatus();
}

SharedFile::Stamp SharedFile::ReadStamp() const {
  struct stat now{};
  if (fstat(descriptor_, &now) != 0) return std::nullopt;
  return Stamp(std::in_place, now.st_ctim.tv_sec, now.st_ctim.tv_nsec);
}

absl::Status SharedFile::Write(size_t offset, size_t bytes, const char* from) {
  if (gpu_ == nullptr) return WriteAll(offset, bytes, from);
  // A write changes the stamp but replaces no page, so it is no reason to pin the file again.
  const MutexLock lock(mutex_);
  const bool current = stamp_ == ReadStamp();
  absl::Status status = WriteAll(offset, bytes, from);
  if (current) stamp_ = ReadStamp();
  return status;
}

absl::Status SharedFile::WriteAll(size_t offset, size_t bytes, const char* from) const {
  for (size_t done = 0; done < bytes;) {
    const ssize_t put =
        pwrite(descriptor_, from + done, bytes - done, static_cast<off_t>(offset + done));
    if (put < 0 && errno != EINTR) {
      const std::string cause = LastError();
      return absl::ResourceExhaustedError(
          absl::StrCat("cannot write shared_memory ", Quote(name_), ": ", cause));
    }
    done += std::max<ssize_t>(put, 0);
  }
  return absl::OkStatus();
}

device::Block SharedFile::Pinned(size_t offset) {
  if (gpu_ == nullptr) return nullptr;
  const MutexLock lock(mutex_);
  const Stamp stamp = ReadStamp();
  if (!stamp || !CheckReaches(end_).ok()) return nullptr;
  // A file that shrank and grew again has new pages, and the pinned ones are stale.
  if (std::exchange(stamp_, stamp) != stamp) {
    pinned_ = nullptr;
    const size_t bytes = end_ - begin_;
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_,
                       static_cast<off_t>(begin_));
    if (start == MAP_FAILED) return nullptr;
    pinned_ = gpu_->Pin(
        {static_cast<char*>(start), [bytes](char* memory) { munmap(memory, bytes); }}, bytes);
    // Pinning touches the pages, which may itself count as a change.
    stamp_ = ReadStamp();
  }
  return pinned_ ? device::Block(pinned_, pinned_.get() + (offset - begin_)) : nullptr;
}

}  // namespace normd::store
