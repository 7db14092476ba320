// Reads and writes the API's messages without copying their tensors' bytes.

#ifndef WIRE_CODEC_H_
#define WIRE_CODEC_H_

#include <google/protobuf/message.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/slice.h>

#include <map>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "normd/v1/tensor.pb.h"

namespace normd::wire {

// The `data` of a message's tensors, as views of the slices it arrived in.
struct Payloads {
  std::vector<grpc::Slice> slices;
  std::map<int, std::vector<std::string_view>> by_field;  // By the tensor's number.
  // For data that came in many messages. Moving a list leaves its slices where they are.
  std::vector<std::vector<grpc::Slice>> buffers;
  // The message's own `data`, as a chunk has.
  std::vector<std::string_view> data;
  // The entries of a repeated bytes field, as the Open Inference Protocol has.
  std::vector<std::vector<std::string_view>> repeated;
};

// Parses any valid encoding into `message`. A tensor's data is in the result or
// else in the message, never both. Refuses one whose lists would take far more
// memory than it does.
absl::StatusOr<Payloads> Parse(const grpc::ByteBuffer& buffer, google::protobuf::Message& message);

// Likewise for a message that may be a chunk, whose `data` is then always in the result.
template <typename Message>
absl::StatusOr<Payloads> ParseChunk(const grpc::ByteBuffer& buffer, Message& message) {
  absl::StatusOr<Payloads> payloads = Parse(buffer, message);
  if (payloads.ok() && !message.data().empty()) {
    // A slice this long keeps its bytes outside itself, so they stay put when it moves.
    const grpc::Slice& copy = payloads->slices.emplace_back(message.data() + std::string(64, 0));
    payloads->data = {{reinterpret_cast<const char*>(copy.begin()), message.data().size()}};
  }
  return payloads;
}

// As Parse, but the data is copied into the message.
absl::Status ParseWhole(const grpc::ByteBuffer& buffer, google::protobuf::Message& message);

// Whether parsing would take well under a millisecond. That depends on the number of fields far
// more than on the size.
bool IsQuickToParse(const grpc::ByteBuffer& buffer, const google::protobuf::Descriptor& type);

// `data` as it lies. The slice holds `owner`.
grpc::Slice Lend(std::string_view data, std::shared_ptr<const void> owner);

// A tensor for a field. It is merged into what the message has there.
struct LooseTensor {
  int field;
  v1::Tensor description;
  grpc::Slice data;
};

grpc::ByteBuffer Serialize(const google::protobuf::Message& message,
                           const std::vector<LooseTensor>& tensors);
// With each of `entries` as an occurrence of a field that the message leaves empty.
grpc::ByteBuffer Serialize(const google::protobuf::Message& message, int field,
                           const std::vector<grpc::Slice>& entries);

// Appends one occurrence of `field`: the message `head` with `inner`, if there is
// one, as its `inner_field`. Returns the bytes that this added.
size_t AppendNested(int field, const google::protobuf::Message& head, int inner_field,
                    const grpc::ByteBuffer* inner, std::vector<grpc::Slice>& slices);

}  // namespace normd::wire

#endif  // WIRE_CODEC_H_
