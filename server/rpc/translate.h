// Between the tensor methods' messages and the engine's requests and replies.

#ifndef SERVER_RPC_TRANSLATE_H_
#define SERVER_RPC_TRANSLATE_H_

#include <grpcpp/support/byte_buffer.h>

#include <functional>
#include <list>
#include <optional>

#include "normd/v1/service.pb.h"
#include "server/engine/request.h"
#include "wire/codec.h"

namespace normd::rpc {

// All that a request's payloads point into. The parsed message is no part of it, because that can
// be many times the size of its encoding, which is what the call is charged for.
struct RequestData {
  wire::Payloads payloads;
  std::list<std::string> made;

  size_t bytes() const;
};

struct Decoded {
  engine::Request request;
  // Like request.sync, this is set as soon as it is known, even if decoding
  // fails further on.
  std::optional<Kind> kind;
  // Makes the response. Large outputs go out as they lie, under the reply's lease.
  std::function<grpc::ByteBuffer(const engine::Reply&, Duration decode_time)> encode;
};

// The request's payloads are views of `message`, whose slices its lease holds.
absl::Status Decode(Pass pass, const grpc::ByteBuffer& message, Decoded& decoded);
// The request holds copies of the call's tensors, and nothing of the message that carried it.
absl::Status Decode(const v1::StreamCall& call, Decoded& decoded);
// Nothing if the message holds no request.
std::optional<Pass> PassOf(const v1::ChunkedCallRequest& message);
// Set the request's `on_room` first. The response then only describes its outputs.
absl::Status Decode(const v1::ChunkedCallRequest& message, Decoded& decoded);

// `payload` is the tensor's data. If it has values instead, they are packed into `made`.
absl::StatusOr<TensorSpec> DecodeTensor(const v1::Tensor& tensor, const char* name,
                                        engine::Payload& payload, std::list<std::string>& made);

// An output's bytes, which keep `lease`.
grpc::Slice Lend(const engine::Output& output, const std::shared_ptr<const void>& lease);

}  // namespace normd::rpc

#endif  // SERVER_RPC_TRANSLATE_H_
