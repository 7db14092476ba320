#include "tests/bench/rig.h"

#include <algorithm>

#include "kernels/general/formulas.h"

namespace normd::bench {
namespace {

using internal::CeilDiv;
using internal::RoundUp;
using test::Must;

// One allocation and one stream serve every case.
struct Shared {
  size_t bytes = 0;
  test::DeviceMemory memory{nullptr, cudaFree};
  cudaStream_t stream = nullptr;

  Shared() {
    size_t total = 0;
    Must(cudaMemGetInfo(&bytes, &total));
    bytes = std::min(bytes / 4 * 3, size_t{24} << 30);
    memory = test::Allocate(bytes);
    Must(cudaStreamCreate(&stream));
  }
};

const Shared& GetShared() {
  static const auto* const shared = new Shared();
  return *shared;
}

cudaStream_t Stream() { return GetShared().stream; }

}  // namespace

Rig::Rig(const ProblemSpec& spec)
    : problem_(*Problem::Create(spec)), workspace_(GetShared().memory.get()) {
  const int64_t input_bytes = problem_.spec(kX).Bytes() * (problem_.has(kDy) ? 2 : 1);
  sets_.resize(std::clamp<int64_t>(CeilDiv<int64_t>(300'000'000, input_bytes), 3, 200));
  size_t used = 0;
  const auto take = [&](Operand operand) {
    const size_t offset =
        std::exchange(used, used + RoundUp<int64_t>(problem_.spec(operand).Bytes(), 512));
    Must(used <= GetShared().bytes ? cudaSuccess : cudaErrorMemoryAllocation);
    return workspace_ + offset;
  };
  uint64_t seed = 0;
  for (const Operand operand : AllOperands()) {
    if (!problem_.has(operand)) continue;
    // As in a model, the tensors change from call to call and the rest stays.
    const bool rotates = operand == kX || operand == kDy || operand == kY || operand == kDx;
    const bool positive =
        operand == kScale || operand == kRunningVariance || operand == kSavedInvVariance;
    for (Buffers& set : sets_) {
      const bool fresh = rotates || &set == sets_.data();
      set.Set(operand, fresh ? take(operand) : sets_[0][operand]);
      if (fresh && IsInput(operand))
        Fill(Array(set, operand), ++seed, positive ? 0.5F : -1.5F, 2, Stream());
    }
    expected_.Set(operand, IsInput(operand) ? sets_.back()[operand] : take(operand));
  }
  workspace_ += used;
  workspace_room_ = GetShared().bytes - used;
  if (spec.pass == Pass::kBackward) PrepareBackward(spec);
  RunGeneral(problem_, expected_);
}

DeviceArray Rig::Array(const Buffers& buffers, Operand operand) const {
  return {buffers[operand], problem_.spec(operand).dtype, problem_.spec(operand).Elements()};
}

void Rig::RunGeneral(const Problem& problem, const Buffers& buffers) const {
  const cuda::Plan plan = *cuda::Plan::Create(problem, *test::Gpu(), cuda::Tier::kGeneral);
  Must(plan.workspace_bytes() <= workspace_room_ ? cudaSuccess : cudaErrorMemoryAllocation);
  Must(plan.Launch(buffers, workspace_, Stream()).ok() ? cudaSuccess : cudaErrorLaunchFailure);
}

// Gives the checked set its true saved statistics.
void Rig::PrepareBackward(const ProblemSpec& spec) const {
  ProblemSpec forward = spec;
  forward.pass = Pass::kForward;
  forward.norm.activation = Activation::kNone;
  for (const Operand operand : {kDy, kSavedMean, kSavedInvVariance})
    forward.inputs[operand].reset();
  Buffers buffers = expected_;
  buffers.Set(kY, expected_[kDx]).Set(kSavedMeanOut, expected_[kSavedMean]);
  buffers.Set(kSavedInvVarianceOut, expected_[kSavedInvVariance]);
  RunGeneral(*Problem::Create(forward), buffers);
  ZeroNearKink(Array(expected_, kDx), Array(expected_, kDy), Stream());
}

absl::StatusOr<double> Rig::Time(const Call& call, size_t workspace_bytes, int replays,
                                 double give_up) const {
  if (workspace_bytes > workspace_room_)
    return absl::ResourceExhaustedError("no room for the workspace");
  for (const Operand output : OutputOperands()) {
    if (problem_.has(output))
      NORMD_CUDA(
          cudaMemsetAsync(sets_.back()[output], 0xff, problem_.spec(output).Bytes(), Stream()));
  }
  // Enough calls to hide the cost of starting a replay.
  const auto calls = RoundUp<size_t>(replays > 3 ? 12 : 6, sets_.size());
  cudaGraph_t graph = nullptr;
  absl::Status status;
  NORMD_CUDA(cudaStreamBeginCapture(Stream(), cudaStreamCaptureModeGlobal));
  for (size_t i = 0; i < calls && status.ok(); ++i)
    status = call(sets_[i % sets_.size()], workspace_, Stream());
  status.Update(cuda::ToStatus(cudaStreamEndCapture(Stream(), &graph), "capture"));
  NORMD_RETURN_IF_ERROR(status);
  cudaGraphExec_t replay = nullptr;
  NORMD_CUDA(cudaGraphInstantiate(&replay, graph));
  std::array<cudaEvent_t, 2> events{};
  for (cudaEvent_t& event : events) NORMD_CUDA(cudaEventCreate(&event));
  std::vector<double> times;
  NORMD_CUDA(cudaGraphLaunch(replay, Stream()));
  while (std::ssize(times) < replays && (times.empty() || times[0] < give_up)) {
    NORMD_CUDA(cudaEventRecord(events[0], Stream()));
    NORMD_CUDA(cudaGraphLaunch(replay, Stream()));
    NORMD_CUDA(cudaEventRecord(events[1], Stream()));
    // Another replay keeps the device busy while the host reads the time.
    if (replays > 3) NORMD_CUDA(cudaGraphLaunch(replay, Stream()));
    NORMD_CUDA(cudaEventSynchronize(events[1]));
    float milliseconds = 0;
    NORMD_CUDA(cudaEventElapsedTime(&milliseconds, events[0], events[1]));
    times.push_back(milliseconds * 1e3 / static_cast<double>(calls));
  }
  NORMD_CUDA(cudaStreamSynchronize(Stream()));
  for (cudaEvent_t event : events) NORMD_CUDA(cudaEventDestroy(event));
  NORMD_CUDA(cudaGraphExecDestroy(replay));
  NORMD_CUDA(cudaGraphDestroy(graph));
  std::sort(times.begin(), times.end());
  return times[(times.size() - 1) / 2];
}

absl::StatusOr<double> Rig::TimeCopy(int replays) const {
  return Time(
      [&](const Buffers& set, void*, cudaStream_t stream) {
        Copy(set[kX], set[kDy], set[problem_.form().out()], problem_.spec(kX).Bytes(), stream);
        return absl::OkStatus();
      },
      0, replays);
}

absl::Status Rig::Check() const {
  for (const Operand output : OutputOperands()) {
    if (!problem_.has(output)) continue;
    // The error bound scales dscale's allowance by the sum of dy too.
    const Operand also = output == kDscale && problem_.has(kDbias) ? kDbias : output;
    const int64_t wrong = CountWrong(Array(sets_.back(), output), Array(expected_, output),
                                     Array(expected_, also), 1e-5F, Stream());
    if (wrong > 0)
      return absl::InternalError(absl::StrCat(wrong, " elements of ", Name(output), " are wrong"));
  }
  return absl::OkStatus();
}

}  // namespace normd::bench
