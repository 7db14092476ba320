#ifndef SERVER_RPC_BACKEND_H_
#define SERVER_RPC_BACKEND_H_

#include <list>
#include <memory>

#include "server/engine/engine.h"
#include "server/rpc/arrival_gate.h"
#include "server/rpc/options.h"
#include "server/security/tokens.h"
#include "server/telemetry/log.h"
#include "server/telemetry/metrics.h"

namespace normd::rpc {

class Call;

// The calls that are open. Thread-safe.
class OpenCalls {
 public:
  using Place = std::list<std::shared_ptr<Call>>::iterator;

  Place Add(std::shared_ptr<Call> call) {
    const MutexLock lock(mutex_);
    return calls_.insert(calls_.end(), std::move(call));
  }
  std::shared_ptr<Call> Remove(Place place) {
    const MutexLock lock(mutex_);
    std::shared_ptr<Call> call = std::move(*place);
    calls_.erase(place);
    return call;
  }
  std::vector<std::shared_ptr<Call>> All() const {
    const MutexLock lock(mutex_);
    return {calls_.begin(), calls_.end()};
  }

 private:
  mutable Mutex mutex_;
  std::list<std::shared_ptr<Call>> calls_ ABSL_GUARDED_BY(mutex_);
};

// What calls are served by. It outlives them.
struct Backend {
  const Options options;
  engine::Engine& engine;
  ArrivalGate& gate;
  Metrics& metrics;
  const security::Tokens* tokens;  // Null if none is asked for.
  const bool mutual_tls;

  OpenCalls open_calls;
  Budget streams{"--max-streams", static_cast<size_t>(options.max_streams)};
  log::RateLimit log_limit;
  std::atomic<uint64_t> calls = 0;
  std::atomic<bool> draining = false;
};

}  // namespace normd::rpc

#endif  // SERVER_RPC_BACKEND_H_
