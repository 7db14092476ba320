#ifndef SERVER_SERVER_H_
#define SERVER_SERVER_H_

#include <memory>
#include <string>
#include <thread>

#include "server/config.h"
#include "server/rpc/backend.h"
#include "server/rpc/health/health.h"
#include "server/rpc/transport/listener.h"
#include "server/security/tls.h"
#include "server/telemetry/http_server.h"
#include "server/telemetry/nvml.h"

namespace normd {

// The devices, the engine and the listeners, from start-up to shutdown.
class Server {
 public:
  static absl::StatusOr<std::unique_ptr<Server>> Start(Config config);
  ~Server();

  // Stops being ready, waits out the delay, and finishes what it has accepted.
  // What is left at the time limit ends with UNAVAILABLE.
  void Drain();
  // Has the token file and the certificates read now, and not within the next second.
  void Reload();

  // With the ports that were really taken.
  const std::string& address() const { return main_.address(); }
  const std::string& health_address() const { return probes_.address(); }
  const std::string& metrics_address() const { return metrics_address_; }

 private:
  explicit Server(Config config);

  absl::Status OpenSecurity();
  Budget::Reclaim Reclaim(rpc::Resource resource);
  absl::Status OpenEngine();
  absl::Status ListenForProbes();
  absl::Status ListenForCalls();
  absl::Status ListenForScrapes();
  void KeepTime(const std::stop_token& stop);
  void KeepWatch(const std::stop_token& stop);
  void KeepFilesCurrent(const std::stop_token& stop);
  // Turns both healths false for good, and ends every call.
  void Fail(const absl::Status& cause);
  void AbortAll(const absl::Status& cause);

  const Config config_;
  Metrics metrics_;
  std::optional<Nvml> nvml_;
  rpc::Health health_;
  rpc::ArrivalGate gate_;
  std::unique_ptr<security::Tls> tls_;
  std::unique_ptr<security::Tokens> tokens_;
  std::unique_ptr<engine::Engine> engine_;
  std::unique_ptr<rpc::Backend> backend_;
  rpc::Listener probes_;
  rpc::Listener main_;
  std::string metrics_address_;
  std::optional<HttpServer> scrapes_;
  std::atomic<bool> reload_wanted_ = false;
  std::jthread ticker_;
  std::jthread reloader_;
  std::jthread watchdog_;
};

// Serves until SIGINT, SIGTERM, a device fault or a stall, and then ends the process. Call
// it before any thread has started.
[[noreturn]] void ServeUntilStopped(Config config);

}  // namespace normd

#endif  // SERVER_SERVER_H_
