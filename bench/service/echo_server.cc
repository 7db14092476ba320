// The ceiling for a unary call on this gRPC: a raw method that copies the request
// once and sends it back, with normd's transport settings. It prints its address.

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <iostream>

#include "normd/v1/service.grpc.pb.h"
#include "wire/transport.h"

namespace {

using normd::v1::NormService;

class Echo : public NormService::WithRawCallbackMethod_Forward<NormService::Service> {
  grpc::ServerUnaryReactor* Forward(grpc::CallbackServerContext* context,
                                    const grpc::ByteBuffer* request,
                                    grpc::ByteBuffer* response) override {
    grpc::Slice copy;
    const grpc::Status status = request->DumpToSingleSlice(&copy);
    *response = grpc::ByteBuffer(&copy, 1);
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    reactor->Finish(status);
    return reactor;
  }
};

}  // namespace

int main() {
  normd::wire::TuneProcess();
  Echo echo;
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  for (const auto& [name, value] : normd::wire::TransportArguments())
    builder.AddChannelArgument(name, value);
  builder.SetMaxReceiveMessageSize(1 << 30);
  builder.RegisterService(&echo);
  const auto server = builder.BuildAndStart();
  if (server == nullptr) return 1;
  std::cerr << "listening on 127.0.0.1:" << port << '\n';
  server->Wait();
}
