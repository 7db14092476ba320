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
  // This must outlive the router's server. No method needs a token.
  void AddTo(Router& router);

  void SetReady(bool ready) { Set(ready_, ready); }
  // For good: neither live nor ready.
  void Fail() { Set(live_, false); }
  // Watches get the last word and end, as do later ones.
  void EndWatches() { Set(ending_, true); }

  bool live() const { return Serving("liveness").value_or(false); }
  bool ready() const { return Serving("").value_or(false); }

 private:
  class Query;
  class Watch;

  // Nothing for a name that is unknown.
  std::optional<bool> Serving(const std::string& name) const;
  // Also tells the watches.
  void Set(std::atomic<bool>& state, bool value);

  std::atomic<bool> live_ = true;
  std::atomic<bool> ready_ = false;
  std::atomic<bool> ending_ = false;
  Mutex mutex_;
  std::set<std::shared_ptr<Watch>> watches_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace normd::rpc

#endif  // SERVER_RPC_HEALTH_HEALTH_H_
