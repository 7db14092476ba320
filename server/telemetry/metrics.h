#ifndef SERVER_TELEMETRY_METRICS_H_
#define SERVER_TELEMETRY_METRICS_H_

#include <array>
#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "normd/kernels/types.h"
#include "server/base/clock.h"
#include "server/base/mutex.h"

namespace prometheus {
class Collectable;
class Counter;
class Exposer;
class Histogram;
class Registry;
template <typename T>
class Family;
}  // namespace prometheus

namespace normd {

// What /metrics shows. No label holds a caller's text. Thread-safe.
class Metrics {
 public:
  // Arrive, decode, queue, gather, device and encode.
  using Stages = std::array<Duration, 6>;

  // The counts of one RPC.
  class Method {
   public:
    Method(std::string name, prometheus::Family<prometheus::Counter>& family)
        : name_(std::move(name)), family_(family) {}

    const std::string& name() const { return name_; }
    void Count(std::optional<Kind> kind, absl::StatusCode code);

   private:
    static constexpr size_t kKinds = 7;
    static constexpr size_t kCodes = 17;

    const std::string name_;
    prometheus::Family<prometheus::Counter>& family_;
    // Finding a series by its labels is slow, so each is found once.
    std::array<std::atomic<prometheus::Counter*>, kKinds * kCodes> counters_{};
  };

  // A value that is read at each scrape. Those with the same name and labels add up.
  struct Gauge {
    const char* name;
    const char* help;
    double value;
    std::map<std::string, std::string> labels;
  };
  using Sampler = std::function<std::vector<Gauge>()>;

  Metrics();
  ~Metrics();

  // Starts the HTTP endpoint, and returns its port.
  absl::StatusOr<int> Serve(const std::string& address, Sampler sampler);
  // After this, the sampler is not called again.
  void StopSampling();

  Method& ForMethod(const std::string& name);
  void CountAborted();
  void ObserveCall(Duration duration);
  void ObserveStages(const Stages& stages);
  // The part of arriving that is spent waiting to be read.
  void ObserveSlotWait(Duration duration);
  void ObserveBatch(int size);

 private:
  class Gauges;

  const std::shared_ptr<prometheus::Registry> registry_;
  prometheus::Family<prometheus::Counter>& calls_;
  prometheus::Counter& aborted_;
  prometheus::Histogram& call_duration_;
  prometheus::Histogram& batch_size_;
  std::array<prometheus::Histogram*, std::tuple_size_v<Stages>> stages_{};
  prometheus::Histogram* slot_wait_ = nullptr;
  Mutex mutex_;
  std::map<std::string, Method> methods_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Gauges> gauges_;
  std::unique_ptr<prometheus::Exposer> exposer_;
};

}  // namespace normd

#endif  // SERVER_TELEMETRY_METRICS_H_
