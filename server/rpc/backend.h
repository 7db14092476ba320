#ifndef SERVER_RPC_BACKEND_H_
#define SERVER_RPC_BACKEND_H_

#include "server/base/cores.h"
#include "server/base/workers.h"
#include "server/engine/engine.h"
#include "server/rpc/arrival_gate.h"
#include "server/rpc/load_shedder.h"
#include "server/rpc/options.h"
#include "server/security/tokens.h"
#include "server/telemetry/log.h"
#include "server/telemetry/metrics.h"

namespace normd::rpc {

// What calls are served by. It outlives them.
struct Backend {
  const Options options;
  engine::Engine& engine;
  ArrivalGate& gate;
  const Budget::Reclaim reclaim_streams;
  Metrics& metrics;
  const security::Tokens* tokens;  // Null if none is asked for.
  const bool mutual_tls;

  Budget streams{"--max-streams", static_cast<size_t>(options.max_streams),
                 engine.options().identity_share, reclaim_streams};
  LoadShedder shedder;
  // These parse the messages that would take too long to parse on a network thread.
  Workers parsers{std::clamp(UsableCores() / 4, 2, 16)};
  // Callers without a token have a limit of their own, so that they cannot crowd others out.
  log::RateLimit log_limit;
  log::RateLimit anonymous_log_limit;
  std::atomic<uint64_t> calls = 0;
  std::atomic<bool> draining = false;
};

}  // namespace normd::rpc

#endif  // SERVER_RPC_BACKEND_H_
