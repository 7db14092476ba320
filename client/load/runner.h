// Runs a load, and counts what came of it.

#ifndef CLIENT_LOAD_RUNNER_H_
#define CLIENT_LOAD_RUNNER_H_

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "client/load/histogram.h"
#include "client/load/sender.h"

namespace normd::load {

struct Settings {
  int callers = 1;
  int connections = 0;  // 0 is one for each caller.
  int depth = 32;       // Calls in flight on each stream, in a closed loop.
  double rate = 0;      // Calls a second in all; 0 is a closed loop.
  double seconds = 5;
  double warmup_seconds = 0.5;
  double timeout_seconds = 0;
  int seed = 0;  // Of the order in which callers pick from the workload.
  bool verify = false;
  bool allow_errors = false;
  bool progress = false;
  std::string shared_memory_prefix = "/dev/shm/normd-";
};

struct Tally {
  struct Failure {
    int64_t count = 0;
    std::string example;
  };

  // Of the calls that ended as expected.
  Histogram latency;
  int64_t bytes = 0;
  // Sums of the server's own figures, over the `answered` calls that have them:
  // decode, queue, gather, device.
  int64_t answered = 0;
  std::array<double, 4> stage_seconds{};
  double batch_sizes = 0;
  int64_t wrong = 0;
  // By code. A RESOURCE_EXHAUSTED with no flag and no time to wait is gRPC's, and counts as RESET.
  std::map<std::string, Failure> failures;

  void Merge(const Tally& other);
  int64_t failed() const;
};

struct Result {
  Settings settings;
  double seconds = 0;
  // Open loop: calls that were due, but found no free caller before the end.
  int64_t unsent = 0;
  // Tries after a call's first, in the warm-up too. Whoever makes the clients counts them.
  int64_t retries = 0;
  Tally total;
  std::vector<std::pair<std::string, Tally>> items;
};

class Runner {
 public:
  using Connect = std::function<client::Client()>;

  // `items` must outlive it.
  static absl::StatusOr<Runner> Create(const std::vector<Item>& items, Connect connect,
                                       bool verify);

  absl::StatusOr<Result> Run(const Settings& settings) const;

 private:
  Connect connect_;
  std::vector<std::vector<Prepared>> prepared_;  // By item and variant.
};

}  // namespace normd::load

#endif  // CLIENT_LOAD_RUNNER_H_
