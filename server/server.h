#ifndef SERVER_SERVER_H_
#define SERVER_SERVER_H_

#include <memory>
#include <string>
#include <thread>

#include "server/config.h"
#include "server/engine/engine.h"
#include "server/metrics.h"

namespace grpc {
class Server;
class Service;
}  // namespace grpc

namespace normd {

// The devices, the engine and the two listeners, from start-up to shutdown.
class Server {
 public:
  static absl::StatusOr<std::unique_ptr<Server>> Start(Config config);
  // Lets calls finish for a few seconds, then cancels the rest.
  ~Server();

  // With the ports that were really taken.
  const std::string& address() const { return address_; }
  const std::string& metrics_address() const { return metrics_address_; }

 private:
  explicit Server(const Config& config);

  absl::Status Listen(const Config& config);
  void KeepTime(const std::stop_token& stop);

  Metrics metrics_;
  rpc::ArrivalGate gate_;
  std::unique_ptr<engine::Engine> engine_;
  std::unique_ptr<grpc::Service> service_;
  std::unique_ptr<grpc::Server> grpc_;
  std::string address_;
  std::string metrics_address_;
  std::jthread ticker_;
};

}  // namespace normd

#endif  // SERVER_SERVER_H_
