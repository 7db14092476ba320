#ifndef SERVER_RPC_TENSOR_CALL_H_
#define SERVER_RPC_TENSOR_CALL_H_

#include <grpcpp/server_context.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/server_callback.h>

#include "server/engine/engine.h"
#include "server/metrics.h"
#include "server/rpc/arrival_gate.h"

namespace normd::rpc {

// What calls are served by. All of it outlives them.
struct Backend {
  engine::Engine& engine;
  ArrivalGate& gate;
  Metrics& metrics;
};

using RawReactor = grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>;

// Serves one call of any tensor method. The reactor deletes itself.
//
// These methods are unary on the wire, but are served as streams: a unary
// handler runs only once the whole message is in memory, too late to say no.
RawReactor* StartTensorCall(Pass pass, grpc::CallbackServerContext& context,
                            const Backend& backend);

}  // namespace normd::rpc

#endif  // SERVER_RPC_TENSOR_CALL_H_
