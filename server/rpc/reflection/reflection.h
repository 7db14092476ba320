#ifndef SERVER_RPC_REFLECTION_REFLECTION_H_
#define SERVER_RPC_REFLECTION_REFLECTION_H_

#include "server/rpc/transport/reactor.h"

namespace normd::rpc {

// gRPC's reflection protocol, v1 and v1alpha, for the router's services. It needs no token. gRPC's
// own service would give each call a thread, and read messages of any size.
void AddReflection(Router& router);

}  // namespace normd::rpc

#endif  // SERVER_RPC_REFLECTION_REFLECTION_H_
