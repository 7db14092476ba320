#ifndef SERVER_RPC_NORM_SERVICE_H_
#define SERVER_RPC_NORM_SERVICE_H_

#include "server/rpc/backend.h"
#include "server/rpc/transport/reactor.h"

namespace normd::rpc {

// normd.v1.NormService.
void AddService(Backend& backend, Router& router);

}  // namespace normd::rpc

#endif  // SERVER_RPC_NORM_SERVICE_H_
