#ifndef SERVER_SECURITY_TLS_H_
#define SERVER_SECURITY_TLS_H_

#include <ctime>
#include <memory>

#include "absl/status/statusor.h"
#include "server/security/options.h"
#include "server/security/watched_files.h"

namespace grpc {
class ServerCredentials;
}  // namespace grpc

namespace normd::security {

// TLS whose certificates can change while the server runs. gRPC's own file
// watcher is not used: it hands a broken or mismatched pair on unchecked.
class Tls {
 public:
  static absl::StatusOr<std::unique_ptr<Tls>> Open(const Options& options);
  ~Tls();

  // For one listener, which this must outlive.
  std::shared_ptr<grpc::ServerCredentials> Credentials();
  // From one thread. New connections get the new pair, if it is a good one.
  void Reload() { files_.Reload(); }
  // When the first certificate of the chain in use expires.
  std::time_t expiry() const;
  bool stale() const { return files_.stale(); }

 private:
  struct State;
  explicit Tls(const Options& options);

  const std::unique_ptr<State> state_;
  WatchedFiles files_;
};

}  // namespace normd::security

#endif  // SERVER_SECURITY_TLS_H_
