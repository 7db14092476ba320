// The client's side of a ChunkedCall.

#ifndef CLIENT_CPP_CHUNKED_H_
#define CLIENT_CPP_CHUNKED_H_

#include <string>
#include <string_view>
#include <vector>

#include "client/cpp/connection.h"

namespace normd::client {

// Many proxies keep gRPC's limit of 4 MiB on a message. This leaves room for the small fields.
inline constexpr size_t kMostMessageBytes = (size_t{4} << 20) - (64 << 10);
// With fewer bytes of input than this, more connections gain nothing.
inline constexpr size_t kLeastSpreadBytes = size_t{8} << 20;

struct ChunkedRequest {
  struct Input {
    std::string name;
    std::string_view data;
    // The same bytes, if gRPC may hold on to them. Otherwise each chunk is copied.
    const grpc::Slice* lent = nullptr;
  };

  // One of the four tensor requests, with no data in it.
  const google::protobuf::Message& head;
  std::vector<Input> inputs;
};

// Fills `response`. With `kept`, the outputs' data stays there in the buffers that it arrived in.
absl::Status CallInChunks(const Client::Connection& connection,
                          const Client::Connection::Attempt& attempt, const ChunkedRequest& request,
                          google::protobuf::Message& response, wire::Payloads* kept);

}  // namespace normd::client

#endif  // CLIENT_CPP_CHUNKED_H_
