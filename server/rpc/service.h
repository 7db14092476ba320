#ifndef SERVER_RPC_SERVICE_H_
#define SERVER_RPC_SERVICE_H_

#include <grpcpp/impl/service_type.h>

#include <memory>

#include "server/rpc/tensor_call.h"

namespace normd::rpc {

// normd.v1.NormService.
std::unique_ptr<grpc::Service> MakeService(const Backend& backend);

}  // namespace normd::rpc

#endif  // SERVER_RPC_SERVICE_H_
