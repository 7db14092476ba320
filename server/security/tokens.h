#ifndef SERVER_SECURITY_TOKENS_H_
#define SERVER_SECURITY_TOKENS_H_

#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/base/mutex.h"
#include "server/security/watched_files.h"

namespace normd::security {

// What one token allows. A call keeps it for as long as the call is open.
struct Grant {
  explicit Grant(std::string name) : identity(std::move(name)) {}

  std::string identity;
  // The token has left the file, or now belongs to another identity.
  std::atomic<bool> revoked = false;
};

// Bearer tokens, from a file whose lines are "IDENTITY TOKEN" or a token alone.
class Tokens {
 public:
  static absl::StatusOr<std::unique_ptr<Tokens>> Open(const std::string& path);

  // From one thread. A faulty file adds no token, and keeps only those that it still shows.
  void Reload() { file_.Reload(); }
  bool stale() const { return file_.stale(); }
  // The grant for an authorization header, in a time that does not depend on
  // how near it is to any token. Thread-safe.
  absl::StatusOr<std::shared_ptr<const Grant>> Identify(std::string_view header) const;

 private:
  using Digest = std::array<unsigned char, 32>;
  using Grants = std::map<Digest, std::shared_ptr<Grant>>;

  explicit Tokens(const std::string& path);
  absl::Status Accept(const std::string& text);
  void KeepThoseIn(const std::string& faulty_text);
  void Apply(Grants grants);
  std::shared_ptr<const Grants> grants() const;

  WatchedFiles file_;
  Grants last_good_;
  mutable Mutex mutex_;
  std::shared_ptr<const Grants> grants_ ABSL_GUARDED_BY(mutex_) = std::make_shared<Grants>();
};

}  // namespace normd::security

#endif  // SERVER_SECURITY_TOKENS_H_
