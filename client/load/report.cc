#include "client/load/report.h"

#include <nlohmann/json.hpp>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "wire/convert.h"

namespace normd::load {
namespace {

using nlohmann::ordered_json;

double Mean(double sum, const Tally& tally) {
  return sum / static_cast<double>(std::max<int64_t>(tally.answered, 1));
}

std::string Percentiles(const Histogram& latency) {
  const auto us = [&](double share) { return latency.Quantile(share) * 1e6; };
  return absl::StrFormat("p50 %.0f us, p99 %.0f us, p99.9 %.0f us, max %.0f us", us(0.5), us(0.99),
                         us(0.999), us(1));
}

ordered_json ToJson(const Tally& tally, double seconds) {
  const Histogram& latency = tally.latency;
  ordered_json json = {{"calls", latency.count()},
                       {"seconds", seconds},
                       {"calls_per_second", static_cast<double>(latency.count()) / seconds},
                       {"bytes_per_second", static_cast<double>(tally.bytes) / seconds},
                       {"p50_seconds", latency.Quantile(0.5)},
                       {"p90_seconds", latency.Quantile(0.9)},
                       {"p99_seconds", latency.Quantile(0.99)},
                       {"p999_seconds", latency.Quantile(0.999)},
                       {"max_seconds", latency.Quantile(1)},
                       {"mean_batch_size", Mean(tally.batch_sizes, tally)},
                       {"wrong", tally.wrong},
                       {"errors", ordered_json::object()}};
  constexpr std::array kStages = {"decode", "queue", "gather", "device"};
  for (size_t i = 0; i < kStages.size(); ++i)
    json["mean_stage_seconds"][kStages[i]] = Mean(tally.stage_seconds[i], tally);
  for (const auto& [code, failure] : tally.failures)
    json["errors"][code] = {{"count", failure.count}, {"example", failure.example}};
  return json;
}

struct Work {
  const char* method;
  const char* kind;
  const char* dtype;
  std::vector<int64_t> shape;
};

// An item that is meant to be refused may have no valid kind.
Work WorkOf(const Item& item) {
  return std::visit(
      [&](const auto& request) -> Work {
        const auto norm = wire::FromProto(request.norm());
        const auto x = wire::FromProto(request.x(), "x");
        return {item.message.index() == 0 ? "Forward" : "Backward",
                norm.ok() ? Name(norm->kind) : "invalid",
                x.ok() ? Name(x->dtype) : "invalid",
                {request.x().shape().begin(), request.x().shape().end()}};
      },
      item.message);
}

std::vector<std::string> DevicesOf(const Setup& setup) {
  std::vector<std::string> devices;
  for (const v1::DeviceInfo& device : setup.server.devices())
    devices.push_back(absl::StrCat(device.name(), " (", device.description(), ")"));
  return devices;
}

}  // namespace

std::string FormatText(const Setup& setup) {
  const std::string server = setup.server.version().empty()
                                 ? "which did not give its version"
                                 : absl::StrCat("normd ", setup.server.version(), " on ",
                                                absl::StrJoin(DevicesOf(setup), ", "));
  std::string text = absl::StrCat("target      ", absl::Utf8SafeCHexEscape(setup.address), ", ",
                                  absl::Utf8SafeCHexEscape(server), "\n");
  for (const Item& item : setup.items) {
    const Work work = WorkOf(item);
    absl::StrAppendFormat(&text, "work        %s: %s of %s norm on %s [%s], by %s\n",
                          absl::Utf8SafeCHexEscape(item.name), work.method, work.kind, work.dtype,
                          absl::StrJoin(work.shape, ", "), Name(item.transport));
  }
  return text;
}

std::string FormatText(const Result& result) {
  const Tally& total = result.total;
  const auto stage = [&](int i) { return Mean(total.stage_seconds[i], total) * 1e6; };
  std::string text = absl::StrFormat("callers     %d", result.settings.callers);
  if (result.settings.rate > 0)
    absl::StrAppendFormat(&text, ", offering %g calls/s; %d found no free caller",
                          result.settings.rate, result.unsent);
  absl::StrAppendFormat(
      &text,
      "\nthroughput  %.0f calls/s, %.1f MB/s of x\nlatency     %s\nbatch size  %.2f on average\n"
      "server      decode %.0f us, queue %.0f us, gather %.0f us, device %.0f us on average\n",
      static_cast<double>(total.latency.count()) / result.seconds,
      static_cast<double>(total.bytes) / result.seconds / 1e6, Percentiles(total.latency),
      Mean(total.batch_sizes, total), stage(0), stage(1), stage(2), stage(3));
  for (const auto& [name, tally] : result.items) {
    if (result.items.size() > 1)
      absl::StrAppendFormat(&text, "  %s: %d calls, %s\n", absl::Utf8SafeCHexEscape(name),
                            tally.latency.count(), Percentiles(tally.latency));
  }
  if (result.settings.verify)
    absl::StrAppendFormat(&text, "verified    %d replies, %d wrong\n", total.answered + total.wrong,
                          total.wrong);
  if (result.retries > 0)
    absl::StrAppendFormat(&text, "retries     %d, because a server was unavailable\n",
                          result.retries);
  for (const auto& [code, failure] : total.failures)
    absl::StrAppendFormat(&text, "failed      %d with %s, such as: %s\n", failure.count, code,
                          absl::Utf8SafeCHexEscape(failure.example));
  return text;
}

std::string FormatJson(const Setup& setup, const std::vector<Result>& results) {
  ordered_json runs;
  for (const Result& result : results) {
    ordered_json run = {{"callers", result.settings.callers},
                        {"rate", result.settings.rate},
                        {"unsent", result.unsent},
                        {"retries", result.retries}};
    run.update(ToJson(result.total, result.seconds));
    for (const auto& [name, tally] : result.items) {
      run["items"].push_back({{"name", name}});
      run["items"].back().update(ToJson(tally, result.seconds));
    }
    runs.push_back(run);
  }
  ordered_json json = runs.back();
  json["server"] = {{"address", setup.address},
                    {"version", setup.server.version()},
                    {"devices", DevicesOf(setup)}};
  for (const Item& item : setup.items) {
    const Work work = WorkOf(item);
    json["work"].push_back({{"name", item.name},
                            {"method", work.method},
                            {"kind", work.kind},
                            {"dtype", work.dtype},
                            {"shape", work.shape},
                            {"transport", Name(item.transport)},
                            {"weight", item.weight}});
  }
  json["runs"] = runs;
  return json.dump(-1, ' ', false, ordered_json::error_handler_t::replace) + "\n";
}

}  // namespace normd::load
