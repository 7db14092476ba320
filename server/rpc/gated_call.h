#ifndef SERVER_RPC_GATED_CALL_H_
#define SERVER_RPC_GATED_CALL_H_

#include "server/rpc/call.h"

namespace normd::rpc {

// A call that reads each message only once the arrival gate lets it.
class GatedCall : public Call, public ArrivalGate::Reader {
 public:
  using Call::Call;

 protected:
  // Each of these leads to exactly one call of the next two. A chunk is of a tensor of this size,
  // or may be of any size if that is nothing.
  void ReadRequest() { Enter(0); }
  void ReadChunk(std::optional<size_t> tensor_bytes);
  // OK if message_ holds one.
  virtual void OnMessage(const absl::Status& status) = 0;
  // The caller has sent all. For a call that still needs a message, that is an error.
  virtual void OnNoMoreMessages();
  // Call it once the message is dealt with, or is counted against another limit.
  void LeaveGate() {
    message_.Clear();
    backend().gate.Leave(this);
  }
  void OnCancel() override;

 private:
  void Enter(size_t chunk_bytes);
  size_t message_limit() const { return backend().engine.options().max_message_bytes; }
  bool paused() const final { return is_paused(); }
  void OnSlot() final;
  void OnRefused(const absl::Status& cause, bool had_slot) final;
  void OnReadDone(bool ok) final;

  Time entered_;
  size_t chunk_bytes_ = 0;
};

}  // namespace normd::rpc

#endif  // SERVER_RPC_GATED_CALL_H_
