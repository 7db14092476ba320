#ifndef SERVER_ENGINE_PLAN_CACHE_H_
#define SERVER_ENGINE_PLAN_CACHE_H_

#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "server/base/mutex.h"
#include "server/device/device.h"

namespace normd::engine {

// All that follows from a request's descriptor and shapes, on one device.
struct Plan {
  // One, or for synchronized batch norm several, with an exchange after each but the last.
  std::vector<Problem> phases;
  std::vector<std::unique_ptr<device::Kernel>> kernels;
  size_t workspace_bytes = 0;
};

// Remembers plans: callers repeat their shapes, and planning can take longer
// than the kernel. Thread-safe.
class PlanCache {
 public:
  explicit PlanCache(const device::Device& device) : device_(device) {}

  // Fails with kInvalidArgument, naming the field.
  absl::StatusOr<std::shared_ptr<const Plan>> Find(const ProblemSpec& spec, bool synchronized);

 private:
  const device::Device& device_;
  Mutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<const Plan>> plans_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace normd::engine

#endif  // SERVER_ENGINE_PLAN_CACHE_H_
