#include "server/server.h"

#include <grpcpp/resource_quota.h>

#include <limits>

#include "normd/kernels/status.h"
#include "server/gauges.h"
#include "server/rpc/call.h"
#include "server/rpc/services.h"
#include "wire/transport.h"

namespace normd {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

constexpr auto kWatchInterval = milliseconds(250);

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
         config.engine.max_message_bytes *
             (2 * config.arrival.slots + config.arrival.spare_slots()) +
         config.rpc.window_bytes * config.arrival.max_waiting +
         config.rpc.max_stream_message_bytes * config.rpc.max_streams + (size_t{1} << 30);
}

// The health port has a sixteenth as many connections as the main one.
int HealthConnections(int main) { return std::max(main / 16, 4); }

Config FitDescriptors(Config config) {
  const size_t limit = RaiseDescriptorLimit();
  // CUDA, gRPC, the metrics port and shared-memory files need descriptors too.
  const size_t files =
      config.engine.store.shared_memory_prefix.empty() ? 0 : config.engine.store.max_regions;
  const size_t room = (limit - std::min(limit / 2, 256 + files)) * 15 / 16;
  if (std::cmp_less(room, config.rpc.max_connections)) {
    log::Warn(
        absl::StrCat("the limit of ", limit, " open files lowers --max-connections to ", room));
    config.rpc.max_connections = static_cast<int>(room);
  }
  return config;
}

rpc::Connections::Options GuardOptions(const Config& config, int connections) {
  rpc::Connections::Options options{config.rpc, config.engine.identity_share,
                                    config.arrival.timeout};
  options.limits.max_connections = connections;
  return options;
}

}  // namespace

Server::Server(Config config)
    : config_(FitDescriptors(std::move(config))),
      gate_(config_.arrival, config_.engine.max_message_bytes, config_.engine.identity_share,
            config_.engine.clock),
      probes_(GuardOptions(config_, HealthConnections(config_.rpc.max_connections))),
      main_(GuardOptions(config_, config_.rpc.max_connections)) {}

absl::StatusOr<std::unique_ptr<Server>> Server::Start(Config config) {
  std::unique_ptr<Server> server(new Server(std::move(config)));
  Server* self = server.get();
  NORMD_RETURN_IF_ERROR(self->OpenSecurity());
  // First, so that the server is live and not ready while its devices open.
  NORMD_RETURN_IF_ERROR(self->ListenForProbes());
  NORMD_RETURN_IF_ERROR(self->OpenEngine());
  NORMD_RETURN_IF_ERROR(self->ListenForScrapes());
  NORMD_RETURN_IF_ERROR(self->ListenForCalls());
  self->ticker_ = std::jthread([self](const std::stop_token& stop) { self->KeepTime(stop); });
  self->watchdog_ = std::jthread([self](const std::stop_token& stop) { self->KeepWatch(stop); });
  self->reloader_ =
      std::jthread([self](const std::stop_token& stop) { self->KeepFilesCurrent(stop); });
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
  const bool open_to_all = !tokens_ && options.tls_client_ca.empty();
  if (open_to_all && config_.engine.identity_share < 1)
    log::Warn("without authentication all callers are one identity, which --identity-share limits");
  if (IsLocal(config_.listen)) return absl::OkStatus();
  if (open_to_all) {
    log::Warn("no authentication, and anyone who reaches " + config_.listen +
              " can call; see --token-file and --tls-client-ca");
  } else if (!tls_) {
    log::Warn("tokens cross the network unencrypted; see --tls-cert");
  }
  return absl::OkStatus();
}

Budget::Reclaim Server::Reclaim(rpc::Resource resource) {
  return [this, resource, cause = rpc::Paused()](const std::string* identity) {
    return main_.connections().AbortPaused(resource, identity, cause);
  };
}

absl::Status Server::OpenEngine() {
  NORMD_ASSIGN_OR_RETURN(device::Selection selection,
                         config_.open_devices(config_.devices, config_.device));
  for (const auto& device : selection.devices) {
    NORMD_RETURN_IF_ERROR(device::SelfTest(*device));
    log::Write(
        selection.gpu_is_unusable ? log::Level::warn : log::Level::info,
        absl::StrCat("using ", device->name, " (", device->description, "): ", selection.reason),
        {});
  }
  nvml_.emplace();
  engine::Options options = config_.engine;
  options.on_batch = [this](int size) { metrics_.ObserveBatch(size); };
  options.on_device_time = [this](const std::string& identity, Duration time) {
    metrics_.ForIdentity(identity).CountDeviceTime(time);
  };
  options.on_failed_wait = [this](Duration time) { metrics_.ObserveQueueWait(time); };
  options.reclaim = Reclaim(rpc::kMemory);
  options.store.reclaim = Reclaim(rpc::kResidentMemory);
  options.on_fault = [this](const absl::Status& cause) { Fail(cause); };
  NORMD_ASSIGN_OR_RETURN(engine_, engine::Engine::Create(std::move(selection.devices), options));
  backend_.reset(new rpc::Backend{config_.rpc, *engine_, gate_, Reclaim(rpc::kStream), metrics_,
                                  tokens_.get(), !config_.security.tls_client_ca.empty()});
  return absl::OkStatus();
}

