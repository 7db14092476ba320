#ifndef SERVER_RPC_CALL_H_
#define SERVER_RPC_CALL_H_

#include <atomic>
#include <memory>
#include <string>

#include "server/rpc/backend.h"
#include "server/rpc/transport/reactor.h"
#include "wire/codec.h"

namespace normd::rpc {

// What all calls that need a token share: identity, request id, logging and counting.
class Call : public Reactor {
 public:
  struct Setting {
    Backend& backend;
    Metrics::Method& method;
    const google::protobuf::Descriptor& request_type;
  };

  explicit Call(const Setting& setting)
      : backend_(setting.backend), method_(&setting.method), request_type_(setting.request_type) {}

  // Counts and logs the end of this call, or of one that it carries, and gives the code it counted.
  absl::StatusCode Report(Metrics::Method& method, std::optional<Kind> kind, absl::Status status,
                          std::string_view part = {}) const;
  // Logs a tensor call that has succeeded, if it took longer than --slow-call.
  void ReportIfSlow(const Metrics::Method& method, const engine::Reply& reply,
                    const Metrics::Stages& stages) const;

  bool revoked() const final { return grant_ != nullptr && grant_->revoked; }

  Backend& backend() const { return backend_; }
  const std::string& identity() const { return caller_.identity; }
  Metrics::Method& method() const { return *method_; }
  Time started() const { return started_; }
  Time deadline() const { return deadline_; }

 protected:
  virtual void OnWritten(bool /*ok*/) {}
  // The call is being aborted. What this lets go of is free for the call that is waiting for it.
  virtual void ReleaseNow(const absl::Status& /*cause*/) {}

  // One of these two, once, ends the call.
  void End(const absl::Status& status);
  // `lease` is held until the caller has taken the message.
  void EndWith(const grpc::ByteBuffer& message, std::shared_ptr<const void> lease = nullptr);
  // One at a time, each followed by OnWritten.
  void Write(const grpc::ByteBuffer& message, std::shared_ptr<const void> lease = nullptr);

  // Has the metrics and the log show this call under another method.
  void CountAs(Metrics::Method& method) { method_ = &method; }
  // For a stream that only helps another call, whose end is the one that counts.
  void LeaveUncounted() { counted_ = false; }

  // For a call with tensors, before work is spent on it. Fails if it would miss its deadline.
  absl::Status CheckLoad();
  // For a rank of a sync group, whose time depends on the other ranks and not on the load.
  void LeaveOutOfLoad() {
    backend_.shedder.Finish(std::exchange(load_, {}), absl::StatusCode::kCancelled, Now());
  }
  // For calls that stay open.
  absl::Status TakeStream();

  // Counts message_, and runs `parse` on another thread if it would hold this one up.
  template <typename Parse>
  void Receive(Parse parse) {
    usage_->CountReceived(message_.Length());
    if (wire::IsQuickToParse(message_, request_type_)) return parse();
    backend_.parsers.Post(caller_, message_.Length(), [self = Self(this), parse] { parse(); });
  }

  std::optional<Kind> kind_;

 private:
  void HoldForReply(const grpc::ByteBuffer& message, std::shared_ptr<const void> lease);
  void ReleaseStream();
  std::string RequestId() const;
  bool MayLog(log::Level level) const;
  void Log(log::Level level, std::string_view message, const Metrics::Method& method,
           log::Fields fields) const;
  absl::Status Authenticate() final;
  void OnRefusedAtStart(const absl::Status& cause) final { End(cause); }
  void OnAbort(const absl::Status& cause) final;
  void OnWriteDone(bool ok) final;
  void OnDone() final;

  Backend& backend_;
  std::atomic<Metrics::Method*> method_;
  bool counted_ = true;
  const google::protobuf::Descriptor& request_type_;
  const Time started_ = Now();
  const uint64_t serial_ = ++backend_.calls;
  Time deadline_;
  std::shared_ptr<const security::Grant> grant_;
  std::string given_id_;
  std::string trace_id_;
  Metrics::Identity* usage_ = nullptr;  // Null unless the call is authenticated.
  Charge stream_;
  LoadShedder::Ticket load_;
  // Nothing while a large reply is on its way, because the caller may yet miss its deadline.
  std::optional<absl::StatusCode> counted_as_ = absl::StatusCode::kCancelled;
  std::shared_ptr<const void> lease_;
  // An aborted call sees only a cancellation, and is counted under this.
  std::atomic<absl::StatusCode> aborted_as_ = absl::StatusCode::kOk;
};

}  // namespace normd::rpc

#endif  // SERVER_RPC_CALL_H_
