// A closed loop: each caller sends its next call when the last is answered.

#include <algorithm>
#include <cmath>
#include <thread>

#include "absl/strings/str_format.h"
#include "client/cli/commands.h"
#include "normd/kernels/status.h"

namespace normd::cli {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

struct Caller {
  client::Client client;
  std::vector<double> latencies;
  double batch_sizes = 0;
  absl::Status failure;

  void Run(const v1::ForwardRequest& request, Clock::time_point end) {
    // At least one call, however short the run.
    for (auto start = Clock::now(); failure.ok() && (start < end || latencies.empty());) {
      const auto response = client.Forward(request);
      const auto answered = Clock::now();
      failure = response.status();
      latencies.push_back(Seconds(answered - std::exchange(start, answered)).count());
      if (response.ok()) batch_sizes += response->timing().batch_size();
    }
  }
};

}  // namespace

absl::Status RunBench(const Options& options) {
  v1::ForwardRequest request;
  NORMD_RETURN_IF_ERROR(BuildRequest(options, request));
  std::vector<Caller> callers;
  for (int i = 0; i < options.callers; ++i) {
    // The first call makes the connection, and is not timed.
    NORMD_RETURN_IF_ERROR(
        callers.emplace_back(Caller{options.Connect()}).client.Forward(request).status());
  }
  const auto start = Clock::now();
  const auto end = start + std::chrono::duration_cast<Clock::duration>(Seconds(options.seconds));
  {
    std::vector<std::jthread> threads;
    threads.reserve(callers.size());
    for (Caller& caller : callers) threads.emplace_back([&] { caller.Run(request, end); });
  }
  const double elapsed = Seconds(Clock::now() - start).count();

  std::vector<double> latencies;
  double batch_sizes = 0;
  for (const Caller& caller : callers) {
    NORMD_RETURN_IF_ERROR(caller.failure);
    latencies.insert(latencies.end(), caller.latencies.begin(), caller.latencies.end());
    batch_sizes += caller.batch_sizes;
  }
  std::sort(latencies.begin(), latencies.end());
  const auto calls = static_cast<double>(latencies.size());
  const auto percentile = [&](double p) {
    return latencies[static_cast<size_t>(std::ceil(p * calls)) - 1];
  };
  const double bytes_per_second = calls * static_cast<double>(request.x().data().size()) / elapsed;
  if (options.json) {
    absl::PrintF(
        R"({"callers": %d, "calls": %d, "seconds": %g, "calls_per_second": %g, "bytes_per_second": %g, )"
        R"("p50_seconds": %g, "p99_seconds": %g, "mean_batch_size": %g})"
        "\n",
        options.callers, latencies.size(), elapsed, calls / elapsed, bytes_per_second,
        percentile(0.5), percentile(0.99), batch_sizes / calls);
  } else {
    absl::PrintF(
        "callers     %d\nthroughput  %.0f calls/s, %.1f MB/s of x\nlatency     p50 %.0f us, p99 "
        "%.0f us\n"
        "batch size  %.2f on average\n",
        options.callers, calls / elapsed, bytes_per_second / 1e6, percentile(0.5) * 1e6,
        percentile(0.99) * 1e6, batch_sizes / calls);
  }
  return absl::OkStatus();
}

}  // namespace normd::cli
