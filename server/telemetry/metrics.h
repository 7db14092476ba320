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
class Counter;
class Histogram;
class Registry;
class Summary;
template <typename T>
class Family;
}  // namespace prometheus

namespace normd {

// What /metrics shows. The only label that is not one of ours is the identity, which the operator
// issues. Thread-safe.
class Metrics {
 public:
  // Arrive, decode, queue, gather, device and encode.
  using Stages = std::array<Duration, 6>;

  // Identities past this many share one label.
  static constexpr size_t kMostIdentities = 100;

  // The series of one RPC.
  class Method {
   public:
    Method(std::string name, Metrics& metrics) : name_(std::move(name)), metrics_(metrics) {}

    const std::string& name() const { return name_; }
    void Count(std::optional<Kind> kind, absl::StatusCode code);
    // For a call that has succeeded, whose x has this many bytes.
    void Observe(Kind kind, int64_t bytes, Duration duration);

   private:
    static constexpr size_t kKinds = 7;
    static constexpr size_t kCodes = 17;
    static constexpr size_t kSizes = 4;

    const std::string name_;
    Metrics& metrics_;
    // Finding a series by its labels is slow, so each is found once.
    std::array<std::atomic<prometheus::Counter*>, kKinds * kCodes> counters_{};
    std::array<std::atomic<prometheus::Histogram*>, kKinds * kSizes> durations_{};
  };

  // The series of one identity.
  class Identity {
   public:
    Identity(std::string label, prometheus::Registry& registry);

    const std::string& label() const { return label_; }
    void CountCall(absl::StatusCode code);
    void CountReceived(size_t bytes);
    void CountSent(size_t bytes);
    void CountDeviceTime(Duration time);

   private:
    const std::string label_;
    prometheus::Counter& calls_;
    prometheus::Counter& refused_;
    prometheus::Counter& received_;
    prometheus::Counter& sent_;
    prometheus::Counter& device_seconds_;
  };

  // A value that is read at each scrape. Those with the same name and labels add up.
  // A name that ends in _total is shown as a counter.
  struct Gauge {
    const char* name;
    const char* help;
    double value;
    std::map<std::string, std::string> labels;
  };

  Metrics();
  ~Metrics();

  // The page, in Prometheus's text format.
  std::string Render(const std::vector<Gauge>& gauges);

  Method& ForMethod(const std::string& name);
  Identity& ForIdentity(const std::string& identity);
  void CountAborted();
  void ObserveCall(Duration duration);
  void ObserveStages(const Stages& stages);
  // The part of arriving that is spent waiting to be read.
  void ObserveSlotWait(Duration duration);
  // For a call that has failed.
  void ObserveQueueWait(Duration duration);
  void ObserveBatch(int size);

 private:
  const std::shared_ptr<prometheus::Registry> registry_;
  prometheus::Family<prometheus::Counter>& calls_;
  prometheus::Family<prometheus::Histogram>& durations_;
  prometheus::Counter& aborted_;
  prometheus::Histogram& call_duration_;
  prometheus::Histogram& batch_size_;
  std::array<prometheus::Histogram*, std::tuple_size_v<Stages>> stages_{};
  prometheus::Histogram* slot_wait_ = nullptr;
  prometheus::Summary* scrape_time_ = nullptr;
  Mutex mutex_;
  std::map<std::string, Method> methods_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Identity> identities_ ABSL_GUARDED_BY(mutex_);
  std::optional<Identity> others_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace normd

#endif  // SERVER_TELEMETRY_METRICS_H_
