// Between the tensor methods' bytes and the engine's requests and replies.

#ifndef SERVER_RPC_TRANSLATE_H_
#define SERVER_RPC_TRANSLATE_H_

#include <grpcpp/support/byte_buffer.h>

#include <optional>

#include "server/engine/request.h"

namespace normd::rpc {

struct Decoded {
  engine::Request request;
  // Like request.sync, this is set as soon as it is known, even if decoding
  // fails further on.
  std::optional<Kind> kind;
  bool as_values = false;
};

// The request's payloads are views of `message`, whose slices its lease holds.
absl::Status Decode(Pass pass, const grpc::ByteBuffer& message, Decoded& decoded);

// Large outputs go out as they lie, under the reply's lease.
grpc::ByteBuffer Encode(Pass pass, const engine::Reply& reply, bool as_values,
                        engine::Duration decode_time);

}  // namespace normd::rpc

#endif  // SERVER_RPC_TRANSLATE_H_
