#include "server/rpc/gated_call.h"

#include "absl/strings/str_cat.h"

namespace normd::rpc {

void GatedCall::ReadGated() {
  entered_ = Now();
  backend().gate.Enter(Self<Reader>(this), peer());
}

void GatedCall::OnSlot() {
  backend().metrics.ObserveSlotWait(Now() - entered_);
  StartRead(&message_);
}

void GatedCall::OnRefused(const absl::Status& cause, bool had_slot) {
  // Only that ends a read which is under way.
  if (had_slot) return Abort(cause);
  OnMessage(cause);
}

void GatedCall::OnReadDone(bool ok) {
  if (!ok) return OnNoMoreMessages();
  const size_t most = backend().engine.options().max_message_bytes;
  if (message_.Length() <= most) return OnMessage(absl::OkStatus());
  OnMessage(absl::ResourceExhaustedError(absl::StrCat("the request has ", message_.Length(),
                                                      " bytes; --max-message-bytes is ", most)));
}

void GatedCall::OnNoMoreMessages() {
  OnMessage(absl::CancelledError("the call ended without a whole request"));
}

void GatedCall::OnCancel() {
  if (backend().gate.Withdraw(this)) OnMessage(absl::CancelledError("the call was cancelled"));
}

}  // namespace normd::rpc
