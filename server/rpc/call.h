#ifndef SERVER_RPC_CALL_H_
#define SERVER_RPC_CALL_H_

#include <atomic>
#include <memory>
#include <string>

#include "server/rpc/backend.h"
#include "server/rpc/transport/reactor.h"

namespace normd::rpc {

// What all calls share: identity, request id, time limits, logging and counting.
class Call : public Reactor {
 public:
  struct Setting {
    Backend& backend;
    Metrics::Method& method;
  };

  explicit Call(const Setting& setting) : backend_(setting.backend), method_(setting.method) {}

  // Ends the call if its reply has gone unread for too long. Call it every few milliseconds.
  void Tick(Time now);
  // Ends the call from outside, whatever it is doing. Thread-safe.
  void Abort(const absl::Status& cause);
  // The server wants to stop, and Backend::draining is set. Thread-safe.
  virtual void OnDrain() {}

  // Counts and logs the end of this call, or of one that it carries.
  void Report(Metrics::Method& method, std::optional<Kind> kind, const absl::Status& status,
              std::string_view part = {}) const;

  Backend& backend() const { return backend_; }
  const std::string& identity() const { return identity_; }
  Time started() const { return started_; }
  Time deadline() const { return deadline_; }

 protected:
  // Once the caller is authenticated.
  virtual void Begin() = 0;
  virtual void OnWritten(bool /*ok*/) {}

  // One of these two, once, ends the call.
  void End(const absl::Status& status);
  // `lease` is held until the caller has taken the message.
  void EndWith(const grpc::ByteBuffer& message, std::shared_ptr<const void> lease = nullptr);
  // One at a time, each followed by OnWritten.
  void Write(const grpc::ByteBuffer& message, std::shared_ptr<const void> lease = nullptr);

  // For calls that stay open.
  absl::Status TakeStream();

  const std::string& peer() const { return peer_; }

  std::optional<Kind> kind_;

 private:
  absl::Status Authenticate();
  std::string RequestId() const;
  void OnStart() final;
  void OnWriteDone(bool ok) final;
  void OnDone() final;

  Backend& backend_;
  Metrics::Method& method_;
  const Time started_ = Now();
  const uint64_t serial_ = ++backend_.calls;
  Time deadline_;
  std::string peer_;
  std::string given_id_;
  std::string identity_;
  OpenCalls::Place place_;
  Charge stream_;
  std::shared_ptr<const void> lease_;
  std::atomic<Time> taken_by_ = Time::max();
  // An aborted call sees only a cancellation, and is counted under this.
  std::atomic<absl::StatusCode> aborted_as_ = absl::StatusCode::kOk;
  std::atomic<bool> over_ = false;  // Or aborted.
};

grpc::Status ToGrpc(const absl::Status& status);

}  // namespace normd::rpc

#endif  // SERVER_RPC_CALL_H_
