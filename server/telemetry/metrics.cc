#include "server/telemetry/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/exposer.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace normd {
namespace {

using prometheus::BuildHistogram;
using Buckets = prometheus::Histogram::BucketBoundaries;

Buckets LatencyBuckets() {
  return {1e-5,  2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01,
          0.025, 0.05,   0.1,  0.25, 0.5,    1,    2.5,  5,      10};
}

}  // namespace

class Metrics::Gauges : public prometheus::Collectable {
 public:
  explicit Gauges(Sampler sampler) : sampler_(std::move(sampler)) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    prometheus::Registry registry;
    const MutexLock lock(mutex_);
    for (const Gauge& gauge : sampler_ ? sampler_() : std::vector<Gauge>()) {
      prometheus::BuildGauge()
          .Name(gauge.name)
          .Help(gauge.help)
          .Register(registry)
          .Add(gauge.labels)
          .Increment(gauge.value);
    }
    return registry.Collect();
  }

  void Stop() {
    const MutexLock lock(mutex_);
    sampler_ = nullptr;
  }

 private:
  mutable Mutex mutex_;
  Sampler sampler_ ABSL_GUARDED_BY(mutex_);
};

Metrics::Metrics()
    : registry_(std::make_shared<prometheus::Registry>()),
      calls_(prometheus::BuildCounter()
                 .Name("normd_requests_total")
                 .Help("Calls that have ended.")
                 .Register(*registry_)),
      aborted_(prometheus::BuildCounter()
                   .Name("normd_aborted_calls_total")
                   .Help("Calls that the server cut off, as for a reply that was not read.")
                   .Register(*registry_)
                   .Add({})),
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
  auto& stages = BuildHistogram()
                     .Name("normd_stage_duration_seconds")
                     .Help("What successful calls spent their time on.")
                     .Register(*registry_);
  slot_wait_ = &stages.Add({{"stage", "slot"}}, LatencyBuckets());
  constexpr std::array kNames = {"arrive", "decode", "queue", "gather", "device", "encode"};
  for (size_t i = 0; i < kNames.size(); ++i)
    stages_[i] = &stages.Add({{"stage", kNames[i]}}, LatencyBuckets());
}

Metrics::~Metrics() = default;

absl::StatusOr<int> Metrics::Serve(const std::string& address, Sampler sampler) {
  gauges_ = std::make_shared<Gauges>(std::move(sampler));
  try {
    // The HTTP server takes only numeric hosts.
    const std::string numeric =
        absl::StartsWith(address, "localhost:") ? "127.0.0.1" + address.substr(9) : address;
    exposer_ = std::make_unique<prometheus::Exposer>(numeric, 2);
    exposer_->RegisterCollectable(registry_);
    exposer_->RegisterCollectable(gauges_);
    return exposer_->GetListeningPorts().at(0);
  } catch (const std::exception&) {
    return absl::UnavailableError(
        absl::StrCat("cannot serve metrics on ", address,
                     ": the port is busy, or the address is not this machine's"));
  }
}

void Metrics::StopSampling() {
  if (gauges_) gauges_->Stop();
}

Metrics::Method& Metrics::ForMethod(const std::string& name) {
  const MutexLock lock(mutex_);
  return methods_.try_emplace(name, name, calls_).first->second;
}

void Metrics::Method::Count(std::optional<Kind> kind, absl::StatusCode code) {
  auto& slot = counters_.at((kind ? static_cast<size_t>(*kind) + 1 : 0) * kCodes +
                            static_cast<size_t>(code));
  if (slot == nullptr) {
    slot = &family_.Add({{"method", name_},
                         {"kind", kind ? Name(*kind) : "none"},
                         {"code", absl::StatusCodeToString(code)}});
  }
  slot.load()->Increment();
}

void Metrics::CountAborted() { aborted_.Increment(); }

void Metrics::ObserveCall(Duration duration) { call_duration_.Observe(Seconds(duration)); }

void Metrics::ObserveStages(const Stages& stages) {
  for (size_t i = 0; i < stages.size(); ++i) stages_[i]->Observe(Seconds(stages[i]));
}

void Metrics::ObserveSlotWait(Duration duration) { slot_wait_->Observe(Seconds(duration)); }

void Metrics::ObserveBatch(int size) { batch_size_.Observe(size); }

}  // namespace normd
