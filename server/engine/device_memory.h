#ifndef SERVER_ENGINE_DEVICE_MEMORY_H_
#define SERVER_ENGINE_DEVICE_MEMORY_H_

#include <optional>
#include <vector>

#include "server/engine/job.h"

namespace normd::engine {

// Lays jobs out in one device's pools. Small jobs share a block that is set aside for their lane,
// and each large job gets blocks of its own.
class DeviceMemory {
 public:
  // `options` and `device` must outlive it.
  DeviceMemory(const device::Device& device, const Options& options);

  absl::Status SetAsideForSmallLanes();

  // Fills in the sizes by which the job is scheduled. Fails if the pools could never hold it.
  absl::Status Measure(Job& job) const;
  // Gives a large job all of its memory or none, so that two jobs never each hold half of what
  // they need. One thread at a time may call it.
  Room Reserve(Job& job);
  // Lays a batch out as [table][all inputs][all outputs][all workspaces], so that
  // it takes one copy each way.
  void Place(int lane, const std::vector<JobPtr>& jobs, device::Batch& batch) const;

  // Adds the bytes that each identity's large jobs and their replies hold.
  void AddHolders(AmountByIdentity& amounts) const;

 private:
  // On the CPU, the workspace follows the inputs.
  size_t HostInputBytes(const Job::Sizes& sizes) const;

  const device::Device& device_;
  const Options& options_;
  std::vector<Job::Memory> lanes_;
  Budget host_;
  std::optional<Budget> gpu_;
};

}  // namespace normd::engine

#endif  // SERVER_ENGINE_DEVICE_MEMORY_H_
