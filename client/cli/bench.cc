#include <unistd.h>

#include <atomic>
#include <iostream>

#include "client/cli/commands.h"
#include "client/files/tensor_files.h"
#include "client/load/report.h"
#include "normd/kernels/status.h"

namespace normd::cli {
namespace {

absl::StatusOr<std::vector<load::Item>> ItemsOf(const Options& options) {
  if (!options.bench.workload.empty())
    return load::ReadWorkload(options.bench.workload, options.bench.transport);
  if (!options.has_kind) return Invalid("--kind is required");
  v1::ForwardRequest request;
  NORMD_RETURN_IF_ERROR(BuildRequest(options, request));
  std::vector<load::Item> items;
  items.push_back({"forward", 1, options.bench.transport, std::move(request)});
  return items;
}

absl::Status WriteRequest(const std::string& path, const load::Item& item) {
  std::string bytes =
      std::visit([](const auto& message) { return message.SerializeAsString(); }, item.message);
  if (path.ends_with(".grpc")) {
    // A flag for no compression, and the length, highest byte first.
    std::string frame(1, 0);
    for (const int shift : {24, 16, 8, 0})
      frame.push_back(static_cast<char>(bytes.size() >> shift));
    bytes.insert(0, frame);
  }
  return WriteFile(path, bytes);
}

absl::Status CheckReportPath(const Options& options, const std::string& path) {
  for (const std::string& input : options.paths) {
    if (IsSameFile(FileOf(input), path))
      return Blame(path, Invalid("writing this would erase an input; expected another path"));
  }
  return CheckOtherFilesSurvive(options, path);
}

absl::Status Verdict(const load::Tally& all, bool allow_errors) {
  if (all.wrong > 0) return absl::DataLossError(absl::StrCat(all.wrong, " replies were wrong"));
  if (all.failed() > 0 && !allow_errors)
    return absl::AbortedError(absl::StrCat(
        all.failed(), " calls failed, such as: ", all.failures.begin()->second.example));
  return absl::OkStatus();
}

}  // namespace

absl::Status RunBench(const Options& options) {
  const BenchOptions& bench = options.bench;
  NORMD_RETURN_IF_ERROR(CheckReportPath(options, bench.request_path));
  NORMD_RETURN_IF_ERROR(CheckReportPath(options, bench.html_path));
  NORMD_ASSIGN_OR_RETURN(const std::vector<load::Item> items, ItemsOf(options));
  if (!bench.request_path.empty()) return WriteRequest(bench.request_path, items[0]);
  load::Settings settings = bench.settings;
  settings.timeout_seconds = options.timeout_seconds;
  settings.progress = settings.progress || isatty(STDERR_FILENO) != 0;
  std::atomic<int64_t> retries = 0;
  client::Options counting = options.ClientOptions();
  counting.on_retry = [&retries] { ++retries; };
  const auto connect = [&] { return client::Client(options.server, counting); };
  NORMD_ASSIGN_OR_RETURN(const load::Runner runner,
                         load::Runner::Create(items, connect, settings.verify));

  const load::Setup setup{options.server,
                          options.Connect().GetServerInfo().value_or(v1::GetServerInfoResponse()),
                          items};
  std::vector<load::Result> results;
  load::Tally all;
  absl::Status status;
  for (size_t i = 0; status.ok() && i < bench.rates.size() * bench.callers.size(); ++i) {
    settings.callers = bench.callers[i / bench.rates.size()];
    settings.rate = bench.rates[i % bench.rates.size()];
    absl::StatusOr<load::Result> result = runner.Run(settings);
    // The runs before it are still reported.
    status = result.status();
    if (!status.ok()) break;
    result->retries = retries.exchange(0);
    all.Merge(result->total);
    if (!options.json)
      std::cout << (i > 0 ? "" : load::FormatText(setup)) << '\n'
                << load::FormatText(*result) << std::flush;
    results.push_back(*std::move(result));
  }
  if (results.empty()) return status;
  if (options.json) std::cout << load::FormatJson(setup, results);
  if (!bench.html_path.empty())
    status.Update(WriteFile(bench.html_path, load::FormatHtml(setup, results)));
  status.Update(Verdict(all, settings.allow_errors));
  return status;
}

}  // namespace normd::cli
