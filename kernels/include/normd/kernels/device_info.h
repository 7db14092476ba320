// The GPU planner's inputs are plain data, so that plans can be made and tested on a machine with
// no GPU.

#ifndef NORMD_KERNELS_DEVICE_INFO_H_
#define NORMD_KERNELS_DEVICE_INFO_H_

#include <cstdint>

namespace normd::cuda {

struct DeviceInfo {
  int multiprocessors = 0;
  int shared_bytes_per_multiprocessor = 0;
  int shared_bytes_per_block = 0;
  int threads_per_multiprocessor = 0;
  int64_t l2_bytes = 0;
  // This is 1 if the device, or the code built for it, has no clusters.
  int max_cluster_blocks = 1;
  bool cooperative_launch = false;
  // Whether a kernel may start while the one before it drains.
  bool dependent_launch = false;
  // The peak rate of the device's memory.
  int64_t memory_bytes_per_second = 0;
};

struct PlanOptions {
  // Set this if other streams or processes keep parts of the GPU busy, as collectives do in
  // training. The plan then has no launch that waits for the whole chip. Its results may round
  // differently from the default plan's.
  bool shared_gpu = false;
  // Set this if you will not pass the plan to LaunchTable. Even a tiny problem then takes a tuned
  // kernel, whose results may round differently.
  bool launched_alone = false;
};

// How the threads that share a statistic pool their sums.
enum class Tier : uint8_t {
  kBlock,    // Within one block.
  kCluster,  // Through distributed shared memory.
  kGrid,     // Through a grid-wide wait in a cooperative launch.
  kSplit,    // Between launches.
  kGeneral,  // Between launches, in float64, for any strides and types.
  kSmall,    // The general steps in one block, which a batch launches as one.
};

const char* Name(Tier tier);

}  // namespace normd::cuda

#endif  // NORMD_KERNELS_DEVICE_INFO_H_
