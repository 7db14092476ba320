#include "server/server.h"

#include <grpcpp/resource_quota.h>

#include <limits>

#include "normd/kernels/status.h"
#include "server/rpc/call.h"
#include "server/rpc/gauges.h"
#include "server/rpc/inference/service.h"
#include "server/rpc/norm/service.h"
#include "wire/transport.h"

namespace normd {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

// gRPC gives each open reflection call a thread.
constexpr int kReflectionThreads = 32;

int Milliseconds(Duration duration) {
  return static_cast<int>(
      std::min<int64_t>(duration / milliseconds(1), std::numeric_limits<int>::max()));
}

// Returns false if it is time to stop.
bool Nap(const std::stop_token& stop, Duration duration) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, duration, [] { return false; });
  return !stop.stop_requested();
}

// All that our own limits let gRPC hold, and some to spare.
size_t Backstop(const Config& config) {
  return config.engine.max_queued_bytes +
         config.engine.max_message_bytes * 2 * config.arrival.slots +
         config.rpc.window_bytes * config.arrival.max_waiting +
         config.rpc.max_stream_message_bytes * config.rpc.max_streams + (size_t{1} << 30);
}

}  // namespace

Server::Server(Config config)
    : config_(std::move(config)), gate_(config_.arrival, config_.engine.clock) {}

absl::StatusOr<std::unique_ptr<Server>> Server::Start(Config config) {
  std::unique_ptr<Server> server(new Server(std::move(config)));
  Server* self = server.get();
  NORMD_RETURN_IF_ERROR(self->OpenSecurity());
  // First, so that the server is live and not ready while its devices open.
  NORMD_RETURN_IF_ERROR(self->ListenForProbes());
  NORMD_RETURN_IF_ERROR(self->OpenEngine());
  const std::string& metrics_listen = self->config_.metrics_listen;
  NORMD_ASSIGN_OR_RETURN(const int metrics_port, self->metrics_.Serve(metrics_listen, [self] {
    return SampleGauges(*self->backend_, self->tls_.get(), self->health_.ready(), *self->nvml_);
  }));
  self->metrics_address_ = rpc::WithPort(metrics_listen, metrics_port);
  NORMD_RETURN_IF_ERROR(self->Listen());
  self->ticker_ = std::jthread([self](const std::stop_token& stop) { self->KeepTime(stop); });
  self->watchdog_ = std::jthread([self](const std::stop_token& stop) { self->KeepWatch(stop); });
  self->health_.SetReady(true);
  return server;
}

absl::Status Server::OpenSecurity() {
  const security::Options& options = config_.security;
  if (!options.tls_cert.empty()) {
    NORMD_ASSIGN_OR_RETURN(tls_, security::Tls::Open(options));
  }
  if (!options.token_file.empty()) {
    NORMD_ASSIGN_OR_RETURN(tokens_, security::Tokens::Open(options.token_file));
  }
  if (rpc::IsLocal(config_.listen)) return absl::OkStatus();
  if (!tokens_ && options.tls_client_ca.empty()) {
    log::Warn("no authentication, and anyone who reaches " + config_.listen +
              " can call; see --token-file and --tls-client-ca");
  } else if (!tls_) {
    log::Warn("tokens cross the network unencrypted; see --tls-cert");
  }
  return absl::OkStatus();
}

absl::Status Server::OpenEngine() {
  NORMD_ASSIGN_OR_RETURN(device::Selection selection,
                         config_.open_devices(config_.devices, config_.device));
  for (const auto& device : selection.devices) {
    NORMD_RETURN_IF_ERROR(device::SelfTest(*device));
    log::Info(
        absl::StrCat("using ", device->name, " (", device->description, "): ", selection.reason));
  }
  nvml_.emplace();
  engine::Options options = config_.engine;
  options.on_batch = [this](int size) { metrics_.ObserveBatch(size); };
  options.on_fault = [this](const absl::Status& cause) {
    health_.Fail();
    config_.engine.on_fault(cause);
    // Calls on a hung stream would never end by themselves.
    AbortAll(absl::UnavailableError(cause.message()));
  };
  NORMD_ASSIGN_OR_RETURN(engine_, engine::Engine::Create(std::move(selection.devices), options));
  backend_.reset(new rpc::Backend{config_.rpc, *engine_, gate_, metrics_, tokens_.get(),
                                  !config_.security.tls_client_ca.empty()});
  return absl::OkStatus();
}

