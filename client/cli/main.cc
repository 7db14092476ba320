#include <CLI/CLI.hpp>
#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "client/cli/commands.h"
#include "client/files/io.h"
#include "wire/decimal_flags.h"
#include "wire/transport.h"

namespace normd::cli {
namespace {

template <typename Enum>
using Choices = std::vector<std::pair<std::string, Enum>>;

template <typename Enum, size_t kCount>
Choices<Enum> ByName(const std::array<Enum, kCount>& values) {
  Choices<Enum> choices;
  for (const Enum value : values) choices.emplace_back(Name(value), value);
  return choices;
}

template <typename Enum, typename Target>
CLI::Option* AddChoice(CLI::App& command, const char* flag, Target& target,
                       const Choices<Enum>& choices, const char* help) {
  const auto choose = [&target, choices](const std::string& chosen) {
    for (const auto& [name, value] : choices) {
      if (name == chosen) target = value;
    }
  };
  return command.add_option_function<std::string>(flag, choose, help)
      ->check(CLI::IsMember(choices));
}

void AddNumber(CLI::App& command, const char* flag, std::optional<double>& target,
               const char* help) {
  command.add_option_function<double>(flag, [&target](double value) { target = value; }, help);
}

void AddConnection(CLI::App& command, client::Options& options, std::vector<std::string>& files) {
  constexpr const char* kGroup = "Connection";
  command
      .add_option("--retries", options.retries,
                  "How often to try the servers again while all are unavailable")
      ->check(CLI::Range(0, 1000).description(""))
      ->capture_default_str()
      ->group(kGroup);
  command
      .add_option("--chunk-connections", options.connections,
                  "Connections that share one large call's chunks; 0 sends it as one message")
      ->check(CLI::Range(0, 16).description(""))
      ->capture_default_str()
      ->group(kGroup);
  command
      .add_option("--affinity", options.affinity,
                  "Behind a proxy or a dns: name, the key that picks the replica for handles and "
                  "sync groups")
      ->capture_default_str()
      ->group(kGroup);
  command.add_flag("--tls", options.tls.enabled, "Use TLS; the next four imply it")->group(kGroup);
  const auto add_file = [&](const char* flag, std::string& text, const char* help) {
    const auto read = [&options, &files, &text, flag](const std::string& path) {
      files.push_back(path);
      const absl::StatusOr<std::string> contents = ReadFile(path);
      if (!contents.ok())
        throw CLI::ValidationError(flag, std::string(contents.status().message()));
      text = std::string(absl::StripAsciiWhitespace(absl::StripPrefix(*contents, "\xef\xbb\xbf")));
      if (&text != &options.token) options.tls.enabled = true;
    };
    command.add_option_function<std::string>(flag, read, help)->type_name("FILE")->group(kGroup);
  };
  add_file("--tls-ca", options.tls.ca, "Trust these certificates instead of the system's");
  add_file("--tls-cert", options.tls.certificate, "This caller's certificate, for mutual TLS");
  add_file("--tls-key", options.tls.key, "The private key of --tls-cert");
  command
      .add_option_function<std::string>(
          "--tls-server-name",
          [&options](const std::string& name) {
            options.tls.server_name = name;
            options.tls.enabled = true;
          },
          "The name to expect in the server's certificate")
      ->group(kGroup);
  add_file("--token-file", options.token, "Holds a bearer token; NORMD_TOKEN sets the default");
}

CLI::App& AddCommand(CLI::App& app, Options& options, const char* name, const char* help) {
  CLI::App& command = *app.add_subcommand(name, help);
  command
      .add_option(
          "--server", options.server,
          "HOST:PORT or unix:PATH, or several with commas between; NORMD_SERVER sets the default")
      ->capture_default_str();
  command.add_option("--timeout", options.timeout_seconds, "Seconds for each call; 0 for no limit")
      ->check(CLI::Range(0.0, 1e6).description(""))
      ->capture_default_str();
  command.add_flag("--json", options.json, "Print JSON");
  AddConnection(command, options.connection, options.settings_files);
  return command;
}

void AddDescriptor(CLI::App& command, Descriptor& norm) {
  AddChoice<Kind>(command, "--kind", norm.kind, ByName(kKinds), "Which elements share statistics")
      ->required();
  AddChoice<Layout>(
      command, "--layout", norm.layout,
      {{"channels_first", Layout::kChannelsFirst}, {"channels_last", Layout::kChannelsLast}},
      "Default: channels_first");
  command.add_option("--groups", norm.groups, "The number of groups, for group norm");
  command
      .add_option_function<std::vector<int64_t>>(
          "--axes", [&norm](const auto& axes) { norm.axes.assign(axes.begin(), axes.end()); },
          "For layer and rms norm, such as --axes=-2,-1. Default: the last")
      ->delimiter(',')
      ->allow_extra_args(false);
  command.add_option("--epsilon", norm.epsilon, "Added to the variance")->capture_default_str();
  AddChoice<Mode>(command, "--mode", norm.mode,
                  {{"training", Mode::kTraining}, {"inference", Mode::kInference}},
                  "Required with running statistics");
  command
      .add_option("--momentum", norm.momentum, "The new batch's weight in the running statistics")
      ->capture_default_str();
  command.add_flag("--biased-running-variance", norm.biased_running_variance,
                   "Update the running variance without n / (n - 1), as ONNX and TensorRT do");
  command.add_option("--scale-offset", norm.scale_offset, "Added to the scale, such as 1");
  AddChoice<Activation>(command, "--activation", norm.activation, ByName(kActivations),
                        "The activation that follows the norm");
  AddNumber(command, "--alpha", norm.activation_alpha, "Leaky ReLU's slope. Default: 0.01");
  AddChoice<DType>(command, "--output-dtype", norm.output_dtype, ByName(kDTypes),
                   "Default: that of x. A .npy file holds bfloat16 as float32");
  AddNumber(command, "--output-quant-scale", norm.output_quant_scale,
            "The size of one step of an int8 y");
}

void AddPath(CLI::App& command, Options& options, Operand operand) {
  const std::string name = absl::StrReplaceAll(Name(operand), {{"_", "-"}});
  std::string flag = absl::StrCat(IsInput(operand) ? "--" : "--out-", name);
  std::string help = absl::StrCat(IsInput(operand) ? "Read " : "Write ", Name(operand));
  if (IsMainOutput(operand)) {
    flag = "-o,--out";
    help += ". A .safetensors file also takes every output that has no path of its own";
  }
  command.add_option(flag, options.paths[operand], help)->type_name("FILE");
}

// Returns the flags of which exactly one must be given.
CLI::Option_group& AddInputs(CLI::App& command, Options& options, Pass pass) {
  CLI::Option_group& source = *command.add_option_group("input");
  source.add_option("x,--x", options.paths[kX],
                    "The .npy, .npz or .safetensors file to normalize. The last two may also hold "
                    "the other inputs");
  source.add_option("--sample", options.sample, "Or the shape of a random x, such as 2x8x4x4")
      ->delimiter('x')
      ->allow_extra_args(false);
  source.require_option(1);
  AddDescriptor(command, options.norm);
  AddChoice<DType>(
      command, "--dtype", options.dtype,
      ByName(std::array{DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat64}),
      "Round x, the addend and the other inputs of the shape of x to this type first");
  command.add_option("--quant-scale", options.quant_scale,
                     "Send an int8 x as int8, with steps of this size");
  command
      .add_option("--lengths", options.lengths,
                  "How much of each sample's first spatial axis is real, such as 300,275")
      ->delimiter(',')
      ->allow_extra_args(false);
  for (const Operand input : InputOperands()) {
    // These have flags of other forms.
    if (input == kX || input == kLengths || ShapeOf(input) == OperandShape::kShard) continue;
    if (Uses(pass, input)) AddPath(command, options, input);
  }
  return source;
}

void AddTensors(CLI::App& command, Options& options, Pass pass) {
  AddInputs(command, options, pass);
  command.add_option("--request-id", options.connection.request_id,
                     "The call's name in the server's log. Default: a random one");
  for (const Operand output : OutputOperands()) {
    if (Uses(pass, output)) AddPath(command, options, output);
  }
}

void AddShards(CLI::App& command, const char* flag, std::vector<std::string>& paths) {
  command.add_option(flag, paths, "Every rank's file from the command of this name, in rank order")
      ->delimiter(',')
      ->allow_extra_args(false);
}

void AddSync(CLI::App& command, Options& options) {
  const auto sync = [&options]() -> v1::Sync& {
    return options.sync ? *options.sync : options.sync.emplace();
  };
  command.add_option_function<std::string>(
      "--sync-group", [=](const auto& id) { sync().set_group_id(id); },
      "Synchronize batch norm with the other ranks of this group");
  command.add_option_function<uint64_t>(
      "--sync-sequence", [=](uint64_t n) { sync().set_sequence(n); },
      "The layer or step of the sync group that this call belongs to");
  command.add_option_function<int>(
      "--sync-rank", [=](int rank) { sync().set_rank(rank); },
      "This caller's rank in the sync group, from 0");
  command.add_option_function<int>(
      "--sync-size", [=](int size) { sync().set_size(size); }, "How many ranks the sync group has");
  AddShards(command, "--moments", options.moments);
}

void AddBench(CLI::App& command, Options& options) {
  BenchOptions& bench = options.bench;
  load::Settings& settings = bench.settings;
  const size_t common = command.get_options().size();
  CLI::Option* workload =
      AddInputs(command, options, Pass::kForward)
          .add_option("--workload", bench.workload, "Or a JSON file that lists a mix of calls");
  workload->each([&options](const std::string& path) { options.settings_files.push_back(path); });
  // A workload describes its own calls.
  const std::vector<CLI::Option*> flags = command.get_options();
  command.parse_complete_callback(
      [workload, of_a_call = std::vector(flags.begin() + common, flags.end())] {
        for (const CLI::Option* flag : of_a_call) {
          if (!workload->empty() && flag != workload && !flag->empty())
            throw CLI::ExcludesError("--workload", flag->get_name());
        }
      });
  command.get_option("--kind")->required(false)->each(
      [&options](const std::string&) { options.has_kind = true; });
  command.option_defaults()->group("Load");
  const auto add = [&](const char* flag, auto& target, auto least, auto most, const char* help) {
    return command.add_option(flag, target, help)
        ->check(CLI::Range(least, most).description(""))
        ->capture_default_str();
  };
  add("--callers", bench.callers, 1, 4096,
      "Each has one call in flight, or one stream. A list, such as 1,4,16, is a sweep")
      ->delimiter(',')
      ->allow_extra_args(false);
  add("--rate", bench.rates, 0.0, 1e8,
      "Open loop: calls a second, timed from when each was due. 0 is a closed loop. May be a list")
      ->delimiter(',')
      ->allow_extra_args(false);
  add("--connections", settings.connections, 0, 4096,
      "How many connections the callers share; 0 gives each its own");
  add("--seconds", settings.seconds, 0.0, 86400.0, "How long each run is measured");
  add("--warmup", settings.warmup_seconds, 0.0, 86400.0,
      "How long each run goes on before it is measured");
  add("--seed", settings.seed, 0, 65535, "Sets the order of a workload's calls");
  AddChoice<load::Transport>(command, "--transport", bench.transport, ByName(load::kTransports),
                             "How tensors travel. Default: unary");
  add("--depth", settings.depth, 1, 256, "Calls in flight on each stream");
  command
      .add_option("--shm-prefix", settings.shared_memory_prefix,
                  "The server's --allow-shared-memory")
      ->capture_default_str();
  command.add_flag("--verify", settings.verify, "Check every reply against this machine's CPU");
  command.add_flag("--allow-errors", settings.allow_errors,
                   "Count failed calls, and still exit with 0");
  command.add_flag("--progress", settings.progress, "Show progress even without a terminal");
  command.add_option("--html", bench.html_path, "Write a report with a chart")->type_name("FILE");
  command
      .add_option("--write-request", bench.request_path,
                  "Only write the request, for other tools: framed for h2load if FILE ends in "
                  ".grpc, else bare for ghz")
      ->type_name("FILE");
}

int Main(int argc, char** argv) {
  CLI::App app("normctl: calls a normd server.");
  // With a command required here, CLI11 would not name a word that it does not know.
  app.require_subcommand(0, 1);
  app.set_version_flag("--version", NORMD_VERSION);
  Options options;
  // CLI11's own support would let one command's variable override another's flag.
  const char* server = std::getenv("NORMD_SERVER");  // NOLINT(concurrency-mt-unsafe)
  if (server != nullptr) options.server = server;
  const char* token = std::getenv("NORMD_TOKEN");  // NOLINT(concurrency-mt-unsafe)
  if (token != nullptr) options.connection.token = token;
  absl::Status status;

  CLI::App& forward = AddCommand(app, options, "forward", "Normalize a tensor");
  AddTensors(forward, options, Pass::kForward);
  AddSync(forward, options);
  forward.callback([&] { status = RunCall(Pass::kForward, options); });

  CLI::App& backward =
      AddCommand(app, options, "backward", "Find the gradients of a normalization");
  AddTensors(backward, options, Pass::kBackward);
  AddSync(backward, options);
  AddShards(backward, "--gradient-sums", options.gradient_sums);
  backward.callback([&] { status = RunCall(Pass::kBackward, options); });

  CLI::App& moments =
      AddCommand(app, options, "moments", "Find one rank's share of synchronized statistics");
  AddTensors(moments, options, Pass::kMoments);
  moments.callback([&] { status = RunCall(Pass::kMoments, options); });

  CLI::App& sums =
      AddCommand(app, options, "gradient-sums", "Find one rank's share of synchronized gradients");
  AddTensors(sums, options, Pass::kGradientSums);
  AddShards(sums, "--moments", options.moments);
  sums.callback([&] { status = RunCall(Pass::kGradientSums, options); });

  AddCommand(app, options, "info", "Show the server's version, devices and limits").callback([&] {
    status = RunInfo(options);
  });

  CLI::App& health =
      AddCommand(app, options, "health", "Exit with 0 if the server is ready, and with 1 if not");
  health.add_flag("--liveness", options.liveness, "Ask only whether it is live");
  // Whoever runs a check does the waiting and the repeating.
  const CLI::Option* timeout = health.get_option("--timeout")->default_str("5");
  const CLI::Option* retries = health.get_option("--retries")->default_str("0");
  health.callback([&] {
    if (timeout->empty()) options.timeout_seconds = 5;
    if (retries->empty()) options.connection.retries = 0;
    status = RunHealth(options);
  });

  CLI::App& bench =
      AddCommand(app, options, "bench", "Measure the throughput and latency of a server");
  AddBench(bench, options);
  bench.callback([&] { status = RunBench(options); });

  wire::ReadIntegersAsDecimal(app);
  try {
    app.parse(argc, argv);
    if (app.get_subcommands().empty()) throw CLI::RequiredError::Subcommand(1);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 1;
  }
  if (!status.ok()) std::cerr << "normctl: " << status << '\n';
  return status.ok() ? 0 : 1;
}

}  // namespace
}  // namespace normd::cli

int main(int argc, char** argv) try {
  normd::wire::TuneProcess();
  return normd::cli::Main(argc, argv);
} catch (const std::exception& error) {
  std::cerr << "normctl: " << error.what() << '\n';
  return 1;
}
