#include "server/base/cores.h"

#include <sched.h>

#include <algorithm>
#include <fstream>

namespace normd {
namespace {

namespace fs = std::filesystem;

// The first form is that of version 2 of control groups, and the second that of version 1.
std::optional<int> QuotaOf(const fs::path& group) {
  int64_t quota = 0;
  int64_t period = 0;
  const bool read = (std::ifstream(group / "cpu.max") >> quota >> period) ||
                    ((std::ifstream(group / "cpu.cfs_quota_us") >> quota) &&
                     (std::ifstream(group / "cpu.cfs_period_us") >> period));
  if (!read || quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>((quota + period - 1) / period);
}

}  // namespace

std::optional<int> CpuQuota(const fs::path& root) {
  std::optional<int> least;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, name; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, name);) {
    // The quota of every group above this one applies too.
    for (fs::path group = fs::path(name).relative_path();; group = group.parent_path()) {
      if (const auto quota = QuotaOf(root / "sys/fs/cgroup" / controllers / group))
        least = std::min(least.value_or(*quota), *quota);
      if (group.empty()) break;
    }
  }
  return least;
}

int UsableCores() {
  cpu_set_t set;
  const int cores = sched_getaffinity(0, sizeof(set), &set) == 0 ? CPU_COUNT(&set) : 1;
  return std::min(cores, CpuQuota().value_or(cores));
}

}  // namespace normd
