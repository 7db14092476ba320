#ifndef SERVER_BASE_CORES_H_
#define SERVER_BASE_CORES_H_

#include <filesystem>
#include <optional>

namespace normd {

// The CPU quota of this process's control group, in cores, rounded up. Tests give another `root`.
std::optional<int> CpuQuota(const std::filesystem::path& root = "/");

// The cores that this process may run on, or its quota if that is less.
int UsableCores();

}  // namespace normd

#endif  // SERVER_BASE_CORES_H_
