// normctl's commands, apart from the parsing of their flags.

#ifndef CLIENT_CLI_COMMANDS_H_
#define CLIENT_CLI_COMMANDS_H_

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "normd/client/client.h"
#include "normd/kernels/problem.h"

namespace normd::cli {

struct Options {
  std::string server = "127.0.0.1:50051";
  double timeout_seconds = 120;
  bool json = false;

  Descriptor norm;
  // By Operand: the .npy files to read, and to write.
  std::array<std::string, kNumOperands> paths;
  // In place of a file for x: the shape of a random one.
  std::vector<int64_t> sample;
  std::optional<DType> dtype;
  double quant_scale = 0;
  std::vector<std::string> moments;
  std::vector<std::string> gradient_sums;
  std::optional<v1::Sync> sync;

  int callers = 1;
  double seconds = 5;

  client::Client Connect() const;
};

// Fills any of the four tensor requests from the options.
template <typename Request>
absl::Status BuildRequest(const Options& options, Request& request);

// Each prints its result to standard output.
absl::Status RunCall(Pass pass, const Options& options);
absl::Status RunInfo(const Options& options);
absl::Status RunBench(const Options& options);

}  // namespace normd::cli

#endif  // CLIENT_CLI_COMMANDS_H_
