#ifndef SERVER_BASE_SOCKET_H_
#define SERVER_BASE_SOCKET_H_

#include <unistd.h>

#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace normd {

// Owns a file descriptor.
class FileHandle {
 public:
  explicit FileHandle(int descriptor) : descriptor_(descriptor) {}
  FileHandle(FileHandle&& other) noexcept : descriptor_(other.Release()) {}
  FileHandle& operator=(FileHandle&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~FileHandle() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  int get() const { return descriptor_; }
  int Release() { return std::exchange(descriptor_, -1); }

 private:
  int descriptor_;
};

// Listening sockets that never block. A name such as localhost may need several.
struct Listening {
  std::vector<FileHandle> sockets;
  std::string address;  // With the port that was really taken.
  std::string path;     // Only for a Unix socket.
};

// `address` is HOST:PORT or unix:PATH. The host [::] takes IPv4 too.
absl::StatusOr<Listening> Listen(const std::string& address);

// Whether only this machine can reach the address.
bool IsLocal(const std::string& address);

// Raises the process's soft limit on descriptors to its hard one, and gives the result.
size_t RaiseDescriptorLimit();

}  // namespace normd

#endif  // SERVER_BASE_SOCKET_H_
