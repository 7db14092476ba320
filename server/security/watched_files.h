#ifndef SERVER_SECURITY_WATCHED_FILES_H_
#define SERVER_SECURITY_WATCHED_FILES_H_

#include <atomic>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace normd::security {

// Hands files' contents to `accept` whenever they differ from the last time. It
// compares contents because Kubernetes swaps a secret by moving a link.
class WatchedFiles {
 public:
  using Accept = std::function<absl::Status(const std::vector<std::string>&)>;
  // A file that cannot be read has no value.
  using Contents = std::vector<std::optional<std::string>>;
  using OnRefusal = std::function<void(const Contents&)>;

  WatchedFiles(std::string what, std::vector<std::string> paths, Accept accept,
               OnRefusal on_refusal = nullptr)
      : what_(std::move(what)),
        paths_(std::move(paths)),
        accept_(std::move(accept)),
        on_refusal_(std::move(on_refusal)) {}

  absl::Status Load() { return Offer(Read()); }
  // Logs a change once, whether it was accepted or not.
  void Reload();
  // Whether the files as they stand were refused, so that older contents are in use. Thread-safe.
  bool stale() const { return stale_; }

 private:
  Contents Read() const;
  absl::Status Offer(Contents contents);

  const std::string what_;
  const std::vector<std::string> paths_;
  const Accept accept_;
  const OnRefusal on_refusal_;
  Contents seen_;
  std::atomic<bool> stale_ = false;
};

}  // namespace normd::security

#endif  // SERVER_SECURITY_WATCHED_FILES_H_
