#include "kernels/c/device_plan.h"

#include <map>
#include <mutex>

#include "kernels/op/operands.h"
#include "normd/kernels/cpu.h"
#include "normd/kernels/status.h"

#ifdef NORMD_CUDA_ENABLED
#include "kernels/c/device_guard.h"
#endif

namespace normd::internal {
namespace {

#ifdef NORMD_CUDA_ENABLED
absl::StatusOr<cuda::DeviceInfo> InitializeOnce(int device) {
  static auto& mutex = *new std::mutex();
  static auto& known = *new std::map<int, cuda::DeviceInfo>();
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(device); found != known.end()) return found->second;
  const absl::StatusOr<cuda::DeviceInfo> info = OnDevice(device, [] {
    // A caller's first use may come while it captures a graph.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    auto result = cuda::Initialize();
    cudaThreadExchangeStreamCaptureMode(&mode);
    return result;
  });
  if (!info.ok()) {
    return absl::UnavailableError(
        absl::StrCat("cannot use cuda:", device, ": ", info.status().message()));
  }
  return known[device] = *info;
}
#endif

// An output that shares memory with another operand would give wrong numbers with no sign of it.
// Tensors with gaps may interleave, so only those with none can be checked.
absl::Status CheckOverlaps(const Problem& problem, const Buffers& buffers) {
  struct Range {
    Operand operand;
    uintptr_t begin, end;
  };
  absl::InlinedVector<Range, kNumOperands> ranges;
  for (const Operand operand : AllOperands()) {
    if (!problem.has(operand) || !kElementwiseSet.has(operand)) continue;
    const TensorSpec& spec = problem.spec(operand);
    const auto begin = reinterpret_cast<uintptr_t>(buffers[operand]);
    const int64_t bytes = spec.Elements() * SizeOf(spec.dtype);
    const bool packed = spec.strides.empty() || spec.Bytes() == bytes;
    ranges.push_back({operand, begin, begin + (packed ? bytes : std::min<int64_t>(bytes, 1))});
  }
  for (const Range& output : ranges) {
    for (const Range& other : ranges) {
      if (IsInput(output.operand) || &other == &output) continue;
      if (output.begin < other.end && other.begin < output.end) {
        return Invalid(Name(output.operand), " overlaps ", Name(other.operand),
                       "; expected each output to have memory of its own");
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<DevicePlan> DevicePlan::Create(const ProblemSpec& spec, int device,
                                              [[maybe_unused]] bool shared_gpu) {
  NORMD_ASSIGN_OR_RETURN(Problem problem, Problem::Create(spec));
  DevicePlan plan(std::move(problem), device);
  plan.running_in_place_ = spec.running_in_place;
  if (device == kCpu) {
    plan.workspace_bytes_ = cpu::WorkspaceBytes(plan.problem_);
    return plan;
  }
#ifdef NORMD_CUDA_ENABLED
  NORMD_ASSIGN_OR_RETURN(const cuda::DeviceInfo info, InitializeOnce(device));
  NORMD_ASSIGN_OR_RETURN(plan.gpu_,
                         cuda::Plan::Create(plan.problem_, info, std::nullopt,
                                            {.shared_gpu = shared_gpu, .launched_alone = true}));
  plan.workspace_bytes_ = plan.gpu_->workspace_bytes();
  plan.description_ = plan.gpu_->Describe();
  return plan;
#else
  return absl::UnavailableError(absl::StrCat(
      "cannot use cuda:", device, ": these kernels were built without CUDA, for the CPU alone"));
#endif
}

absl::StatusOr<DevicePlan> DevicePlan::WithMomentum(double momentum) const {
  if (!(momentum >= 0 && momentum <= 1))
    return Invalid("norm.momentum is ", momentum, "; expected 0 to 1");
  DevicePlan changed = *this;
  changed.problem_ = problem_.WithMomentum(momentum);
#ifdef NORMD_CUDA_ENABLED
  if (gpu_) changed.gpu_ = gpu_->WithMomentum(momentum);
#endif
  return changed;
}

absl::Status DevicePlan::Run(Buffers buffers, void* workspace, [[maybe_unused]] void* stream,
                             int threads, const std::atomic<bool>& stop) const {
  if (running_in_place_) {
    buffers.Set(kRunningMeanOut, buffers[kRunningMean]);
    buffers.Set(kRunningVarianceOut, buffers[kRunningVariance]);
  }
  NORMD_RETURN_IF_ERROR(problem_.CheckBuffers(buffers));
  NORMD_RETURN_IF_ERROR(CheckOverlaps(problem_, buffers));
#ifdef NORMD_CUDA_ENABLED
  if (gpu_) {
    return OnDevice(device_, [&] {
      return gpu_->Launch(buffers, workspace, static_cast<cuda::Stream>(stream));
    });
  }
#endif
  NORMD_RETURN_IF_ERROR(problem_.CheckValues(buffers));
  return cpu::RunUnlessStopped(problem_, buffers, workspace, threads, stop);
}

}  // namespace normd::internal
