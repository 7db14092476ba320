// The services that a router can be given, apart from health, which has a state of its own.

#ifndef SERVER_RPC_SERVICES_H_
#define SERVER_RPC_SERVICES_H_

#include "server/rpc/backend.h"
#include "server/rpc/health/health.h"

namespace normd::rpc {

void AddNormService(Backend& backend, Router& router);
// The Open Inference Protocol, on the same engine.
void AddInferenceService(Backend& backend, const Health& health, Router& router);
// gRPC's reflection protocol, v1 and v1alpha, for the router's services. It needs no token. gRPC's
// own service would give each call a thread, and read messages of any size.
void AddReflection(Router& router);

}  // namespace normd::rpc

#endif  // SERVER_RPC_SERVICES_H_
