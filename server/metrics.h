#ifndef SERVER_METRICS_H_
#define SERVER_METRICS_H_

#include <array>
#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "server/engine/engine.h"

namespace prometheus {
class Counter;
class Exposer;
class Gauge;
class Histogram;
class Registry;
template <typename T>
class Family;
}  // namespace prometheus

namespace normd {

// What /metrics shows. No label holds a caller's text. Thread-safe.
class Metrics {
 public:
  enum Stage : uint8_t { kArrive, kDecode, kQueue, kGather, kDevice, kEncode, kNumStages };

  Metrics();
  ~Metrics();

  // Starts the HTTP endpoint, and returns its port.
  absl::StatusOr<int> Serve(const std::string& address);

  // No pass stands for GetServerInfo.
  void CountCall(std::optional<Pass> pass, std::optional<Kind> kind, absl::StatusCode code);
  void ObserveCall(engine::Duration duration);
  void ObserveStage(Stage stage, engine::Duration duration);
  void ObserveBatch(int size);
  // Brings the gauges up to date.
  void Sample(const engine::Engine& engine);

 private:
  static constexpr size_t kMethods = 5;
  static constexpr size_t kKinds = 7;
  static constexpr size_t kCodes = 17;

  const std::shared_ptr<prometheus::Registry> registry_;
  prometheus::Family<prometheus::Counter>& calls_;
  prometheus::Family<prometheus::Gauge>& memory_used_;
  prometheus::Family<prometheus::Gauge>& memory_capacity_;
  prometheus::Gauge& queued_bytes_;
  prometheus::Histogram& call_duration_;
  prometheus::Histogram& batch_size_;
  std::array<prometheus::Histogram*, kNumStages> stages_{};
  // Finding a series by its labels is slow, so each is found once.
  std::array<std::atomic<prometheus::Counter*>, kMethods * kKinds * kCodes> counters_{};
  std::unique_ptr<prometheus::Exposer> exposer_;
};

inline double Seconds(engine::Duration duration) {
  return std::chrono::duration<double>(duration).count();
}

}  // namespace normd

#endif  // SERVER_METRICS_H_
