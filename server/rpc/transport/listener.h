#ifndef SERVER_RPC_TRANSPORT_LISTENER_H_
#define SERVER_RPC_TRANSPORT_LISTENER_H_

#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "server/rpc/transport/reactor.h"

namespace normd::rpc {

// A running gRPC server and its services.
struct Listener {
  // Cancels what is still open.
  ~Listener();

  std::vector<std::unique_ptr<RawService>> services;
  std::unique_ptr<Poller> poller;
  std::unique_ptr<grpc::Server> server;
  std::string address;  // With the port that was really taken.

  // Starts `services`, with reflection, on HOST:PORT or unix:PATH. Null
  // credentials mean plaintext.
  absl::Status Start(const std::string& where, grpc::ServerBuilder& builder,
                     std::shared_ptr<grpc::ServerCredentials> credentials,
                     const Poller::Options& polling);
};

std::string WithPort(const std::string& address, int port);
// Whether only this machine can reach it.
bool IsLocal(const std::string& address);

}  // namespace normd::rpc

#endif  // SERVER_RPC_TRANSPORT_LISTENER_H_