// A second port on the main server would serve tensors past TLS.
absl::Status Server::ListenForProbes() {
  if (config_.health_listen.empty()) return absl::OkStatus();
  grpc::ServerBuilder builder;
  builder.SetMaxReceiveMessageSize(1024);
  builder.SetResourceQuota(
      grpc::ResourceQuota("health").SetMaxThreads(kReflectionThreads).Resize(size_t{64} << 20));
  probes_.services.push_back(health_.MakeService());
  NORMD_RETURN_IF_ERROR(probes_.Start(config_.health_listen, builder, nullptr, {.lazy = true}));
  log::Info("health at " + probes_.address);
  return absl::OkStatus();
}

absl::Status Server::Listen() {
  grpc::ServerBuilder builder;
  for (const auto& [name, value] :
       wire::TransportArguments(static_cast<int>(config_.rpc.window_bytes)))
    builder.AddChannelArgument(name, value);
  // gRPC checks a size only once it has the whole message, so little is lost by
  // leaving that to us, and our error names the flag.
  builder.SetMaxReceiveMessageSize(static_cast<int>(
      std::max(config_.engine.max_message_bytes, engine::Options().max_message_bytes) +
      (size_t{32} << 20)));
  builder.SetResourceQuota(
      grpc::ResourceQuota("normd")
          .SetMaxThreads(kReflectionThreads)
          .Resize(config_.grpc_memory_bytes > 0 ? config_.grpc_memory_bytes : Backstop(config_)));
  // A frozen caller's socket holds on to a reply even once it is cancelled.
  const int patience = Milliseconds(std::max<Duration>(config_.rpc.reply_timeout, seconds(20)));
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, patience);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, patience);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  if (config_.max_connection_age > Duration::zero())
    builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_MS,
                               Milliseconds(config_.max_connection_age));
  main_.services.push_back(rpc::MakeService(*backend_));
  main_.services.push_back(rpc::inference::MakeService(*backend_, health_));
  main_.services.push_back(health_.MakeService());
  const int cores = device::UsableCores();
  // On a small machine a spinning thread would be in the way of real work.
  const rpc::Poller::Options polling{
      config_.rpc_threads > 0 ? config_.rpc_threads : std::clamp(cores / 4, 2, 16),
      cores >= 4 ? config_.engine.spin : Duration::zero()};
  return main_.Start(config_.listen, builder, tls_ ? tls_->Credentials() : nullptr, polling);
}

void Server::KeepTime(const std::stop_token& stop) {
  uint64_t calls = 0;
  Time busy_at = Time::max();
  for (bool busy = false; Nap(stop, milliseconds(busy ? 10 : 50));) {
    const Time now = Now();
    const auto open = backend_->open_calls.All();
    for (const auto& call : open) call->Tick(now);
    engine_->Tick();
    gate_.Tick();
    busy = std::exchange(calls, backend_->calls) != calls || engine_->queued_bytes() > 0;
    if (busy) busy_at = now;
    // malloc keeps large blocks for the next message, which is no longer coming.
    if (busy_at < now - seconds(10)) {
      wire::ReleaseFreeMemory();
      busy_at = Time::max();
    }
  }
}

// Apart from KeepTime, which may free a device's memory and hang with it.
void Server::KeepWatch(const std::stop_token& stop) {
  for (int turn = 1; Nap(stop, milliseconds(250)); ++turn) {
    engine_->Watch();
    if (turn % 4 != 0) continue;
    if (tls_) tls_->Reload();
    if (tokens_) tokens_->Reload();
  }
}

void Server::AbortAll(const absl::Status& cause) {
  for (const auto& call : backend_->open_calls.All()) call->Abort(cause);
}

void Server::Drain() {
  if (main_.server == nullptr || backend_->draining) return;
  health_.SetReady(false);
  std::this_thread::sleep_for(config_.drain_delay);
  backend_->draining = true;
  health_.EndWatches();
  for (const auto& call : backend_->open_calls.All()) call->OnDrain();
  // gRPC's own limit would give CANCELLED, which clients do not retry.
  const std::jthread limit([this](const std::stop_token& stop) {
    if (!Nap(stop, config_.drain_timeout)) return;
    const absl::Status cause = absl::UnavailableError("the server stopped at --drain-timeout");
    engine_->Close(cause);
    AbortAll(cause);
  });
  main_.server->Shutdown(std::chrono::system_clock::now() + config_.drain_timeout +
                         milliseconds(200));
}

Server::~Server() {
  Drain();
  health_.EndWatches();
  metrics_.StopSampling();
}

}  // namespace normd
