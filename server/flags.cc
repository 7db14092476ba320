#include <CLI/CLI.hpp>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "server/base/budget.h"
#include "server/config.h"
#include "server/flag_sources.h"
#include "server/flag_values.h"
#include "wire/decimal_flags.h"

namespace normd {
namespace {

using flags::AddBytes;
using flags::AddCount;
using flags::Address;
using flags::AddSeconds;

constexpr size_t kAnySize = size_t{1} << 44;
constexpr int kAnyCount = 1 << 24;

void AddListeners(CLI::App& app, Config& config) {
  app.add_option("--listen", config.listen,
                 "Where to serve gRPC: HOST:PORT or unix:PATH. Port 0 takes a free one, which the "
                 "log shows.")
      ->check(Address(true))
      ->capture_default_str();
  app.add_option("--metrics-listen", config.metrics_listen,
                 "Where to serve Prometheus metrics, at /metrics.")
      ->check(Address(false))
      ->capture_default_str();
  app.add_option("--health-listen", config.health_listen,
                 "A plaintext gRPC server that has health alone, for probes.")
      ->check(Address(true));
  app.add_flag_function(
      "--no-reflection", [&](int64_t count) { config.reflection = count <= 0; },
      "Do not serve gRPC's reflection, which needs no token.");
  AddSeconds(app, "--stall-timeout", config.stall_timeout,
             "If the listener or the network threads make no progress for this long, liveness "
             "fails and the server exits.");
  AddCount(app, "--rpc-threads", config.rpc_threads, 0,
           "Threads for the network under load; as many again join while large messages move. 0 is "
           "a quarter of the cores, from 2 to 16.");
  AddSeconds(app, "--max-connection-age", config.max_connection_age,
             "Has callers reconnect after about this long, and so find new replicas. Open calls "
             "finish first. 0 is never.",
             0);
  AddSeconds(app, "--drain-delay", config.drain_delay,
             "After SIGTERM, how long to go on serving while not ready, so that balancers notice.",
             0);
  AddSeconds(app, "--drain-timeout", config.drain_timeout,
             "After --drain-delay, how long the calls that were accepted have to finish.");
}

void AddDevices(CLI::App& app, Config& config) {
  app.add_option("--device", config.devices,
                 "auto (every GPU, or the CPU if there is none), cpu, or a list such as "
                 "cuda:0,cuda:1. Calls go to "
                 "the least loaded. A named device that is missing is an error.")
      ->capture_default_str();
  AddBytes(app, "--host-memory", config.device.host_bytes, kAnySize,
           "Each device's staging memory for inputs and replies; pinned for a GPU.");
  AddBytes(app, "--device-memory", config.device.device_bytes, kAnySize,
           "Each GPU's memory for inputs, outputs and workspace, taken at start-up.");
  app.add_flag(
      "--shared-gpu", config.device.shared_gpu,
      "Use no launch that waits for the whole GPU, for a GPU that also runs long kernels of "
      "other programs. Results may round differently.");
  AddCount(app, "--cpu-threads", config.device.cpu_threads, 0,
           "Threads for one large call on the CPU; 0 is one per core.");
  AddBytes(app, "--max-batch-bytes", config.engine.max_batch_bytes, size_t{1} << 30,
           "The memory of one batch. A call that needs up to an eighth of it is small, and can be "
           "batched.");
  AddCount(app, "--max-batch-size", config.engine.max_batch_size, 1,
           "The most calls in one batch; 1 turns batching off.");
  AddCount(app, "--small-streams", config.engine.small_streams, 0,
           "Each device's streams for batches of small calls; 0 is four, or two if the pools are "
           "small.");
  AddCount(app, "--large-streams", config.engine.large_streams, 1,
           "Each device's streams for large calls.");
  AddSeconds(app, "--spin", config.engine.spin,
             "How long a network thread and a GPU's stream stay awake for the next call. 0 saves "
             "up to three cores under light load, and adds their wake-ups to each call.",
             0);
  AddSeconds(app, "--hang-timeout", config.engine.hang_timeout,
             "A GPU that takes longer over one batch counts as hung, and the server exits.");
}

void AddLimits(CLI::App& app, Config& config) {
  app.add_option("--identity-share", config.engine.identity_share,
                 "The most of each shared limit that one identity may hold: over 0, and up to 1.")
      ->type_name("FRACTION")
      ->capture_default_str();
  AddCount(app, "--max-connections", config.rpc.max_connections, 2,
           "Connections to --listen. At the limit, the oldest that has shown no token is closed.",
           kAnyCount);
  AddCount(app, "--max-connection-calls", config.rpc.max_connection_calls, 1,
           "Open calls on one connection. Its client holds any more back until one ends.",
           kAnyCount);
  AddCount(app, "--max-anonymous-calls", config.rpc.max_anonymous_calls, 1,
           "Open calls on a port's connections that have shown no token. Past it, the connection "
           "that has been busy longest is closed.",
           kAnyCount);
  AddBytes(app, "--max-message-bytes", config.engine.max_message_bytes, size_t{2000} << 20,
           "The largest request, and the most that a response's tensors may take. For a chunked "
           "call, it limits each chunk.");
  AddBytes(app, "--max-queued-bytes", config.engine.max_queued_bytes, kAnySize,
           "Input bytes that may be waiting or running. Calls past it get RESOURCE_EXHAUSTED.");
  AddBytes(app, "--max-inflight-bytes", config.engine.max_inflight_bytes, kAnySize,
           "Input and output bytes of all calls, from admission until the reply has been read.");
  AddBytes(app, "--max-output-bytes", config.engine.max_output_bytes, kAnySize,
           "The outputs of one call, chunked or not. By default only --max-message-bytes and the "
           "pools limit them.");
  AddCount(app, "--arrival-slots", config.arrival.slots, 1,
           "How many messages the server reads from the network at once.");
  AddCount(app, "--arrival-slots-per-caller", config.arrival.slots_per_caller, 1,
           "The most arrival slots that one connection may hold.");
  AddSeconds(app, "--arrival-timeout", config.arrival.timeout,
             "How long one request may take to arrive.");
  AddSeconds(
      app, "--sync-timeout", config.engine.sync_timeout,
      "How long a synchronized batch norm waits for its ranks, unless a deadline comes first.");
  AddCount(app, "--max-waiting-calls", config.arrival.max_waiting, 0,
           "Calls that may wait for an arrival slot. Each may hold --window-bytes.", kAnyCount);
  AddBytes(app, "--window-bytes", config.rpc.window_bytes, size_t{1} << 30,
           "What a call may send before it is read. Raise it "
           "for a distant caller.");
  AddSeconds(app, "--reply-timeout", config.rpc.reply_timeout,
             "A reply that is not read for this long is cancelled.");
  AddCount(app, "--max-sync-groups", config.engine.max_sync_groups, 1,
           "How many sync groups may be waiting for their ranks.", kAnyCount);
  AddBytes(app, "--max-parked-bytes", config.engine.max_parked_bytes, kAnySize,
           "Each device's pool memory for ranks of sync groups, which hold it while they wait. "
           "Default: three quarters of a pool.");
  AddCount(app, "--max-streams", config.rpc.max_streams, 0,
           "Open call streams, uploads and downloads, and streams that have joined a chunked call.",
           kAnyCount);
  AddCount(app, "--max-stream-calls", config.rpc.max_stream_calls, 1,
           "The most calls in one message of a call stream. The server also stops reading a stream "
           "while this many are unanswered.");
  AddBytes(app, "--max-stream-message-bytes", config.rpc.max_stream_message_bytes, size_t{64} << 20,
           "The largest message on a call stream.");
  AddBytes(app, "--grpc-memory", config.grpc_memory_bytes, kAnySize,
           "gRPC's quota for its buffers, past which it resets any call. Default: above all that "
           "the other limits allow.");
}

void AddStore(CLI::App& app, store::Options& store) {
  AddCount(app, "--max-handles", store.max_handles, 0,
           "How many tensors may stay on the server under handles.", kAnyCount);
  AddBytes(app, "--max-resident-bytes", store.max_resident_bytes, kAnySize,
           "The memory of those tensors on each device. It is taken as needed, and is not part of "
           "the pools. Default: a quarter of a device's memory.");
  AddSeconds(app, "--handle-ttl", store.handle_ttl,
             "The longest that a resident tensor stays unused. Running statistics that were "
             "updated in place expire only by their caller's own time to live.");
  const CLI::Validator prefix(
      [](std::string& text) -> std::string {
        std::error_code ignored;
        if (std::filesystem::is_directory(text, ignored) && !text.ends_with('/')) text += '/';
        const bool valid =
            text.starts_with('/') &&
            std::filesystem::is_directory(text.substr(0, text.rfind('/') + 1), ignored);
        return valid ? "" : "'" + text + "' is not an absolute path in a folder that exists";
      },
      "");
  app.add_option("--allow-shared-memory", store.shared_memory_prefix,
                 "Lets callers register the files in this folder, or whose paths start so, such as "
                 "/dev/shm/normd-.")
      ->transform(prefix)
      ->type_name("PREFIX");
  app.add_flag("--allow-cuda-ipc", store.allow_cuda_ipc,
               "Lets callers register GPU memory. They must be trusted: freeing it during a call "
               "is undefined.");
  AddCount(app, "--max-regions", store.max_regions, 0, "How many regions may be registered.");
  AddBytes(app, "--max-region-bytes", store.max_region_bytes, kAnySize,
           "Registered shared memory, which a GPU pins. Default: a quarter of a device's memory.");
  AddSeconds(app, "--region-ttl", store.region_ttl,
             "A region that goes unused for this long is unregistered.");
}

void AddSecurity(CLI::App& app, security::Options& security) {
  // An empty path, as from an unset variable, must not turn a guard off.
  const auto add = [&](const char* name, std::string& path, const char* help) {
    return app.add_option(name, path, help)
        ->check(CLI::Validator(CLI::ExistingFile).description(""))
        ->type_name("FILE");
  };
  CLI::Option* cert =
      add("--tls-cert", security.tls_cert,
          "Serve TLS with this PEM chain. All four files are read again when they change.");
  CLI::Option* key =
      add("--tls-key", security.tls_key, "The private key of --tls-cert.")->needs(cert);
  cert->needs(key);
  add("--tls-client-ca", security.tls_client_ca,
      "Require client certificates that an authority in this PEM file signed.")
      ->needs(cert);
  add("--token-file", security.token_file,
      "Require a bearer token. Each line is IDENTITY TOKEN, or a token alone.");
}

void AddLog(CLI::App& app, Config& config) {
  app.add_option_function<std::string>(
         "--log-format", [&](const std::string& format) { config.log_json = format == "json"; },
         "The format of the log, which has one line for each event on standard error.")
      ->check(CLI::IsMember({"text", "json"}))
      ->default_str("text");
  app.add_option_function<std::string>(
         "--log-level",
         [&](const std::string& level) { config.log_level = spdlog::level::from_str(level); },
         "debug also shows calls that succeed.")
      ->check(CLI::IsMember({"debug", "info", "warning", "error"}))
      ->default_str("info");
  AddSeconds(
      app, "--slow-call", config.rpc.slow_call,
      "Log each tensor call that takes longer, with its shape, plan and stage times. 0 logs none.",
      0);
}

void CheckTogether(const engine::Options& options) {
  if (!(options.identity_share > 0 && options.identity_share <= 1))
    throw CLI::ValidationError("--identity-share", "expected a fraction over 0, and up to 1");
  for (const auto& [flag, limit] : {std::pair("--max-queued-bytes", options.max_queued_bytes),
                                    {"--max-inflight-bytes", options.max_inflight_bytes}}) {
    const size_t share = ShareOf(limit, options.identity_share);
    if (share > engine::kCallOverhead) continue;
    throw CLI::ValidationError(
        flag, absl::StrCat("it leaves a caller ", share,
                           " bytes, and the smallest call counts as over ", engine::kCallOverhead));
  }
}

}  // namespace

std::variant<Config, int> ParseFlags(int argc, char** argv) {
  Config config;
  CLI::App app("normd: a gRPC service for batch, group, instance, layer and RMS normalization.");
  app.set_version_flag("--version", NORMD_VERSION);
  // So that flags can be added to an image's own.
  app.option_defaults()->take_last();
  const auto group = [&](const char* name) -> CLI::App& {
    app.option_defaults()->group(name);
    return app;
  };
  AddListeners(group("Listening"), config);
  AddDevices(group("Devices"), config);
  AddLimits(group("Limits"), config);
  AddStore(group("Handles and regions"), config.engine.store);
  AddSecurity(group("Security"), config.security);
  AddLog(group("Log"), config);
  wire::ReadIntegersAsDecimal(app);
  try {
    flags::AddOtherSources(app);
    app.parse(argc, argv);
    config.unknown_variables = flags::CheckEnvironment(app);
    CheckTogether(config.engine);
  } catch (const CLI::ParseError& error) {
    return app.exit(error);
  }
  return config;
}

}  // namespace normd
