#include "server/server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <spdlog/spdlog.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "absl/strings/strip.h"
#include "normd/kernels/status.h"
#include "server/rpc/service.h"

namespace normd {
namespace {

constexpr auto kTick = std::chrono::milliseconds(10);
constexpr auto kShutdownGrace = std::chrono::seconds(5);

std::string WithPort(const std::string& address, int port) {
  return absl::StrCat(address.substr(0, address.rfind(':') + 1), port);
}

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

Server::Server(const Config& config) : gate_(config.arrival, config.engine.clock) {}

absl::StatusOr<std::unique_ptr<Server>> Server::Start(Config config) {
  std::unique_ptr<Server> server(new Server(config));
  NORMD_ASSIGN_OR_RETURN(device::Selection selection,
                         device::OpenDevices(config.devices, config.device));
  for (const auto& device : selection.devices) {
    spdlog::info("using {} ({}): {}", device->name, device->description, selection.reason);
  }
  config.engine.on_batch = [metrics = &server->metrics_](int size) { metrics->ObserveBatch(size); };
  NORMD_ASSIGN_OR_RETURN(server->engine_,
                         engine::Engine::Create(std::move(selection.devices), config.engine));
  server->metrics_.Sample(*server->engine_);
  NORMD_ASSIGN_OR_RETURN(const int metrics_port, server->metrics_.Serve(config.metrics_listen));
  server->metrics_address_ = WithPort(config.metrics_listen, metrics_port);
  NORMD_RETURN_IF_ERROR(server->Listen(config));
  server->ticker_ =
      std::jthread([raw = server.get()](const std::stop_token& stop) { raw->KeepTime(stop); });
  return server;
}

absl::Status Server::Listen(const Config& config) {
  absl::string_view path = config.listen;
  const bool is_unix = absl::ConsumePrefix(&path, "unix:");
  if (is_unix && SocketIsLive(path)) {
    return absl::UnavailableError(
        absl::StrCat("cannot listen on ", config.listen, ": another server is using it"));
  }
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort(config.listen, grpc::InsecureServerCredentials(), &port);
  // By default a second server would silently share the port.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  const engine::Options& limits = config.engine;
  builder.SetMaxReceiveMessageSize(static_cast<int>(limits.max_message_bytes));
  // gRPC buffers and inflates a message before it checks the size. So there is
  // no compression, and its quota is a backstop above our own limits.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.SetResourceQuota(grpc::ResourceQuota("normd").Resize(
      limits.max_queued_bytes + config.arrival.slots * limits.max_message_bytes +
      (size_t{1} << 30)));
  service_ = rpc::MakeService({*engine_, gate_, metrics_});
  builder.RegisterService(service_.get());
  grpc_ = builder.BuildAndStart();
  if (grpc_ == nullptr) {
    return absl::UnavailableError(
        absl::StrCat("cannot listen on ", config.listen,
                     is_unix ? ": the path is not writable, or is too long"
                             : ": the port is busy, or the address is not this machine's"));
  }
  grpc_->GetHealthCheckService()->SetServingStatus("normd.v1.NormService", true);
  address_ = is_unix ? config.listen : WithPort(config.listen, port);
  return absl::OkStatus();
}

void Server::KeepTime(const std::stop_token& stop) {
  for (uint64_t tick = 0; !stop.stop_requested(); ++tick) {
    std::this_thread::sleep_for(kTick);
    engine_->Tick();
    gate_.Tick();
    if (tick % 10 == 0) metrics_.Sample(*engine_);
  }
}

Server::~Server() {
  if (grpc_ == nullptr) return;
  grpc_->GetHealthCheckService()->Shutdown();
  grpc_->Shutdown(std::chrono::system_clock::now() + kShutdownGrace);
}

}  // namespace normd
