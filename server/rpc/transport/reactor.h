// Calls as raw streams of bytes, on a Poller's threads.
//
// Every method is served this way, even if it is unary on the wire: a unary
// handler runs only once the whole message is in memory, too late to say no.

#ifndef SERVER_RPC_TRANSPORT_REACTOR_H_
#define SERVER_RPC_TRANSPORT_REACTOR_H_

#include <google/protobuf/message.h>
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/support/byte_buffer.h>

#include <functional>
#include <memory>
#include <set>
#include <string>
#include <unordered_map>

#include "server/rpc/transport/connections.h"
#include "server/rpc/transport/poller.h"

namespace normd::rpc {

// gRPC's side of one call.
class GrpcCall;

// As gRPC's own ServerBidiReactor: one read and one write at a time, then exactly
// one Finish, after which nothing is started. Steps may be started from any
// thread, and the On methods may run at the same time as each other.
class Reactor : public WatchedCall, public std::enable_shared_from_this<Reactor> {
 public:
  Reactor();
  ~Reactor() override;

  void Abort(const absl::Status& cause) final;

 protected:
  // This comes first. A method that needs a token sets the identity and `authenticated_` here.
  virtual absl::Status Authenticate() { return absl::OkStatus(); }
  // Then comes one of these two. By default the first lingers and reads. The second must finish.
  virtual void OnStart();
  virtual void OnRefusedAtStart(const absl::Status& cause) { Finish(cause); }
  virtual void OnReadDone(bool /*ok*/) {}
  virtual void OnWriteDone(bool /*ok*/) {}
  // Never before OnStart has returned.
  virtual void OnCancel() {}
  virtual void OnAbort(const absl::Status& /*cause*/) {}
  // The last of them.
  virtual void OnDone() {}

  // Reads into message_. One that runs well past the limit aborts the call, with an error that
  // names `flag`. One that has arrived may still be too long, which CheckSize then says.
  void StartRead(size_t limit = Connections::kAnonymousMessageBytes,
                 const char* flag = kAnonymousLimit);
  absl::Status CheckSize(size_t limit, const char* flag) const;
  // Checks message_ against the limit of its read, parses it and lets it go.
  absl::Status TakeMessage(google::protobuf::Message& parsed);
  void StartWrite(const grpc::ByteBuffer& message);
  void StartWriteAndFinish(const grpc::ByteBuffer& message);
  void Finish(const absl::Status& status);
  // Says that the call may stay open for long, with nothing to do.
  void Linger();

  grpc::GenericServerContext& context() const;
  const std::string& peer() const { return peer_; }
  bool cancelled() const;

  template <typename T>
  std::shared_ptr<T> Self(T* self) {
    return {shared_from_this(), self};
  }

  grpc::ByteBuffer message_;

 private:
  friend class GrpcCall;

  static constexpr const char* kAnonymousLimit = "the limit for a call without a token";

  std::unique_ptr<GrpcCall> call_;
  std::string peer_;
  size_t message_limit_ = 0;
  std::atomic<bool> over_ = false;  // The call is done, or has been aborted.
};

// Makes a reactor for each call, by its method.
class Router {
 public:
  using Factory = std::function<std::shared_ptr<Reactor>()>;

  void Add(const std::string& service, const std::string& method, Factory factory);
  const std::set<std::string>& services() const { return services_; }

  // Register this with the server, and call Accept once that has started.
  grpc::AsyncGenericService* generic() { return &generic_; }
  void Accept(Poller& poller, Connections& connections);

 private:
  friend class GrpcCall;

  std::shared_ptr<Reactor> Make(const std::string& path) const;

  grpc::AsyncGenericService generic_;
  std::set<std::string> services_;
  std::unordered_map<std::string, Factory> by_path_;
};

// Clients refuse trailers past 8 KiB, and would lose the code with the text.
inline std::string ShortMessage(const absl::Status& status) {
  return std::string(status.message().substr(0, 2000));
}

}  // namespace normd::rpc

#endif  // SERVER_RPC_TRANSPORT_REACTOR_H_
