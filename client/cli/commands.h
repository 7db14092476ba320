// normctl's commands, apart from the parsing of their flags.

#ifndef CLIENT_CLI_COMMANDS_H_
#define CLIENT_CLI_COMMANDS_H_

#include <array>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/files/array.h"
#include "client/load/runner.h"
#include "normd/client/client.h"
#include "normd/kernels/problem.h"

namespace normd::cli {

struct BenchOptions {
  load::Settings settings;
  // Every pair of these is one run.
  std::vector<int> callers = {1};
  std::vector<double> rates = {0};
  load::Transport transport = load::Transport::kUnary;
  std::string workload;
  std::string html_path;
  std::string request_path;
};

struct Options {
  std::string server = "127.0.0.1:50051";
  double timeout_seconds = 120;
  client::Options connection;
  // The token, the certificates and the workload that the command reads.
  std::vector<std::string> settings_files;
  bool json = false;

  Descriptor norm;
  bool has_kind = false;
  // By Operand: the files to read, and to write.
  std::array<std::string, kNumOperands> paths;
  // In place of a file for x: the shape of a random one.
  std::vector<int64_t> sample;
  std::optional<DType> dtype;
  double quant_scale = 0;
  std::vector<int64_t> lengths;
  std::vector<std::string> moments;
  std::vector<std::string> gradient_sums;
  std::optional<v1::Sync> sync;

  bool liveness = false;
  BenchOptions bench;

  client::Options ClientOptions() const;
  client::Client Connect() const { return client::Client(server, ClientOptions()); }
};

// Whether -o names this output.
inline bool IsMainOutput(Operand operand) {
  return operand == kY || operand == kDx || operand == kShardOut;
}

// Fills any of the four tensor requests from the options.
template <typename Request>
absl::Status BuildRequest(const Options& options, Request& request);

// Writes the outputs that have a path, and gives those paths. A refusal changes no file.
absl::StatusOr<std::map<Operand, std::string>> Save(const Options& options,
                                                    const std::map<Operand, Array>& outputs);
// Refuses an output's path that leads to a shard or to one of the settings files.
absl::Status CheckOtherFilesSurvive(const Options& options, const std::string& output);

// Each prints its result to standard output.
absl::Status RunCall(Pass pass, const Options& options);
absl::Status RunInfo(const Options& options);
absl::Status RunHealth(const Options& options);
absl::Status RunBench(const Options& options);

}  // namespace normd::cli

#endif  // CLIENT_CLI_COMMANDS_H_
