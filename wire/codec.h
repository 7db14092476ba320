// Reads and writes the API's messages without copying their tensors' bytes.

#ifndef WIRE_CODEC_H_
#define WIRE_CODEC_H_

#include <google/protobuf/message.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/slice.h>

#include <map>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "normd/v1/tensor.pb.h"

namespace normd::wire {

// The `data` of a message's tensors, as views of the slices it arrived in.
struct Payloads {
  std::vector<grpc::Slice> slices;
  std::map<int, std::vector<std::string_view>> by_field;  // By the tensor's number.
};

// Parses any valid encoding into `message`. A tensor's data is in the result or
// else in the message, never both.
absl::StatusOr<Payloads> Parse(const grpc::ByteBuffer& buffer, google::protobuf::Message& message);

// A tensor for a field that its message leaves unset.
struct LooseTensor {
  int field;
  v1::Tensor description;
  grpc::Slice data;
};

grpc::ByteBuffer Serialize(const google::protobuf::Message& message,
                           const std::vector<LooseTensor>& tensors);

}  // namespace normd::wire

#endif  // WIRE_CODEC_H_
