#include "server/telemetry/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/summary.h>
#include <prometheus/text_serializer.h>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace normd {
namespace {

using prometheus::BuildHistogram;
using Buckets = prometheus::Histogram::BucketBoundaries;

Buckets LatencyBuckets() {
  return {1e-5,  2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01,
          0.025, 0.05,   0.1,  0.25, 0.5,    1,    2.5,  5,      10};
}

prometheus::Counter& AddCounter(prometheus::Registry& registry, const char* name, const char* help,
                                const prometheus::Labels& labels = {}) {
  return prometheus::BuildCounter().Name(name).Help(help).Register(registry).Add(labels);
}

}  // namespace

Metrics::Metrics()
    : registry_(std::make_shared<prometheus::Registry>()),
      calls_(prometheus::BuildCounter()
                 .Name("normd_requests_total")
                 .Help("Calls that have ended.")
                 .Register(*registry_)),
      durations_(BuildHistogram()
                     .Name("normd_call_duration_seconds")
                     .Help("The time of successful tensor calls, by the size of x.")
                     .Register(*registry_)),
      aborted_(AddCounter(*registry_, "normd_aborted_calls_total",
                          "Calls that the server cut off, as for a reply that was not read.")),
      call_duration_(
          BuildHistogram()
              .Name("normd_request_duration_seconds")
              .Help("From a tensor call's first header until its answer is handed to gRPC.")
              .Register(*registry_)
              .Add({}, LatencyBuckets())),
      batch_size_(BuildHistogram()
                      .Name("normd_batch_size")
                      .Help("Calls that shared one set of copies and launches.")
                      .Register(*registry_)
                      .Add({}, Buckets{1, 2, 4, 8, 16, 32, 64, 128, 256})) {
  const auto add_constant = [&](const char* name, const char* help, double value,
                                const prometheus::Labels& labels) {
    prometheus::BuildGauge().Name(name).Help(help).Register(*registry_).Add(labels).Set(value);
  };
  add_constant("normd_build_info", "Always 1.", 1, {{"version", NORMD_VERSION}});
  add_constant("process_start_time_seconds", "When the server started, in Unix time.",
               Seconds(std::chrono::system_clock::now().time_since_epoch()), {});
  scrape_time_ =
      &prometheus::BuildSummary()
           .Name("exposer_request_latencies")
           .Help("The microseconds that scrapes took.")
           .Register(*registry_)
           .Add({}, prometheus::Summary::Quantiles{{0.5, 0.05}, {0.9, 0.01}, {0.99, 0.001}});
  auto& stages = BuildHistogram()
                     .Name("normd_stage_duration_seconds")
                     .Help("What calls spent their time on. Failed ones count in slot and queue.")
                     .Register(*registry_);
  slot_wait_ = &stages.Add({{"stage", "slot"}}, LatencyBuckets());
  constexpr std::array kNames = {"arrive", "decode", "queue", "gather", "device", "encode"};
  for (size_t i = 0; i < kNames.size(); ++i)
    stages_[i] = &stages.Add({{"stage", kNames[i]}}, LatencyBuckets());
}

Metrics::~Metrics() = default;

std::string Metrics::Render(const std::vector<Gauge>& gauges) {
  const Time began = Now();
  auto& scrapes = AddCounter(*registry_, "exposer_scrapes_total", "Scrapes before this one.");
  auto& bytes =
      AddCounter(*registry_, "exposer_transferred_bytes_total", "The bytes of those scrapes.");
  prometheus::Registry sampled;
  for (const Gauge& gauge : gauges) {
    if (std::string_view(gauge.name).ends_with("_total")) {
      AddCounter(sampled, gauge.name, gauge.help, gauge.labels).Increment(gauge.value);
    } else {
      prometheus::BuildGauge()
          .Name(gauge.name)
          .Help(gauge.help)
          .Register(sampled)
          .Add(gauge.labels)
          .Increment(gauge.value);
    }
  }
  const prometheus::TextSerializer text;
  std::string page = text.Serialize(registry_->Collect()) + text.Serialize(sampled.Collect());
  scrapes.Increment();
  bytes.Increment(static_cast<double>(page.size()));
  scrape_time_->Observe(Seconds(Now() - began) * 1e6);
  return page;
}

