// A problem that is ready to run on one device, for callers that leave CUDA's set-up to us. The C
// library and the Python module are both built on it.

#ifndef KERNELS_C_DEVICE_PLAN_H_
#define KERNELS_C_DEVICE_PLAN_H_

#include <atomic>
#include <optional>
#include <string>

#include "normd/kernels/cuda.h"

namespace normd::internal {

// Any other device is the number of a GPU.
inline constexpr int kCpu = -1;

class DevicePlan {
 public:
  // Fails with kUnavailable if the GPU cannot be used.
  static absl::StatusOr<DevicePlan> Create(const ProblemSpec& spec, int device, bool shared_gpu);

  const Problem& problem() const { return problem_; }
  int device() const { return device_; }
  size_t workspace_bytes() const { return workspace_bytes_; }
  const std::string& description() const { return description_; }

  bool running_in_place() const { return running_in_place_; }

  // Gives the same plan for another momentum, at far less cost than Create.
  absl::StatusOr<DevicePlan> WithMomentum(double momentum) const;

  // The GPU need not be the current one. `stream` is for a GPU. `threads` and `stop` are for the
  // CPU, as in cpu::RunUnlessStopped. There, a length that is out of range is refused.
  absl::Status Run(Buffers buffers, void* workspace, void* stream, int threads,
                   const std::atomic<bool>& stop = false) const;

 private:
  DevicePlan(Problem problem, int device) : problem_(std::move(problem)), device_(device) {}

  Problem problem_;
  int device_;
  bool running_in_place_ = false;
  std::optional<cuda::Plan> gpu_;
  size_t workspace_bytes_ = 0;
  std::string description_ = "cpu";
};

}  // namespace normd::internal

#endif  // KERNELS_C_DEVICE_PLAN_H_
