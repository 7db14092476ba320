#include "server/rpc/gated_call.h"

namespace normd::rpc {

void GatedCall::ReadChunk(std::optional<size_t> tensor_bytes) {
  // This leaves room for the fields around a chunk's data.
  constexpr size_t kEnvelopeBytes = 64 << 10;
  Enter(std::min(tensor_bytes.value_or(message_limit()) + kEnvelopeBytes, message_limit()));
}

void GatedCall::Enter(size_t chunk_bytes) {
  entered_ = Now();
  chunk_bytes_ = chunk_bytes;
  backend().gate.Enter(Self<Reader>(this), caller(), chunk_bytes);
}

void GatedCall::OnSlot() {
  backend().metrics.ObserveSlotWait(Now() - entered_);
  if (chunk_bytes_ > 0 && chunk_bytes_ < message_limit())
    return StartRead(chunk_bytes_, "the limit for a chunk of this call's tensors");
  StartRead(message_limit(), "--max-message-bytes");
}

void GatedCall::OnRefused(const absl::Status& cause, bool had_slot) {
  // Only that ends a read which is under way.
  if (had_slot) return Abort(cause);
  backend().metrics.ObserveSlotWait(Now() - entered_);
  OnMessage(cause);
}

void GatedCall::OnReadDone(bool ok) {
  if (!ok) return OnNoMoreMessages();
  Receive([this] { OnMessage(CheckSize(message_limit(), "--max-message-bytes")); });
}

void GatedCall::OnNoMoreMessages() {
  OnMessage(absl::CancelledError("the call ended without a whole request"));
}

void GatedCall::OnCancel() {
  if (backend().gate.Withdraw(this))
    OnRefused(absl::CancelledError("the call was cancelled"), false);
}

}  // namespace normd::rpc
