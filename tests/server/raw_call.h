// Any method as a stream of raw bytes, which the wire allows.

#ifndef TESTS_SERVER_RAW_CALL_H_
#define TESTS_SERVER_RAW_CALL_H_

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/sync_stream.h>

#include "grpc/health/v1/health.pb.h"

namespace normd::test {

// A connection of its own, which takes in little that it has not asked for.
inline std::shared_ptr<grpc::Channel> Channel(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

struct RawCall {
  explicit RawCall(std::shared_ptr<grpc::Channel> over,
                   const char* path = "/normd.v1.NormService/Forward", const char* id = nullptr)
      : channel(std::move(over)) {
    if (id != nullptr) context.AddMetadata("x-request-id", id);
    stream.reset(
        grpc::internal::ClientReaderWriterFactory<grpc::ByteBuffer, grpc::ByteBuffer>::Create(
            channel.get(), {path, grpc::internal::RpcMethod::BIDI_STREAMING}, &context));
  }

  void Write(const std::string& bytes) const {
    const grpc::Slice slice(bytes);
    stream->Write(grpc::ByteBuffer(&slice, 1));
  }

  std::string Read() const {
    grpc::ByteBuffer message;
    grpc::Slice whole;
    if (!stream->Read(&message) || !message.DumpToSingleSlice(&whole).ok()) return "";
    return {whole.begin(), whole.end()};
  }

  grpc::Status Send(const std::string& bytes) const {
    Write(bytes);
    stream->WritesDone();
    Read();
    return stream->Finish();
  }

  std::string Trailer(const char* name) const {
    const auto found = context.GetServerTrailingMetadata().find(name);
    return found == context.GetServerTrailingMetadata().end()
               ? ""
               : std::string(found->second.data(), found->second.size());
  }

  std::shared_ptr<grpc::Channel> channel;
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>> stream;
};

inline std::string CheckHealth(const std::shared_ptr<grpc::Channel>& channel, const char* service) {
  const RawCall call(channel, "/grpc.health.v1.Health/Check");
  grpc::health::v1::HealthCheckRequest request;
  request.set_service(service);
  call.Write(request.SerializeAsString());
  grpc::health::v1::HealthCheckResponse response;
  if (!response.ParseFromString(call.Read()) || !call.stream->Finish().ok()) return "failed";
  return grpc::health::v1::HealthCheckResponse::ServingStatus_Name(response.status());
}

}  // namespace normd::test

#endif  // TESTS_SERVER_RAW_CALL_H_
