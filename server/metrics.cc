#include "server/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/exposer.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace normd {
namespace {

using prometheus::BuildGauge;
using prometheus::BuildHistogram;
using Buckets = prometheus::Histogram::BucketBoundaries;

Buckets LatencyBuckets() {
  return {1e-5,  2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01,
          0.025, 0.05,   0.1,  0.25, 0.5,    1,    2.5,  5,      10};
}

}  // namespace

Metrics::Metrics()
    : registry_(std::make_shared<prometheus::Registry>()),
      calls_(prometheus::BuildCounter()
                 .Name("normd_requests_total")
                 .Help("Calls that have ended.")
                 .Register(*registry_)),
      memory_used_(BuildGauge()
                       .Name("normd_memory_used_bytes")
                       .Help("Of a device's pool.")
                       .Register(*registry_)),
      memory_capacity_(BuildGauge()
                           .Name("normd_memory_capacity_bytes")
                           .Help("The size of a device's pool.")
                           .Register(*registry_)),
      queued_bytes_(BuildGauge()
                        .Name("normd_queued_bytes")
                        .Help("Input bytes of the calls that are waiting or running.")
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
  constexpr std::array<const char*, kNumStages> kNames = {"arrive", "decode", "queue",
                                                          "gather", "device", "encode"};
  for (size_t i = 0; i < kNames.size(); ++i)
    stages_[i] = &stages.Add({{"stage", kNames[i]}}, LatencyBuckets());
}

Metrics::~Metrics() = default;

absl::StatusOr<int> Metrics::Serve(const std::string& address) {
  try {
    // The HTTP server takes only numeric hosts.
    const std::string numeric =
        absl::StartsWith(address, "localhost:") ? "127.0.0.1" + address.substr(9) : address;
    exposer_ = std::make_unique<prometheus::Exposer>(numeric, 2);
    exposer_->RegisterCollectable(registry_);
    return exposer_->GetListeningPorts().at(0);
  } catch (const std::exception&) {
    return absl::UnavailableError(
        absl::StrCat("cannot serve metrics on ", address,
                     ": the port is busy, or the address is not this machine's"));
  }
}

void Metrics::CountCall(std::optional<Pass> pass, std::optional<Kind> kind, absl::StatusCode code) {
  const size_t method = pass ? static_cast<size_t>(*pass) + 1 : 0;
  auto& slot =
      counters_.at((method * kKinds + (kind ? static_cast<size_t>(*kind) + 1 : 0)) * kCodes +
                   static_cast<size_t>(code));
  if (slot == nullptr) {
    slot = &calls_.Add({{"method", pass ? Name(*pass) : "GetServerInfo"},
                        {"kind", kind ? Name(*kind) : "none"},
                        {"code", absl::StatusCodeToString(code)}});
  }
  slot.load()->Increment();
}

void Metrics::ObserveCall(engine::Duration duration) { call_duration_.Observe(Seconds(duration)); }

void Metrics::ObserveStage(Stage stage, engine::Duration duration) {
  stages_[stage]->Observe(Seconds(duration));
}

void Metrics::ObserveBatch(int size) { batch_size_.Observe(size); }

void Metrics::Sample(const engine::Engine& engine) {
  queued_bytes_.Set(static_cast<double>(engine.queued_bytes()));
  // A device that is listed twice has two pools of each sort under one name.
  std::map<prometheus::Labels, std::pair<size_t, size_t>> pools;
  for (const device::Device* device : engine.devices()) {
    for (const auto& pool : {device->host_pool, device->device_pool}) {
      if (pool == nullptr) continue;
      auto& [used, capacity] = pools[{{"device", device->name},
                                      {"pool", pool == device->host_pool ? "host" : "device"}}];
      used += pool->used();
      capacity += pool->capacity();
    }
  }
  for (const auto& [labels, bytes] : pools) {
    memory_used_.Add(labels).Set(static_cast<double>(bytes.first));
    memory_capacity_.Add(labels).Set(static_cast<double>(bytes.second));
  }
}

}  // namespace normd
