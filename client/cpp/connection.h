#ifndef CLIENT_CPP_CONNECTION_H_
#define CLIENT_CPP_CONNECTION_H_

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/sync_stream.h>

#include <atomic>

#include "normd/client/client.h"
#include "wire/codec.h"

namespace normd::client {

struct Request::Encoding {
  const google::protobuf::Descriptor* type;
  bool stateful;
  std::vector<grpc::Slice> slices;

  bool backward() const { return type == v1::BackwardRequest::descriptor(); }
  grpc::ByteBuffer Buffer() const { return {slices.data(), slices.size()}; }
};

struct Reply::Parsed {
  std::unique_ptr<google::protobuf::Message> message;
  const v1::Timing* timing = nullptr;
  wire::Payloads payloads;
};

// Whether only the server that holds some state can answer the request.
bool IsStateful(const google::protobuf::Message& request);

// The channels, and which of them a call takes.
class Client::Connection {
 public:
  using RawStream = grpc::ClientReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;

  Connection(const std::string& address, const Options& options);

  absl::StatusOr<grpc::ByteBuffer> Call(const char* path, const grpc::ByteBuffer& request,
                                        bool stateful) const;
  // To the first server.
  std::unique_ptr<RawStream> Open(const char* path, grpc::ClientContext& context, bool timed) const;
  absl::Status Finish(RawStream& stream) const;

 private:
  struct Server {
    std::string address;
    std::shared_ptr<grpc::Channel> channel;
  };
  using Deadline = std::chrono::system_clock::time_point;

  Deadline NewDeadline() const;
  void Prepare(grpc::ClientContext& context, Deadline deadline) const;

  const Options options_;
  absl::Status unusable_;
  Server home_;
  std::vector<Server> servers_;
  mutable std::atomic<size_t> turn_ = 0;
};

}  // namespace normd::client

#endif  // CLIENT_CPP_CONNECTION_H_
