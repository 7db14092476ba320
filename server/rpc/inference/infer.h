#ifndef SERVER_RPC_INFERENCE_INFER_H_
#define SERVER_RPC_INFERENCE_INFER_H_

#include "server/rpc/inference/models.h"
#include "server/rpc/translate.h"

namespace normd::rpc::inference {

// As rpc::Decode, for a ModelInferRequest. `models` must outlive the call.
absl::Status Decode(Models& models, const grpc::ByteBuffer& message, Decoded& decoded);

}  // namespace normd::rpc::inference

#endif  // SERVER_RPC_INFERENCE_INFER_H_
