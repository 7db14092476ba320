#include "bench/kernels/rig.h"

#include <algorithm>

#include "bench/kernels/cases.h"
#include "kernels/general/formulas.h"
#include "tests/support/other_work.h"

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
  std::array<cudaEvent_t, 2> events{};

  Shared() {
    size_t total = 0;
    Must(cudaMemGetInfo(&bytes, &total));
    bytes = std::min(bytes / 4 * 3, size_t{24} << 30);
    memory = test::Allocate(bytes);
    Must(cudaDeviceSynchronize());
    Must(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    for (cudaEvent_t& event : events) Must(cudaEventCreate(&event));
  }
};

const Shared& GetShared() {
  static const auto* const shared = new Shared();
  return *shared;
}

cudaStream_t Stream() { return GetShared().stream; }

bool Fits(const char* start, size_t bytes) {
  return start + bytes <= GetShared().memory.get() + GetShared().bytes;
}

// The microseconds between the two shared events.
absl::StatusOr<double> Elapsed() {
  const auto [start, end] = GetShared().events;
  NORMD_CUDA(cudaEventSynchronize(end));
  float milliseconds = 0;
  NORMD_CUDA(cudaEventElapsedTime(&milliseconds, start, end));
  return milliseconds * 1e3;
}

// The median time of enqueue(i), for i up to `calls`, inside a replayed graph.
absl::StatusOr<double> TimeInGraph(const std::function<absl::Status(size_t)>& enqueue, size_t calls,
                                   int replays, double give_up) {
  cudaGraph_t captured = nullptr;
  absl::Status status;
  NORMD_CUDA(cudaStreamBeginCapture(Stream(), cudaStreamCaptureModeGlobal));
  for (size_t i = 0; i < calls && status.ok(); ++i) status = enqueue(i);
  status.Update(cuda::ToStatus(cudaStreamEndCapture(Stream(), &captured), "capture"));
  const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> graph(captured, cudaGraphDestroy);
  NORMD_RETURN_IF_ERROR(status);
  cudaGraphExec_t replay = nullptr;
  NORMD_CUDA(cudaGraphInstantiate(&replay, captured));
  const std::unique_ptr<CUgraphExec_st, decltype(&cudaGraphExecDestroy)> owner(
      replay, cudaGraphExecDestroy);
  std::vector<double> times;
  NORMD_CUDA(cudaGraphLaunch(replay, Stream()));
  while (std::ssize(times) < replays && (times.empty() || times[0] < give_up)) {
    NORMD_CUDA(cudaEventRecord(GetShared().events[0], Stream()));
    NORMD_CUDA(cudaGraphLaunch(replay, Stream()));
    NORMD_CUDA(cudaEventRecord(GetShared().events[1], Stream()));
    // Another replay keeps the device busy while the host reads the time.
    NORMD_CUDA(cudaGraphLaunch(replay, Stream()));
    NORMD_ASSIGN_OR_RETURN(const double time, Elapsed());
    times.push_back(time / static_cast<double>(calls));
  }
  NORMD_CUDA(cudaStreamSynchronize(Stream()));
  std::sort(times.begin(), times.end());
  return times[(times.size() - 1) / 2];
}

void EnqueueSpacer() {
  static auto* const cell = new test::DeviceMemory(test::Allocate(sizeof(float)));
  Increment(reinterpret_cast<float*>(cell->get()), Stream());
}

// The time of the kernel that runs before every call.
double SpacerTime() {
  static const double time = [] {
    EnqueueSpacer();
    const auto enqueue = [](size_t) {
      EnqueueSpacer();
      return absl::OkStatus();
    };
    return TimeInGraph(enqueue, 200, 9, 1e30).value();
  }();
  return time;
}

}  // namespace

Rig::Rig(const ProblemSpec& spec, Options options)
    : problem_(*Problem::Create(spec)), options_(options), workspace_(GetShared().memory.get()) {
  const int64_t input_bytes =
      problem_.elements() * SizeOf(problem_.spec(kX).dtype) * (problem_.has(kDy) ? 2 : 1);
  sets_.resize(options.quick
                   ? std::clamp<int64_t>(CeilDiv<int64_t>(120'000'000, input_bytes), 3, 60)
                   : std::clamp<int64_t>(CeilDiv<int64_t>(300'000'000, input_bytes), 3, 200));
  const auto take = [&](Operand operand) {
    const auto bytes = RoundUp<size_t>(problem_.spec(operand).Bytes(), 512);
    Must(Fits(workspace_, bytes) ? cudaSuccess : cudaErrorMemoryAllocation);
    return std::exchange(workspace_, workspace_ + bytes);
  };
  uint64_t seed = 0;
  for (const Operand operand : AllOperands()) {
    if (!problem_.has(operand)) continue;
    const bool positive =
        operand == kScale || operand == kRunningVariance || operand == kSavedInvVariance;
    for (Buffers& set : sets_) {
      // As in a model, the tensors change from call to call and the rest stays.
      const bool fresh =
          problem_.spec(operand).shape == problem_.spec(kX).shape || &set == sets_.data();
      set.Set(operand, fresh ? take(operand) : sets_[0][operand]);
      if (fresh && operand == kLengths) {
        Must(cudaMemcpyAsync(set[operand], DrawLengths(problem_).data(),
                             problem_.spec(operand).Bytes(), cudaMemcpyDefault, Stream()));
      } else if (fresh && IsInput(operand) && ShapeOf(operand) != OperandShape::kShard) {
        Fill(Array(set, operand), ++seed, positive ? 0.5F : -1.5F, 2, Stream());
      }
    }
    expected_.Set(operand, IsInput(operand) ? sets_.back()[operand] : take(operand));
  }
  if (problem_.has(kDy)) PrepareBackward(spec);
  for (const Operand shard : {kGlobalMoments, kGlobalSums}) {
    if (problem_.has(shard)) PrepareShard(spec, shard);
  }
  Must(Prepare(expected_, 0).ok() ? cudaSuccess : cudaErrorUnknown);
  RunGeneral(problem_, expected_, workspace_);
}

