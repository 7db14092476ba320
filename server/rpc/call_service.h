#ifndef SERVER_RPC_CALL_SERVICE_H_
#define SERVER_RPC_CALL_SERVICE_H_

#include <string>

#include "server/rpc/unary_call.h"

namespace normd::rpc {

// A service whose methods are Calls.
class CallService : public RawService {
 public:
  CallService(std::string name, Backend& backend)
      : RawService(std::move(name)), backend_(backend) {}

  void AddCall(const std::string& method,
               std::function<std::shared_ptr<Call>(const Call::Setting&)> make) {
    Add(method, [setting = Call::Setting{backend_, backend_.metrics.ForMethod(method)},
                 make = std::move(make)] { return make(setting); });
  }

  void AddUnary(const std::string& method, UnaryCall::Handler handler) {
    AddCall(method, [handler = std::move(handler)](const Call::Setting& setting) {
      return std::make_shared<UnaryCall>(setting, handler);
    });
  }

 private:
  Backend& backend_;
};

}  // namespace normd::rpc

#endif  // SERVER_RPC_CALL_SERVICE_H_
