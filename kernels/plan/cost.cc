#include "kernels/plan/cost.h"

#include <algorithm>
#include <cmath>

namespace normd::internal {

double Cost(const Task& task, const Tiling& t, const cuda::DeviceInfo& device) {
  const double bytes = static_cast<double>(task.form.elements()) * task.element_bytes();
  const double blocks = static_cast<double>(t.blocks());
  const double kept = t.walk == Walk::kRows ? 1 : t.tier == cuda::Tier::kSplit ? 0 : 1.0 * t.slots / t.steps;
  const double traffic = bytes * (t.streams * (task.reduces && task.applies ? 2 - kept : 1) + 1);
  const double busy = std::min(1.0, blocks * t.threads / (device.multiprocessors * 256.0));
  const double waves = std::ceil(blocks / (device.multiprocessors * t.resident));
  const double narrow = t.walk == Walk::kInterleaved && t.lanes < 4 ? 1.2 : 1;
  const double split = t.tier == cuda::Tier::kSplit && task.reduces ? 5 : 0;
  return traffic / 2.9e6 / busy * narrow + waves * 1.5 / t.resident + static_cast<int>(t.tier) + split;
}

}  // namespace normd::internal