DeviceArray Rig::Array(const Buffers& buffers, Operand operand) const {
  const TensorSpec& spec = problem_.spec(operand);
  return {buffers[operand], spec.dtype, spec.Bytes() / SizeOf(spec.dtype)};
}

void Rig::RunGeneral(const Problem& problem, const Buffers& buffers, char* workspace) const {
  const cuda::Plan plan = *cuda::Plan::Create(problem, *test::Gpu(), cuda::Tier::kGeneral);
  Must(Fits(workspace, plan.workspace_bytes()) ? cudaSuccess : cudaErrorMemoryAllocation);
  Must(plan.Launch(buffers, workspace, Stream()).ok() ? cudaSuccess : cudaErrorLaunchFailure);
}

// Gives the checked set its true saved statistics, and a dy that is 0 near the activation's kink.
void Rig::PrepareBackward(const ProblemSpec& spec) const {
  ProblemSpec forward = spec;
  forward.pass = Pass::kForward;
  forward.norm.activation = Activation::kNone;
  forward.norm.output_dtype = DType::kFloat32;
  forward.output_strides = problem_.spec(kDy).EffectiveStrides();
  for (const Operand operand : {kDy, kDsum, kSavedMean, kSavedInvVariance, kGlobalSums})
    forward.inputs[operand].reset();
  if (!problem_.has(kSavedInvVariance)) forward.outputs = {kY};
  const DeviceArray z{workspace_, DType::kFloat32, Array(expected_, kDy).size};
  Buffers buffers = expected_;
  buffers.Set(kY, z.data)
      .Set(kSavedMeanOut, expected_[kSavedMean])
      .Set(kSavedInvVarianceOut, expected_[kSavedInvVariance]);
  RunGeneral(*Problem::Create(forward), buffers,
             workspace_ + RoundUp<size_t>(z.size * sizeof(float), 512));
  ZeroNearKink(z, Array(expected_, kDy), Stream());
}

// The checked set is the only rank.
void Rig::PrepareShard(ProblemSpec spec, Operand shard) const {
  spec.pass = shard == kGlobalMoments ? Pass::kMoments : Pass::kGradientSums;
  for (const Operand input : InputOperands()) {
    if (!Uses(spec.pass, input)) spec.inputs[input].reset();
  }
  RunGeneral(*Problem::Create(spec), Buffers(expected_).Set(kShardOut, expected_[shard]),
             workspace_);
}

// Fills a set's outputs with NaN, so that an element which is not written shows.
absl::Status Rig::Prepare(const Buffers& set, size_t workspace_bytes) const {
  if (!Fits(workspace_, workspace_bytes))
    return absl::ResourceExhaustedError("no room for the workspace");
  for (const Operand output : OutputOperands()) {
    if (problem_.has(output))
      NORMD_CUDA(cudaMemsetAsync(set[output], 0xff, problem_.spec(output).Bytes(), Stream()));
  }
  return absl::OkStatus();
}

absl::StatusOr<double> Rig::Time(const Call& call, size_t workspace_bytes, double give_up) const {
  NORMD_RETURN_IF_ERROR(Prepare(sets_.back(), workspace_bytes));
  const double spacer = options_.back_to_back ? 0 : SpacerTime();
  const auto enqueue = [&](size_t i) {
    if (!options_.back_to_back) EnqueueSpacer();
    return call(sets_[i % sets_.size()], workspace_, Stream());
  };
  // There are enough calls to hide the cost of starting a replay.
  const auto calls = RoundUp<size_t>(options_.quick ? 3 : 12, sets_.size());
  NORMD_ASSIGN_OR_RETURN(const double time,
                         TimeInGraph(enqueue, calls, options_.quick ? 2 : 9, give_up + spacer));
  return time - spacer;
}

absl::StatusOr<double> Rig::TimeCopy() const {
  // The copy has tensors of its own, since the problem's may differ in size or have gaps.
  const auto bytes = RoundUp<size_t>(problem_.elements() * SizeOf(problem_.spec(kX).dtype), 512);
  const size_t all_bytes = 3 * bytes * sets_.size();
  if (!Fits(workspace_, all_bytes)) return absl::ResourceExhaustedError("no room for the copy");
  Fill({workspace_, DType::kFloat32, static_cast<int64_t>(all_bytes / sizeof(float))}, 0, -1.5F, 2,
       Stream());
  return Time(
      [&](const Buffers& set, void* /*workspace*/, cudaStream_t stream) {
        char* own = workspace_ + 3 * bytes * (&set - sets_.data());
        Copy(own, problem_.has(kDy) ? own + bytes : nullptr, own + 2 * bytes,
             static_cast<int64_t>(bytes), stream);
        return absl::OkStatus();
      },
      0);
}

absl::StatusOr<double> Rig::TimeBesideAnother(const Call& call, size_t workspace_bytes) const {
  NORMD_RETURN_IF_ERROR(call(sets_[0], workspace_, Stream()));
  NORMD_RETURN_IF_ERROR(Prepare(sets_.back(), workspace_bytes));
  NORMD_CUDA(cudaStreamSynchronize(Stream()));
  const test::Occupier other(16, std::chrono::milliseconds(5));
  NORMD_CUDA(cudaEventRecord(GetShared().events[0], Stream()));
  NORMD_RETURN_IF_ERROR(call(sets_.back(), workspace_, Stream()));
  NORMD_CUDA(cudaEventRecord(GetShared().events[1], Stream()));
  return Elapsed();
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
