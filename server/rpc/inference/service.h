#ifndef SERVER_RPC_INFERENCE_SERVICE_H_
#define SERVER_RPC_INFERENCE_SERVICE_H_

#include "server/rpc/backend.h"
#include "server/rpc/health/health.h"
#include "server/rpc/transport/reactor.h"

namespace normd::rpc::inference {

// inference.GRPCInferenceService: the Open Inference Protocol, on the same engine.
void AddService(Backend& backend, const Health& health, Router& router);

}  // namespace normd::rpc::inference

#endif  // SERVER_RPC_INFERENCE_SERVICE_H_
