#ifndef SERVER_RPC_HEALTH_HEALTH_H_
#define SERVER_RPC_HEALTH_HEALTH_H_

#include <memory>
#include <optional>
#include <set>
#include <string>

#include "server/base/mutex.h"
#include "server/rpc/transport/reactor.h"

namespace normd::rpc {

// gRPC's health protocol. "liveness" says that a restart would not help; "",
// "readiness" and the service's name, that calls are welcome. gRPC's own service
// cannot end its watches, which would hold up a drain. Thread-safe.
class Health {
 public:
  // For one server, which this must outlive.
  std::unique_ptr<RawService> MakeService();

  void SetReady(bool ready);
  // For good: neither live nor ready.
  void Fail();
  // Watches get the last word and end, as do later ones.
  void EndWatches();

  bool live() const { return Serving("liveness").value_or(false); }
  bool ready() const { return Serving("").value_or(false); }

 private:
  class Query;

  // Nothing for a name that is unknown.
  std::optional<bool> Serving(const std::string& name) const;
  void Notify();

  mutable Mutex mutex_;
  bool live_ ABSL_GUARDED_BY(mutex_) = true;
  bool ready_ ABSL_GUARDED_BY(mutex_) = false;
  bool ending_ ABSL_GUARDED_BY(mutex_) = false;
  std::set<std::shared_ptr<Query>> queries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace normd::rpc

#endif  // SERVER_RPC_HEALTH_HEALTH_H_
