#ifndef SERVER_RPC_CALL_SERVICE_H_
#define SERVER_RPC_CALL_SERVICE_H_

#include <string>

#include "server/rpc/unary_call.h"

namespace normd::rpc {

// Adds a service whose methods are Calls to a router.
class CallService {
 public:
  CallService(std::string name, Backend& backend, Router& router)
      : name_(std::move(name)), backend_(backend), router_(router) {}

  void AddCall(const std::string& method,
               std::function<std::shared_ptr<Call>(const Call::Setting&)> make) {
    const auto& pool = *google::protobuf::DescriptorPool::generated_pool();
    const auto& request_type = *pool.FindMethodByName(name_ + "." + method)->input_type();
    router_.Add(
        name_, method,
        [setting = Call::Setting{backend_, backend_.metrics.ForMethod(method), request_type},
         make = std::move(make)] { return make(setting); });
  }

  void AddUnary(const std::string& method, UnaryCall::Handler handler, bool has_tensors = false) {
    AddCall(method, [handler = std::move(handler), has_tensors](const Call::Setting& setting) {
      return std::make_shared<UnaryCall>(setting, handler, has_tensors);
    });
  }

  // `decode` takes the message and a Decoded to fill.
  template <typename Decode>
  void AddTensorCall(const std::string& method, Decode decode) {
    const auto handler = [decode](const UnaryCall::Ptr& call, const grpc::ByteBuffer& message) {
      call->Run([&](Decoded& decoded) { return decode(message, decoded); });
    };
    AddUnary(method, handler, true);
  }

 private:
  const std::string name_;
  Backend& backend_;
  Router& router_;
};

}  // namespace normd::rpc

#endif  // SERVER_RPC_CALL_SERVICE_H_
