// Requests and replies whose tensors are never copied.

#ifndef NORMD_CLIENT_MESSAGES_H_
#define NORMD_CLIENT_MESSAGES_H_

#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "normd/v1/service.pb.h"

namespace normd::client {

// A request is an encoded call. It is cheap to copy, and many threads may send it many times.
class Request {
 public:
  // If you move the message in, its tensors' data is sent without being copied.
  explicit Request(v1::ForwardRequest message);
  explicit Request(v1::BackwardRequest message);

  // Sends the caller's memory as the data of a tensor, such as "x", that the
  // message describes. `owner` is held for as long as gRPC needs the bytes.
  absl::Status Lend(std::string_view tensor, std::string_view data,
                    std::shared_ptr<const void> owner);

  struct Encoding;

 private:
  friend class Client;
  friend class Stream;

  std::shared_ptr<const Encoding> encoding_;
};

// A response whose tensors' data stays in the buffers that it arrived in.
class Reply {
 public:
  const v1::Timing& timing() const;
  // Gives the output without its data, or null if the call did not give it.
  const v1::Tensor* Find(v1::Output output) const;
  // Gives the output's data in pieces, which stay valid as long as any copy of this reply.
  std::vector<std::string_view> Data(v1::Output output) const;
  // `bytes` must be the data's size.
  absl::Status CopyTo(v1::Output output, void* to, size_t bytes) const;

 private:
  friend class Client;
  struct Parsed;

  std::shared_ptr<const Parsed> parsed_;
};

}  // namespace normd::client

#endif  // NORMD_CLIENT_MESSAGES_H_
