#include "server/rpc/unary_call.h"

namespace normd::rpc {

void UnaryCall::Begin() { backend().gate.Enter(Self<Guest>(this), peer()); }

void UnaryCall::OnSlot() {
  State expected = kWaiting;
  if (!state_.compare_exchange_strong(expected, kStarting)) return;
  StartRead(&message_);
  expected = kStarting;
  state_.compare_exchange_strong(expected, kReading);
}

void UnaryCall::OnRefused(const absl::Status& cause) {
  State state = state_;
  do {
    if (state == kOver) return;
    // Finishing now could come before StartRead.
    if (state == kStarting) return Abort(cause);
  } while (!state_.compare_exchange_weak(state, kOver));
  End(cause);
}

void UnaryCall::OnReadDone(bool ok) {
  if (state_.exchange(kOver) != kOver) {
    const absl::Status status =
        ok ? CheckSize(message_) : absl::CancelledError("the call ended without a whole request");
    if (status.ok()) {
      handler_(Self(this), message_);
    } else {
      End(status);
    }
  }
  message_.Clear();
  backend().gate.Leave(this);
}

void UnaryCall::Answer(const absl::Status& status, const google::protobuf::Message& response) {
  if (!status.ok()) return End(status);
  EndWith(wire::Serialize(response, {}));
}

void UnaryCall::Run(absl::FunctionRef<absl::Status(Decoded&)> decode) {
  const engine::Engine::Ticket ticket =
      Submit(*this, started(), deadline(), decode,
             [self = Self(this)](std::optional<Kind> kind, absl::StatusOr<Encoded> reply) {
               self->kind_ = kind;
               if (!reply.ok()) return self->End(reply.status());
               self->EndWith(reply->message, std::move(reply->lease));
             });
  {
    const MutexLock lock(ticket_mutex_);
    ticket_ = ticket;
    if (!cancelled_) return;
  }
  backend().engine.Cancel(ticket);
}

// Whoever has the call still ends it: the gate, the read or the engine.
void UnaryCall::OnCancel() {
  if (backend().gate.Withdraw(this)) return End(absl::CancelledError("the call was cancelled"));
  engine::Engine::Ticket ticket;
  {
    const MutexLock lock(ticket_mutex_);
    cancelled_ = true;
    ticket = ticket_;
  }
  backend().engine.Cancel(ticket);
}

}  // namespace normd::rpc
