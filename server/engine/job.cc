#include "server/engine/job.h"

#include <algorithm>
#include <cstring>

#include "normd/kernels/shards.h"
#include "normd/kernels/status.h"

namespace normd::engine {
namespace {

size_t Length(const Payload& payload) {
  size_t bytes = 0;
  for (const std::string_view piece : payload) bytes += piece.size();
  return bytes;
}

// The shard pass over the same inputs as `spec`.
ProblemSpec ShardPass(const ProblemSpec& spec, Pass pass) {
  ProblemSpec shard{.pass = pass, .norm = spec.norm};
  shard.inputs[kX] = spec.inputs[kX];
  if (pass == Pass::kGradientSums) {
    shard.inputs = spec.inputs;
    for (const Operand unused : {kRunningMean, kRunningVariance, kGlobalSums})
      shard.inputs[unused].reset();
  }
  return shard;
}

}  // namespace

absl::StatusOr<JobPtr> Job::Create(Request request) {
  JobPtr job(new Job(std::move(request)));
  NORMD_RETURN_IF_ERROR(job->AddPhases());
  NORMD_RETURN_IF_ERROR(job->CheckPayloads());
  job->LayOut();
  return job;
}

absl::Status Job::AddPhases() {
  const auto add = [&](const ProblemSpec& spec) -> absl::Status {
    NORMD_ASSIGN_OR_RETURN(Problem problem, Problem::Create(spec));
    phases_.push_back(std::move(problem));
    return absl::OkStatus();
  };
  if (!request_.sync) return add(request_.spec);

  ProblemSpec spec = request_.spec;
  if (spec.inputs[kGlobalMoments] || spec.inputs[kGlobalSums]) {
    return Invalid(
        "sync was sent beside moments or gradient_sums; expected one way to synchronize");
  }
  NORMD_ASSIGN_OR_RETURN(const Problem moments, Problem::Create(ShardPass(spec, Pass::kMoments)));
  const TensorSpec& shard = moments.spec(kShardOut);
  if (!spec.inputs[kSavedMean]) {
    phases_.push_back(moments);
    spec.inputs[kGlobalMoments] = shard;
  }
  if (spec.pass == Pass::kBackward) {
    NORMD_RETURN_IF_ERROR(add(ShardPass(spec, Pass::kGradientSums)));
    spec.inputs[kGlobalSums] = shard;
  }
  return add(spec);
}

absl::Status Job::CheckPayloads() {
  for (int i = 0; i < kNumInputs; ++i) {
    const std::optional<TensorSpec>& input = request_.spec.inputs[i];
    if (!input) continue;
    const size_t bytes = Length(request_.payloads[i]);
    payload_bytes_ += bytes;
    if (static_cast<int64_t>(bytes) == input->Bytes()) continue;
    NORMD_RETURN_IF_ERROR(input->CheckPayload(absl::StrCat(Name(static_cast<Operand>(i)), ".data"),
                                              static_cast<int64_t>(bytes)));
  }
  return absl::OkStatus();
}

void Job::LayOut() {
  for (int i = 0; i < kNumOperands; ++i) {
    const auto operand = static_cast<Operand>(i);
    const auto user = std::find_if(phases_.begin(), phases_.end(),
                                   [&](const Problem& p) { return p.has(operand); });
    if (user == phases_.end()) continue;
    size_t& size = i < kNumInputs ? sizes_.in : sizes_.out;
    offsets_[i] = std::exchange(size, size + device::Pool::Padded(user->spec(operand).Bytes()));
  }
}

absl::Status Job::Plan(const device::Device& device) {
  for (const Problem& problem : phases_) {
    NORMD_ASSIGN_OR_RETURN(auto kernel, device.Plan(problem));
    sizes_.workspace = std::max(sizes_.workspace, device::Pool::Padded(kernel->workspace_bytes));
    kernels_.push_back(std::move(kernel));
  }
  return absl::OkStatus();
}

device::Mirror Job::Stage(device::Batch& batch) {
  device::Launch& launch =
      batch.launches.emplace_back(device::Launch{kernels_[phase_].get(), {}, place.workspace});
  for (int i = 0; i < kNumOperands; ++i) {
    const auto operand = static_cast<Operand>(i);
    if (!phase().has(operand)) continue;
    const TensorSpec& spec = phase().spec(operand);
    const device::Mirror bytes =
        (i < kNumInputs ? place.in : place.out).Part(offsets_[i], spec.Bytes());
    launch.buffers.Set(operand, bytes.device);
    if (i >= kNumInputs && spec.Bytes() != spec.Elements() * SizeOf(spec.dtype))
      batch.zeroed.push_back(bytes);
  }
  batch.out.push_back(in_last_phase()
                          ? place.out
                          : place.out.Part(offsets_[kShardOut], phase().spec(kShardOut).Bytes()));
  if (phase_ > 0) return exchanged_;

  for (int i = 0; i < kNumInputs; ++i) {
    const std::optional<TensorSpec>& input = request_.spec.inputs[i];
    if (!input) continue;
    // With strides, a payload may go on past its last element.
    char* to = place.in.host + offsets_[i];
    size_t room = input->Bytes();
    for (const std::string_view piece : request_.payloads[i]) {
      const size_t copied = piece.copy(to, room);
      to += copied;
      room -= copied;
    }
  }
  request_.lease.reset();
  return place.in;
}

absl::Span<const Partial> Job::Shard() const {
  return {reinterpret_cast<const Partial*>(place.out.host + offsets_[kShardOut]),
          static_cast<size_t>(phase().spec(kShardOut).shape[0])};
}

void Job::Advance(absl::Span<const Partial> merged) {
  const Operand into = phase().pass() == Pass::kMoments ? kGlobalMoments : kGlobalSums;
  exchanged_ = place.in.Part(offsets_[into], merged.size() * sizeof(Partial));
  std::copy(merged.begin(), merged.end(), reinterpret_cast<Partial*>(exchanged_.host));
  ++phase_;
}

Reply Job::MakeReply(const char* out, std::shared_ptr<const void> lease) const {
  Reply reply{.lease = std::move(lease), .timing = timing};
  for (int i = kNumInputs; i < kNumOperands; ++i) {
    const auto operand = static_cast<Operand>(i);
    if (problem().has(operand))
      reply.outputs.push_back({operand, problem().spec(operand), out + offsets_[i]});
  }
  return reply;
}

}  // namespace normd::engine