Metrics::Identity& Metrics::ForIdentity(const std::string& identity) {
  const MutexLock lock(mutex_);
  if (const auto found = identities_.find(identity); found != identities_.end())
    return found->second;
  if (identities_.size() == kMostIdentities)
    return others_ ? *others_ : others_.emplace("(other)", *registry_);
  // A certificate's names may hold any bytes, and a label must be UTF-8.
  const std::string label =
      identity.empty() ? "(anyone)" : absl::CHexEscape(identity.substr(0, 128));
  return identities_.try_emplace(identity, label, *registry_).first->second;
}

Metrics::Identity::Identity(std::string label, prometheus::Registry& registry)
    : label_(std::move(label)),
      calls_(AddCounter(registry, "normd_identity_calls_total", "Calls that have ended.",
                        {{"identity", label_}})),
      refused_(AddCounter(registry, "normd_identity_refused_calls_total",
                          "Calls that passed a limit.", {{"identity", label_}})),
      received_(AddCounter(registry, "normd_identity_received_bytes_total",
                           "The bytes of requests.", {{"identity", label_}})),
      sent_(AddCounter(registry, "normd_identity_sent_bytes_total", "The bytes of replies.",
                       {{"identity", label_}})),
      device_seconds_(
          AddCounter(registry, "normd_identity_device_seconds_total",
                     "Time on a device's streams. A batch's time is divided by its calls' work.",
                     {{"identity", label_}})) {}

void Metrics::Identity::CountCall(absl::StatusCode code) {
  calls_.Increment();
  if (code == absl::StatusCode::kResourceExhausted) refused_.Increment();
}

void Metrics::Identity::CountReceived(size_t bytes) {
  received_.Increment(static_cast<double>(bytes));
}

void Metrics::Identity::CountSent(size_t bytes) { sent_.Increment(static_cast<double>(bytes)); }

void Metrics::Identity::CountDeviceTime(Duration time) { device_seconds_.Increment(Seconds(time)); }

Metrics::Method& Metrics::ForMethod(const std::string& name) {
  const MutexLock lock(mutex_);
  return methods_.try_emplace(name, name, *this).first->second;
}

void Metrics::Method::Count(std::optional<Kind> kind, absl::StatusCode code) {
  auto& slot = counters_.at((kind ? static_cast<size_t>(*kind) + 1 : 0) * kCodes +
                            static_cast<size_t>(code));
  if (slot == nullptr) {
    slot = &metrics_.calls_.Add({{"method", name_},
                                 {"kind", kind ? Name(*kind) : "none"},
                                 {"code", absl::StatusCodeToString(code)}});
  }
  slot.load()->Increment();
}

void Metrics::Method::Observe(Kind kind, int64_t bytes, Duration duration) {
  constexpr std::array<const char*, kSizes> kNames = {"64KiB", "1MiB", "16MiB", "larger"};
  size_t size = 0;
  for (int64_t most = 64 << 10; bytes > most && size + 1 < kSizes; most *= 16) ++size;
  auto& slot = durations_.at(static_cast<size_t>(kind) * kSizes + size);
  if (slot == nullptr)
    slot = &metrics_.durations_.Add(
        {{"method", name_}, {"kind", Name(kind)}, {"size", kNames[size]}}, LatencyBuckets());
  slot.load()->Observe(Seconds(duration));
}

void Metrics::CountAborted() { aborted_.Increment(); }

void Metrics::ObserveCall(Duration duration) { call_duration_.Observe(Seconds(duration)); }

void Metrics::ObserveStages(const Stages& stages) {
  for (size_t i = 0; i < stages.size(); ++i) stages_[i]->Observe(Seconds(stages[i]));
}

void Metrics::ObserveSlotWait(Duration duration) { slot_wait_->Observe(Seconds(duration)); }

void Metrics::ObserveQueueWait(Duration duration) { stages_[2]->Observe(Seconds(duration)); }

void Metrics::ObserveBatch(int size) { batch_size_.Observe(size); }

}  // namespace normd
