#ifndef SERVER_ENGINE_PLAN_CACHE_H_
#define SERVER_ENGINE_PLAN_CACHE_H_

#include <atomic>
#include <list>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "server/base/clock.h"
#include "server/base/mutex.h"
#include "server/device/device.h"

namespace normd::engine {

// All that follows from a request's descriptor and shapes, on one device.
struct Plan {
  // One, or for a synchronized norm several, with an exchange after each but the last.
  std::vector<Problem> phases;
  std::vector<std::unique_ptr<device::Kernel>> kernels;
  size_t workspace_bytes = 0;
  double momentum = 0;
  // The least that a large call with this plan has lately taken on a stream. 0 before the first.
  std::shared_ptr<std::atomic<Duration>> run_time = std::make_shared<std::atomic<Duration>>();
};

using PlanPtr = std::shared_ptr<const Plan>;

// Remembers the plans that were used most recently: callers repeat their shapes, and planning can
// take longer than the kernel. Thread-safe.
class PlanCache {
 public:
  // These take about 15 MiB.
  static constexpr size_t kMostPlans = 1024;

  explicit PlanCache(const device::Device& device) : device_(device) {}

  // The momentum is left out, because some callers change it at every step.
  static std::string KeyOf(const ProblemSpec& spec, bool synchronized);

  // Null if the plan has yet to be made.
  PlanPtr Find(const std::string& key, double momentum);
  // Fails with kInvalidArgument, naming the field.
  absl::StatusOr<PlanPtr> FindOrMake(const ProblemSpec& spec, bool synchronized);

 private:
  using Recent = std::list<std::pair<std::string, PlanPtr>>;

  const device::Device& device_;
  Mutex mutex_;
  Recent recent_ ABSL_GUARDED_BY(mutex_);  // The most recently used comes first.
  std::unordered_map<std::string_view, Recent::iterator> by_key_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace normd::engine

#endif  // SERVER_ENGINE_PLAN_CACHE_H_
