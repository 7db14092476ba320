// Calls as raw streams of bytes, on a Poller's threads.
//
// Every method is served this way, even if it is unary on the wire: a unary
// handler runs only once the whole message is in memory, too late to say no.

#ifndef SERVER_RPC_TRANSPORT_REACTOR_H_
#define SERVER_RPC_TRANSPORT_REACTOR_H_

#include <grpcpp/impl/service_type.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/byte_buffer.h>

#include <deque>
#include <functional>
#include <memory>
#include <string>

#include "server/rpc/transport/poller.h"

namespace normd::rpc {

// gRPC's side of one call.
class GrpcCall;

// As gRPC's own ServerBidiReactor: one read and one write at a time, then exactly
// one Finish, after which nothing is started. Steps may be started from any
// thread, and the On methods may run at the same time as each other.
class Reactor : public std::enable_shared_from_this<Reactor> {
 public:
  Reactor();
  virtual ~Reactor();

 protected:
  virtual void OnStart() = 0;
  virtual void OnReadDone(bool /*ok*/) {}
  virtual void OnWriteDone(bool /*ok*/) {}
  // Never before OnStart has returned.
  virtual void OnCancel() {}
  // The last of them.
  virtual void OnDone() {}

  void StartRead(grpc::ByteBuffer* message);
  void StartWrite(const grpc::ByteBuffer& message);
  void StartWriteAndFinish(const grpc::ByteBuffer& message);
  void Finish(const grpc::Status& status);
  // Says that the call may stay open for long, with nothing to do.
  void Linger();

  // From OnStart on.
  grpc::ServerContext& context() const;
  bool cancelled() const;

  template <typename T>
  std::shared_ptr<T> Self(T* self) {
    return {shared_from_this(), self};
  }

 private:
  friend class GrpcCall;

  std::unique_ptr<GrpcCall> call_;
};

// Registers its methods by hand, because generated code cannot serve a unary
// method as a stream. A generic service could, but reflection would not list it.
class RawService : public grpc::Service {
 public:
  using Factory = std::function<std::shared_ptr<Reactor>()>;

  explicit RawService(std::string name) : name_(std::move(name)) {}

  void Add(const std::string& method, Factory factory);
  // Once the server has started.
  void Accept(Poller& poller);

 private:
  friend class GrpcCall;

  const std::string name_;
  std::deque<std::pair<std::string, Factory>> methods_;  // By path.
};

}  // namespace normd::rpc

#endif  // SERVER_RPC_TRANSPORT_REACTOR_H_
