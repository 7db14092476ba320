#include <CLI/CLI.hpp>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/synchronization/mutex.h"
#include "client/cli/commands.h"

namespace normd::cli {
namespace {

// `names` are those of Enum's values, in order.
template <typename Enum, typename Target>
CLI::Option* AddChoice(CLI::App& command, const char* flag, Target& target,
                       const std::vector<std::string>& names, const char* help) {
  const auto choose = [&target, names](const std::string& name) {
    target = static_cast<Enum>(std::find(names.begin(), names.end(), name) - names.begin());
  };
  return command.add_option_function<std::string>(flag, choose, help)->check(CLI::IsMember(names));
}

void AddNumber(CLI::App& command, const char* flag, std::optional<double>& target,
               const char* help) {
  command.add_option_function<double>(flag, [&target](double value) { target = value; }, help);
}

CLI::App& AddCommand(CLI::App& app, Options& options, const char* name, const char* help) {
  CLI::App& command = *app.add_subcommand(name, help);
  command
      .add_option("--server", options.server,
                  "HOST:PORT or unix:PATH; NORMD_SERVER sets the default")
      ->capture_default_str();
  command.add_option("--timeout", options.timeout_seconds, "Seconds for each call; 0 for no limit")
      ->check(CLI::Range(0.0, 1e6).description(""))
      ->capture_default_str();
  command.add_flag("--json", options.json, "Print JSON");
  return command;
}

void AddDescriptor(CLI::App& command, Descriptor& norm) {
  AddChoice<Kind>(command, "--kind", norm.kind,
                  {"batch", "batch_per_activation", "group", "instance", "layer", "rms"},
                  "Which elements share statistics")
      ->required();
  AddChoice<Layout>(command, "--layout", norm.layout, {"channels_first", "channels_last"},
                    "Default: channels_first");
  command.add_option("--groups", norm.groups, "For group norm");
  command
      .add_option_function<std::vector<int64_t>>(
          "--axes", [&norm](const auto& axes) { norm.axes.assign(axes.begin(), axes.end()); },
          "For layer and rms norm, such as --axes=-2,-1. Default: the last")
      ->delimiter(',')
      ->allow_extra_args(false);
  command.add_option("--epsilon", norm.epsilon, "Added to the variance")->capture_default_str();
  AddChoice<Mode>(command, "--mode", norm.mode, {"training", "inference"},
                  "Required with running statistics");
  command
      .add_option("--momentum", norm.momentum, "The new batch's weight in the running statistics")
      ->capture_default_str();
  command.add_flag("--biased-running-variance", norm.biased_running_variance,
                   "As ONNX and TensorRT update it");
  AddChoice<Activation>(command, "--activation", norm.activation,
                        {"none", "relu", "leaky_relu", "silu"}, "Applied last");
  AddNumber(command, "--alpha", norm.activation_alpha, "Leaky ReLU's slope. Default: 0.01");
  AddChoice<DType>(command, "--output-dtype", norm.output_dtype,
                   {"float32", "float16", "bfloat16", "float64", "int8"},
                   "Default: that of x. bfloat16 is saved as float32");
  AddNumber(command, "--output-quant-scale", norm.output_quant_scale,
            "The size of one step of an int8 y");
}

void AddTensors(CLI::App& command, Options& options, std::initializer_list<Operand> operands) {
  CLI::Option_group& source = *command.add_option_group("input");
  source.add_option("x,--x", options.paths[kX], "The .npy file to normalize");
  source.add_option("--sample", options.sample, "Or the shape of a random x, such as 2x8x4x4")
      ->delimiter('x')
      ->allow_extra_args(false);
  source.require_option(1);
  AddDescriptor(command, options.norm);
  AddChoice<DType>(command, "--dtype", options.dtype, {"float32", "float16", "bfloat16", "float64"},
                   "Round x, dy and the residual to this type first");
  command.add_option("--quant-scale", options.quant_scale,
                     "Send an int8 x as int8, with steps of this size");
  for (const Operand operand : operands) {
    const std::string name = absl::StrReplaceAll(Name(operand), {{"_", "-"}});
    std::string flag = absl::StrCat(operand < kNumInputs ? "--" : "--out-", name);
    if (operand == kY || operand == kDx || operand == kShardOut) flag = "-o,--out";
    command
        .add_option(flag, options.paths[operand],
                    absl::StrCat(operand < kNumInputs ? "Read " : "Write ", Name(operand)))
        ->type_name("NPY")
        ->required(operand == kDy);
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
      "--sync-sequence", [=](uint64_t n) { sync().set_sequence(n); }, "Which of its steps");
  command.add_option_function<int>(
      "--sync-rank", [=](int rank) { sync().set_rank(rank); }, "This caller's, from 0");
  command.add_option_function<int>(
      "--sync-size", [=](int size) { sync().set_size(size); }, "How many ranks it has");
  AddShards(command, "--moments", options.moments);
}

int Main(int argc, char** argv) {
  CLI::App app("normctl: calls a normd server.");
  app.require_subcommand(1);
  app.set_version_flag("--version", NORMD_VERSION);
  Options options;
  // CLI11's own support would let one command's variable override another's flag.
  const char* server = std::getenv("NORMD_SERVER");  // NOLINT(concurrency-mt-unsafe)
  if (server != nullptr) options.server = server;
  absl::Status status;

  CLI::App& forward = AddCommand(app, options, "forward", "Normalize a tensor");
  AddTensors(forward, options,
             {kScale, kBias, kResidual, kRunningMean, kRunningVariance, kY, kSavedMeanOut,
              kSavedInvVarianceOut, kRunningMeanOut, kRunningVarianceOut});
  AddSync(forward, options);
  forward.callback([&] { status = RunCall(Pass::kForward, options); });

  CLI::App& backward =
      AddCommand(app, options, "backward", "Find the gradients of a normalization");
  AddTensors(backward, options,
             {kDy, kScale, kBias, kResidual, kSavedMean, kSavedInvVariance, kRunningMean,
              kRunningVariance, kDx, kDscale, kDbias, kDresidual});
  AddSync(backward, options);
  AddShards(backward, "--gradient-sums", options.gradient_sums);
  backward.callback([&] { status = RunCall(Pass::kBackward, options); });

  CLI::App& moments =
      AddCommand(app, options, "moments", "Find one rank's share of synchronized statistics");
  AddTensors(moments, options, {kShardOut});
  moments.callback([&] { status = RunCall(Pass::kMoments, options); });

  CLI::App& sums =
      AddCommand(app, options, "gradient-sums", "Find one rank's share of synchronized gradients");
  AddTensors(sums, options,
             {kDy, kScale, kBias, kResidual, kSavedMean, kSavedInvVariance, kShardOut});
  AddShards(sums, "--moments", options.moments);
  sums.callback([&] { status = RunCall(Pass::kGradientSums, options); });

  AddCommand(app, options, "info", "Show the server's version, devices and limits").callback([&] {
    status = RunInfo(options);
  });

  CLI::App& bench =
      AddCommand(app, options, "bench", "Measure the throughput and latency of Forward");
  AddTensors(bench, options, {kScale, kBias, kResidual, kRunningMean, kRunningVariance});
  bench.add_option("--callers", options.callers, "Each has a connection and one call in flight")
      ->check(CLI::Range(1, 4096).description(""))
      ->capture_default_str();
  bench.add_option("--seconds", options.seconds, "How long to run")
      ->check(CLI::Range(0.0, 86400.0).description(""))
      ->capture_default_str();
  bench.callback([&] { status = RunBench(options); });

  CLI11_PARSE(app, argc, argv);
  if (!status.ok()) std::cerr << "normctl: " << status << '\n';
  return status.ok() ? 0 : 1;
}

}  // namespace
}  // namespace normd::cli

int main(int argc, char** argv) try {
  // Debian builds Abseil with this on, which slows every lock inside gRPC.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  return normd::cli::Main(argc, argv);
} catch (const std::exception& error) {
  std::cerr << "normctl: " << error.what() << '\n';
  return 1;
}
