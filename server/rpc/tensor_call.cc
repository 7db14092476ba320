#include "server/rpc/tensor_call.h"

#include <atomic>

#include "normd/kernels/status.h"
#include "server/rpc/translate.h"

namespace normd::rpc {
namespace {

using engine::Time;

Time Now() { return std::chrono::steady_clock::now(); }

Time DeadlineOf(const grpc::CallbackServerContext& context) {
  const auto left = context.deadline() - std::chrono::system_clock::now();
  return left > std::chrono::hours(24 * 365) ? Time::max() : Now() + left;
}

class TensorCall : public RawReactor,
                   public ArrivalGate::Guest,
                   public std::enable_shared_from_this<TensorCall> {
 public:
  TensorCall(Pass pass, Time deadline, const Backend& backend)
      : pass_(pass), deadline_(deadline), backend_(backend) {}

  void Begin(std::string caller) {
    self_ = shared_from_this();
    backend_.gate.Enter(self_, std::move(caller));
  }

 private:
  void OnSlot() override { StartRead(&message_); }

  void OnTimeout() override {
    if (!read_over_.exchange(true))
      End(absl::DeadlineExceededError("the request did not arrive within --arrival-timeout"));
  }

  void OnReadDone(bool ok) override {
    const bool timed_out = read_over_.exchange(true);
    if (!timed_out) {
      if (ok) {
        Submit();
      } else {
        // gRPC has told the caller itself if the message was too long.
        End(absl::CancelledError("the call ended without a whole request"));
      }
    }
    backend_.gate.Leave(this);
  }

  void Submit() {
    arrived_ = Now();
    Decoded decoded;
    const absl::Status status = Decode(pass_, message_, decoded);
    message_.Clear();
    kind_ = decoded.kind;
    as_values_ = decoded.as_values;
    if (!status.ok()) {
      if (decoded.request.sync) backend_.engine.Refuse(*decoded.request.sync, pass_, status);
      return End(status);
    }
    decoded.request.deadline = deadline_;
    const engine::Engine::Ticket ticket = backend_.engine.Submit(
        std::move(decoded.request),
        [self = shared_from_this()](const absl::StatusOr<engine::Reply>& reply) {
          if (reply.ok()) return self->Answer(*reply);
          self->End(reply.status());
        });
    {
      const MutexLock lock(mutex_);
      ticket_ = ticket;
      if (!cancelled_) return;
    }
    backend_.engine.Cancel(ticket);
  }

  void Answer(const engine::Reply& reply) {
    const Time ran = Now();
    const engine::Timing& timing = reply.timing;
    response_ = Encode(pass_, reply, as_values_, timing.admitted - arrived_);
    Metrics& metrics = backend_.metrics;
    metrics.ObserveStage(Metrics::kArrive, arrived_ - started_);
    metrics.ObserveStage(Metrics::kDecode, timing.admitted - arrived_);
    metrics.ObserveStage(Metrics::kQueue, timing.queue);
    metrics.ObserveStage(Metrics::kGather, timing.gather);
    metrics.ObserveStage(Metrics::kDevice, timing.run);
    metrics.ObserveStage(Metrics::kEncode, Now() - ran);
    Count(absl::StatusCode::kOk);
    StartWriteAndFinish(&response_, {}, grpc::Status::OK);
  }

  void End(const absl::Status& status) {
    Count(status.code());
    Finish({static_cast<grpc::StatusCode>(status.code()), std::string(status.message())});
  }

  void Count(absl::StatusCode code) const {
    backend_.metrics.CountCall(pass_, kind_, code);
    backend_.metrics.ObserveCall(Now() - started_);
  }

  // Whoever has the call still ends it: the gate, the read or the engine.
  void OnCancel() override {
    if (backend_.gate.Withdraw(this)) return End(absl::CancelledError("the call was cancelled"));
    engine::Engine::Ticket ticket;
    {
      const MutexLock lock(mutex_);
      cancelled_ = true;
      ticket = ticket_;
    }
    backend_.engine.Cancel(ticket);
  }

  void OnDone() override {
    response_.Clear();
    self_.reset();
  }

  const Pass pass_;
  const Time started_ = Now();
  const Time deadline_;
  const Backend backend_;
  std::shared_ptr<TensorCall> self_;
  grpc::ByteBuffer message_;
  grpc::ByteBuffer response_;
  // Decides between the read and its time-out.
  std::atomic<bool> read_over_ = false;
  Time arrived_;
  std::optional<Kind> kind_;
  bool as_values_ = false;

  Mutex mutex_;
  bool cancelled_ ABSL_GUARDED_BY(mutex_) = false;
  engine::Engine::Ticket ticket_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

RawReactor* StartTensorCall(Pass pass, grpc::CallbackServerContext& context,
                            const Backend& backend) {
  const auto call = std::make_shared<TensorCall>(pass, DeadlineOf(context), backend);
  call->Begin(context.peer());
  return call.get();
}

}  // namespace normd::rpc
