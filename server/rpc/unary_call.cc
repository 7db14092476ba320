#include "server/rpc/unary_call.h"

namespace normd::rpc {

void UnaryCall::OnMessage(const absl::Status& status) {
  if (status.ok()) {
    handler_(Self(this), message_);
  } else {
    End(status);
  }
  LeaveGate();
}

void UnaryCall::Answer(const absl::Status& status, const google::protobuf::Message& response) {
  if (!status.ok()) return End(status);
  EndWith(wire::Serialize(response, {}));
}

void UnaryCall::Run(absl::FunctionRef<absl::Status(Decoded&)> decode) {
  const engine::Engine::Ticket ticket =
      Submit(Self(this), method(), started(), deadline(), decode,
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
  GatedCall::OnCancel();
  engine::Engine::Ticket ticket;
  {
    const MutexLock lock(ticket_mutex_);
    cancelled_ = true;
    ticket = ticket_;
  }
  backend().engine.Cancel(ticket);
}

}  // namespace normd::rpc
