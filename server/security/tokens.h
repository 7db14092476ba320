#ifndef SERVER_SECURITY_TOKENS_H_
#define SERVER_SECURITY_TOKENS_H_

#include <array>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/base/mutex.h"
#include "server/security/watched_files.h"

namespace normd::security {

// Bearer tokens, from a file whose lines are "IDENTITY TOKEN" or a token alone.
class Tokens {
 public:
  static absl::StatusOr<std::unique_ptr<Tokens>> Open(const std::string& path);

  // From one thread. A bad file leaves the tokens as they were.
  void Reload() { file_.Reload(); }
  bool stale() const { return file_.stale(); }
  // The identity for an authorization header, in a time that does not depend on
  // how near it is to any token. Thread-safe.
  absl::StatusOr<std::string> Identify(std::string_view header) const;

 private:
  struct Entry {
    std::array<unsigned char, 32> digest;
    std::string identity;
  };

  explicit Tokens(const std::string& path);
  absl::Status Accept(const std::string& text);

  WatchedFiles file_;
  mutable Mutex mutex_;
  std::shared_ptr<const std::vector<Entry>> entries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace normd::security

#endif  // SERVER_SECURITY_TOKENS_H_
