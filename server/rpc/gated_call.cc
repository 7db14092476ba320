#include "server/rpc/gated_call.h"

namespace normd::rpc {

void GatedCall::ReadGated() {
  entered_ = Now();
  backend().gate.Enter(Self<Reader>(this), caller());
}

void GatedCall::OnSlot() {
  backend().metrics.ObserveSlotWait(Now() - entered_);
  StartRead(&message_, backend().engine.options().max_message_bytes, "--max-message-bytes");
}

void GatedCall::OnRefused(const absl::Status& cause, bool had_slot) {
  // Only that ends a read which is under way.
  if (had_slot) return Abort(cause);
  OnMessage(cause);
}

void GatedCall::OnReadDone(bool ok) {
  if (!ok) return OnNoMoreMessages();
  Receive(message_, [this] { OnMessage(CheckSize(message_)); });
}

void GatedCall::OnNoMoreMessages() {
  OnMessage(absl::CancelledError("the call ended without a whole request"));
}

void GatedCall::OnCancel() {
  if (backend().gate.Withdraw(this, caller()))
    OnMessage(absl::CancelledError("the call was cancelled"));
}

}  // namespace normd::rpc
