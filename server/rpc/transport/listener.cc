#include "server/rpc/transport/listener.h"

#include <arpa/inet.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/security/server_credentials.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace normd::rpc {
namespace {

// gRPC would unlink a live server's socket and take its place.
bool SocketIsLive(absl::string_view path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  const int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const bool live = connect(probe, reinterpret_cast<sockaddr*>(&address), sizeof(address)) == 0;
  close(probe);
  return live;
}

}  // namespace

std::string WithPort(const std::string& address, int port) {
  return absl::StrCat(address.substr(0, address.rfind(':') + 1), port);
}

bool IsLocal(const std::string& address) {
  const std::string host = address.substr(0, address.rfind(':'));
  in_addr v4{};
  return address.starts_with("unix:") || host == "localhost" || host == "[::1]" ||
         (inet_pton(AF_INET, host.c_str(), &v4) == 1 && ntohl(v4.s_addr) >> 24 == 127);
}

Listener::~Listener() {
  if (server) server->Shutdown(std::chrono::system_clock::now() + std::chrono::milliseconds(200));
  if (poller) poller->Stop();
}

absl::Status Listener::Start(const std::string& where, grpc::ServerBuilder& builder,
                             std::shared_ptr<grpc::ServerCredentials> credentials,
                             const Poller::Options& polling) {
  absl::string_view path = where;
  const bool is_unix = absl::ConsumePrefix(&path, "unix:");
  const auto refuse = [&](const char* cause) {
    return absl::UnavailableError(absl::StrCat("cannot listen on ", where, ": ", cause));
  };
  if (is_unix && SocketIsLive(path)) return refuse("another server is using it");
  // Also keeps the linker from dropping the library, which registers itself.
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  int port = 0;
  builder.AddListeningPort(
      where, credentials ? std::move(credentials) : grpc::InsecureServerCredentials(), &port);
  // By default a second server would silently share the port.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // gRPC buffers and inflates a message before it checks the size.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  for (const auto& service : services) builder.RegisterService(service.get());
  poller = std::make_unique<Poller>(builder.AddCompletionQueue(), polling);
  server = builder.BuildAndStart();
  if (server == nullptr) {
    return refuse(is_unix ? "the path is not writable, or is too long"
                          : "the port is busy, or the address is not this machine's");
  }
  for (const auto& service : services) service->Accept(*poller);
  poller->Start();
  address = is_unix ? where : WithPort(where, port);
  return absl::OkStatus();
}

}  // namespace normd::rpc
