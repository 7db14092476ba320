#ifndef SERVER_RPC_TRANSPORT_LISTENER_H_
#define SERVER_RPC_TRANSPORT_LISTENER_H_

#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <deque>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/status.h"
#include "server/base/heartbeat.h"
#include "server/base/socket.h"
#include "server/rpc/transport/reactor.h"

namespace normd::rpc {

// A gRPC server on one address. It accepts connections itself and hands them to gRPC, whose own
// listener has no cap on them and stops for good once descriptors run out.
class Listener {
 public:
  explicit Listener(const Connections::Options& options)
      : options_(options), connections_(options) {}
  // Cancels what is still open.
  ~Listener();

  // Add the methods before Start.
  Router& router() { return router_; }
  // `address` is HOST:PORT or unix:PATH. Null credentials mean plaintext.
  absl::Status Start(const std::string& address, grpc::ServerBuilder& builder,
                     std::shared_ptr<grpc::ServerCredentials> credentials,
                     const Poller::Options& polling);
  // Takes no more calls, and waits up to `patience` for the open ones.
  void Shutdown(Duration patience);

  // Gives the name of a part that has missed this many of these checks in a row, or null.
  const char* FindStall(int checks);

  // With the port that was really taken.
  const std::string& address() const { return listening_.address; }
  Connections& connections() { return connections_; }

 private:
  struct Accepted {
    FileHandle socket;
    int listener;
    Time due;
  };

  void Run(const std::stop_token& stop);
  // Returns false if accepting fails for want of descriptors or memory.
  bool AcceptFrom(int socket);
  void HandToGrpc(FileHandle connection, int listener);

  const Connections::Options options_;
  Connections connections_;
  Router router_;
  Listening listening_;
  bool encrypted_ = false;
  int keepalive_ms_ = 0;
  std::unique_ptr<Poller> poller_;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor_;
  std::unique_ptr<grpc::Server> server_;
  std::deque<Accepted> accepted_;
  Heartbeat heartbeat_;
  std::jthread thread_;
};

}  // namespace normd::rpc

#endif  // SERVER_RPC_TRANSPORT_LISTENER_H_
