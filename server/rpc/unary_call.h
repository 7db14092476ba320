#ifndef SERVER_RPC_UNARY_CALL_H_
#define SERVER_RPC_UNARY_CALL_H_

#include <functional>

#include "normd/kernels/status.h"
#include "server/rpc/gated_call.h"
#include "server/rpc/submit.h"
#include "wire/codec.h"

namespace normd::rpc {

// A call with one request.
class UnaryCall : public GatedCall {
 public:
  using Ptr = std::shared_ptr<UnaryCall>;
  // Must see to it that the call is ended, now or later.
  using Handler = std::function<void(const Ptr&, const grpc::ByteBuffer&)>;

  // `handler` must outlive the call.
  UnaryCall(const Setting& setting, const Handler& handler, bool has_tensors)
      : GatedCall(setting), handler_(handler), has_tensors_(has_tensors) {}

  using Call::End;
  void Answer(const absl::Status& status, const google::protobuf::Message& response) {
    status.ok() ? EndWith(wire::Serialize(response, {})) : End(status);
  }
  // Has the engine run the request that `decode` fills, and answers with its reply.
  void Run(absl::FunctionRef<absl::Status(Decoded&)> decode);

 private:
  void OnStart() override;
  void OnMessage(const absl::Status& status) override;
  void OnCancel() override;

  const Handler& handler_;
  const bool has_tensors_;
  bool keeps_slot_ = false;
  Submitter submitter_{backend().engine};
};

// A handler for a method whose request carries no tensor.
template <typename Request, typename Serve>
UnaryCall::Handler WithRequest(Serve&& serve) {
  return [serve = std::forward<Serve>(serve)](const UnaryCall::Ptr& call,
                                              const grpc::ByteBuffer& message) {
    Request request;
    const absl::Status status = wire::Parse(message, request).status();
    if (!status.ok()) return call->End(status);
    serve(call, request);
  };
}

}  // namespace normd::rpc

#endif  // SERVER_RPC_UNARY_CALL_H_