// A second port on the main server would serve tensors past TLS.
absl::Status Server::ListenForProbes() {
  if (config_.health_listen.empty()) return absl::OkStatus();
  grpc::ServerBuilder builder;
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS,
                             rpc::Connections::kAnonymousCallsPerConnection);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.SetResourceQuota(grpc::ResourceQuota("health").Resize(size_t{512} << 20));
  health_.AddTo(probes_.router());
  if (config_.reflection) rpc::AddReflection(probes_.router());
  NORMD_RETURN_IF_ERROR(probes_.Start(config_.health_listen, builder, nullptr, {.lazy = true}));
  log::Info("health at " + probes_.address());
  return absl::OkStatus();
}

absl::Status Server::ListenForScrapes() {
  absl::StatusOr<Listening> listening = Listen(config_.metrics_listen);
  if (!listening.ok()) {
    return absl::UnavailableError(absl::StrCat("cannot serve metrics on ", config_.metrics_listen,
                                               ": ", listening.status().message()));
  }
  metrics_address_ = listening->address;
  scrapes_.emplace(*std::move(listening), [this] {
    return metrics_.Render(
        SampleGauges(*backend_, main_.connections(), tls_.get(), health_.ready(), *nvml_));
  });
  return absl::OkStatus();
}

absl::Status Server::ListenForCalls() {
  grpc::ServerBuilder builder;
  for (const auto& [name, value] :
       wire::TransportArguments(static_cast<int>(config_.rpc.window_bytes)))
    builder.AddChannelArgument(name, value);
  // gRPC checks a size only once it has the whole message, so little is lost by
  // leaving that to us, and our error names the flag.
  builder.SetMaxReceiveMessageSize(static_cast<int>(
      std::max(config_.engine.max_message_bytes, engine::Options().max_message_bytes) +
      (size_t{32} << 20)));
  builder.SetResourceQuota(grpc::ResourceQuota("normd").Resize(
      config_.grpc_memory_bytes > 0 ? config_.grpc_memory_bytes : Backstop(config_)));
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, config_.rpc.max_connection_calls);
  if (config_.max_connection_age > Duration::zero())
    builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_MS,
                               Milliseconds(config_.max_connection_age));
  rpc::AddNormService(*backend_, main_.router());
  rpc::AddInferenceService(*backend_, health_, main_.router());
  health_.AddTo(main_.router());
  if (config_.reflection) rpc::AddReflection(main_.router());
  const int cores = UsableCores();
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
    engine_->Tick();
    gate_.Tick();
    busy = std::exchange(calls, backend_->calls) != calls || engine_->queued().used() > 0;
    if (busy) busy_at = now;
    // malloc keeps large blocks for the next message, which is no longer coming.
    if (busy_at < now - seconds(10)) {
      wire::ReleaseFreeMemory();
      busy_at = Time::max();
    }
  }
}

// This has a thread apart from KeepTime, which may free a device's memory and hang with it.
void Server::KeepWatch(const std::stop_token& stop) {
  // An idle poller misses one check before it is given something to do.
  const int checks = static_cast<int>(config_.stall_timeout / kWatchInterval) + 2;
  while (Nap(stop, kWatchInterval)) {
    engine_->Watch();
    const char* stalled = health_.live() ? main_.FindStall(checks) : nullptr;
    if (stalled != nullptr)
      Fail(absl::InternalError(
          absl::StrCat(stalled, " has made no progress within --stall-timeout")));
  }
}

// This has a thread of its own too, because a file may be on a disk that does not answer.
void Server::KeepFilesCurrent(const std::stop_token& stop) {
  if (!tls_ && !tokens_) return;
  for (int turn = 1; Nap(stop, milliseconds(100)); ++turn) {
    if (!reload_wanted_.exchange(false) && turn % 10 != 0) continue;
    if (tls_) tls_->Reload();
    if (!tokens_) continue;
    tokens_->Reload();
    for (const auto& call : main_.connections().calls()) {
      if (call->revoked())
        call->Abort(absl::UnauthenticatedError("the call's token has been withdrawn"));
    }
  }
}

void Server::Reload() { reload_wanted_ = true; }

void Server::Fail(const absl::Status& cause) {
  config_.engine.on_fault(cause);
  health_.Fail();
  // Calls on a hung stream would never end by themselves.
  AbortAll(absl::UnavailableError(cause.message()));
}

void Server::AbortAll(const absl::Status& cause) {
  for (const auto& call : main_.connections().calls()) {
    if (call->authenticated()) call->Abort(cause);
  }
}

void Server::Drain() {
  if (!ticker_.joinable() || backend_->draining) return;
  health_.SetReady(false);
  std::this_thread::sleep_for(config_.drain_delay);
  backend_->draining = true;
  health_.EndWatches();
  for (const auto& call : main_.connections().calls()) call->OnDrain();
  // gRPC's own limit would give CANCELLED, which clients do not retry.
  const std::jthread limit([this](const std::stop_token& stop) {
    if (!Nap(stop, config_.drain_timeout)) return;
    const absl::Status cause = absl::UnavailableError("the server stopped at --drain-timeout");
    engine_->Close(cause);
    AbortAll(cause);
  });
  main_.Shutdown(config_.drain_timeout + milliseconds(200));
}

Server::~Server() {
  Drain();
  health_.EndWatches();
}

}  // namespace normd
