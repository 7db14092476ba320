#ifndef SERVER_RPC_GATED_CALL_H_
#define SERVER_RPC_GATED_CALL_H_

#include "server/rpc/call.h"

namespace normd::rpc {

// A call that reads each message only once it has an arrival slot.
class GatedCall : public Call, public ArrivalGate::Reader {
 public:
  using Call::Call;

 protected:
  // Leads to exactly one call of the next two.
  void ReadGated();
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

  grpc::ByteBuffer message_;

 private:
  void OnSlot() final;
  void OnRefused(const absl::Status& cause, bool had_slot) final;
  void OnReadDone(bool ok) final;

  Time entered_;
};

}  // namespace normd::rpc

#endif  // SERVER_RPC_GATED_CALL_H_
