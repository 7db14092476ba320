#include "server/rpc/unary_call.h"

namespace normd::rpc {

void UnaryCall::OnStart() {
  const absl::Status status = has_tensors_ ? CheckLoad() : absl::OkStatus();
  status.ok() ? ReadRequest() : End(status);
}

void UnaryCall::OnMessage(const absl::Status& status) {
  if (status.ok()) {
    handler_(Self(this), message_);
  } else {
    End(status);
  }
  keeps_slot_ ? message_.Clear() : LeaveGate();
}

void UnaryCall::Run(absl::FunctionRef<absl::Status(Decoded&)> decode) {
  const auto decode_and_note = [&](Decoded& decoded) {
    NORMD_RETURN_IF_ERROR(decode(decoded));
    // A rank waits for others, which the gate must not hold back.
    if (decoded.request.sync) LeaveOutOfLoad();
    keeps_slot_ = !decoded.request.sync && backend().gate.KeepUntilAnswered(this);
    return absl::OkStatus();
  };
  const auto answer = [this](std::optional<Kind> kind, absl::StatusOr<Encoded> reply) {
    kind_ = kind;
    reply.ok() ? EndWith(reply->message, std::move(reply->lease)) : End(reply.status());
    if (keeps_slot_) backend().gate.Leave(this);
  };
  submitter_.Submit(Self(this), method(), started(), deadline(), decode_and_note, answer);
}

// Whoever has the call still ends it: the gate, the read or the engine.
void UnaryCall::OnCancel() {
  GatedCall::OnCancel();
  submitter_.Cancel();
}

}  // namespace normd::rpc
