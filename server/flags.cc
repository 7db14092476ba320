#include <CLI/CLI.hpp>
#include <regex>

#include "server/config.h"

namespace normd {
namespace {

CLI::Validator Address(bool unix_too) {
  return {[unix_too](const std::string& text) -> std::string {
            std::smatch match;
            if (unix_too && text.starts_with("unix:") && text.size() > 5) return "";
            if (std::regex_match(text, match, std::regex(R"(([\w.-]+|\[[\w:.%]+\]):(\d{1,5}))")) &&
                std::stoi(match[2]) <= 65535) {
              return "";
            }
            return "'" + text + "' is not HOST:PORT" + (unix_too ? " or unix:PATH" : "");
          },
          ""};
}

void AddBytes(CLI::App& app, const char* name, size_t& bytes, size_t most, const char* help) {
  constexpr size_t kMiB = size_t{1} << 20;
  app.add_option(name, bytes, help)
      ->transform(CLI::AsSizeValue(false).description(""))
      ->check(CLI::Range(size_t{1024}, most).description(""))
      ->type_name("BYTES")
      ->default_str(std::to_string(bytes / kMiB) + "MiB");
}

void AddSeconds(CLI::App& app, const char* name, engine::Duration& duration, const char* help) {
  using Seconds = std::chrono::duration<double>;
  app.add_option_function<double>(
         name,
         [&](double value) {
           duration = std::chrono::duration_cast<engine::Duration>(Seconds(value));
         },
         help)
      ->check(CLI::Range(0.01, 1e6).description(""))
      ->type_name("SECONDS")
      ->default_str(
          std::to_string(std::chrono::duration_cast<std::chrono::seconds>(duration).count()));
}

void AddCount(CLI::App& app, const char* name, int& count, int least, const char* help) {
  app.add_option(name, count, help)
      ->check(CLI::Range(least, 4096).description(""))
      ->capture_default_str();
}

}  // namespace

std::variant<Config, int> ParseFlags(int argc, char** argv) {
  constexpr size_t kAnySize = size_t{1} << 44;
  Config config;
  CLI::App app("normd: a gRPC service for batch, group, instance, layer and RMS normalization.");
  app.set_version_flag("--version", NORMD_VERSION);
  app.add_option("--listen", config.listen,
                 "Where to serve gRPC: HOST:PORT or unix:PATH. Port 0 takes a free one, which the "
                 "log shows.")
      ->check(Address(true))
      ->capture_default_str();
  app.add_option("--metrics-listen", config.metrics_listen,
                 "Where to serve Prometheus metrics, at /metrics.")
      ->check(Address(false))
      ->capture_default_str();
  app.add_option("--device", config.devices,
                 "auto (every GPU, or the CPU if there is none), cpu, or a list such as "
                 "cuda:0,cuda:1. Calls go to "
                 "the least loaded. A named device that is missing is an error.")
      ->capture_default_str();
  AddBytes(app, "--host-memory", config.device.host_bytes, kAnySize,
           "Each device's staging memory for inputs and replies; pinned for a GPU.");
  AddBytes(app, "--device-memory", config.device.device_bytes, kAnySize,
           "Each GPU's memory for inputs, outputs and workspace, taken at start-up.");
  AddCount(app, "--cpu-threads", config.device.cpu_threads, 0,
           "Threads for one large call on the CPU; 0 is one per core.");
  AddBytes(app, "--max-message-bytes", config.engine.max_message_bytes, size_t{2000} << 20,
           "The largest request, and the most that a response's tensors may take.");
  AddBytes(app, "--max-queued-bytes", config.engine.max_queued_bytes, kAnySize,
           "Input bytes that may be waiting or running. Calls past it get RESOURCE_EXHAUSTED.");
  AddBytes(app, "--max-batch-bytes", config.engine.max_batch_bytes, size_t{1} << 30,
           "The memory of one batch. A call that needs up to an eighth of it is small, and can be "
           "batched.");
  AddCount(app, "--max-batch-size", config.engine.max_batch_size, 1,
           "Calls in one batch; 1 turns batching off.");
  AddCount(app, "--small-streams", config.engine.small_streams, 1,
           "Each device's streams for batches of small calls.");
  AddCount(app, "--large-streams", config.engine.large_streams, 1,
           "Each device's streams for large calls.");
  AddCount(app, "--arrival-slots", config.arrival.slots, 1,
           "Requests that are read from the network at once.");
  AddCount(app, "--arrival-slots-per-caller", config.arrival.slots_per_caller, 1,
           "The most of those for one connection.");
  AddSeconds(app, "--arrival-timeout", config.arrival.timeout,
             "How long one request may take to arrive.");
  AddSeconds(
      app, "--sync-timeout", config.engine.sync_timeout,
      "How long a synchronized batch norm waits for its ranks, unless a deadline comes first.");
  AddSeconds(app, "--hang-timeout", config.engine.hang_timeout,
             "A GPU that takes longer over one batch counts as hung, and the server exits.");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error);
  }
  return config;
}

}  // namespace normd
