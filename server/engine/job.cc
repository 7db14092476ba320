#include "server/engine/job.h"

#include <algorithm>
#include <cstring>

#include "normd/kernels/status.h"

namespace normd::engine {

Job::Job(Request request, Done when_done)
    : request_(std::move(request)), done_(std::move(when_done)) {
  caller = request_.caller;
  for (const Payload& payload : request_.payloads) payload_bytes_ += Length(payload);
}

absl::Status Job::Resolve(Storage& storage) {
  NORMD_ASSIGN_OR_RETURN(attachments, Attachments::Resolve(request_, storage));
  return absl::OkStatus();
}

absl::Status Job::SetPlan(PlanPtr plan) {
  plan_ = std::move(plan);
  NORMD_RETURN_IF_ERROR(attachments.Check(request_.spec, problem()));
  NORMD_RETURN_IF_ERROR(CheckPayloads());
  LayOut();
  return absl::OkStatus();
}

void Job::End(absl::StatusOr<Reply> result) {
  request_.lease.reset();
  request_.on_room = nullptr;
  attachments = {};
  memory = {};
  queued = {};
  inflight = {};
  parked = {};
  std::exchange(done_, {})(std::move(result));
}

bool Job::ArrivesInChunks(Operand operand) const {
  return chunked_ && IsInput(operand) && request_.spec.inputs[operand] &&
         attachments.Find(operand) == nullptr && Length(request_.payloads[operand]) == 0;
}

device::Mirror Job::ChunkedInput(Operand operand) const {
  return Locate(operand, request_.spec.inputs[operand]->Bytes());
}

absl::Status Job::CheckPayloads() const {
  for (const Operand operand : InputOperands()) {
    const std::optional<TensorSpec>& input = request_.spec.inputs[operand];
    if (!input || attachments.Find(operand) != nullptr || ArrivesInChunks(operand)) continue;
    const size_t bytes = Length(request_.payloads[operand]);
    if (static_cast<int64_t>(bytes) == input->Bytes()) continue;
    NORMD_RETURN_IF_ERROR(
        input->CheckPayload(absl::StrCat(Name(operand), ".data"), static_cast<int64_t>(bytes)));
  }
  std::vector<std::vector<int64_t>> copies;
  Buffers values;
  for (const Operand operand : {kLengths, kGlobalMoments, kGlobalSums}) {
    const size_t bytes = Length(request_.payloads[operand]);
    if (bytes == 0) continue;
    int64_t* copy = copies.emplace_back(bytes / sizeof(int64_t)).data();
    CopyPayload(request_.payloads[operand], reinterpret_cast<char*>(copy), bytes);
    values.Set(operand, copy);
  }
  return problem().CheckValues(values);
}

void Job::LayOut() {
  const std::vector<Problem>& phases = plan_->phases;
  const auto add = [&](Operand operand, size_t bytes) {
    size_t& size = IsInput(operand) ? sizes_.in : sizes_.out;
    offsets_[operand] = std::exchange(size, size + device::Pool::Padded(bytes));
  };
  for (const Operand operand : AllOperands()) {
    const auto user = std::find_if(phases.begin(), phases.end(),
                                   [&](const Problem& p) { return p.has(operand); });
    if (user != phases.end() && attachments.Find(operand) == nullptr && !ArrivesInChunks(operand))
      add(operand, user->spec(operand).Bytes());
  }
  inline_ = sizes_;
  for (const Operand operand : InputOperands()) {
    if (ArrivesInChunks(operand)) add(operand, request_.spec.inputs[operand]->Bytes());
  }
  for (const Attachment& attachment : attachments.all()) {
    if (attachment.file) add(attachment.operand, attachment.bytes);
  }
  sizes_.workspace = plan_->workspace_bytes;
}

device::Mirror Job::Locate(Operand operand, size_t bytes) const {
  const Attachment* attachment = attachments.Find(operand);
  if (attachment != nullptr && !attachment->file) return {nullptr, attachment->memory.get(), bytes};
  device::Mirror mirror = (IsInput(operand) ? place.in : place.out).Part(offsets_[operand], bytes);
  if (attachment != nullptr && attachment->memory) mirror.host = attachment->memory.get();
  return mirror;
}

void Job::Gather() {
  for (const Operand operand : InputOperands()) {
    const std::optional<TensorSpec>& input = request_.spec.inputs[operand];
    if (!input) continue;
    // With strides, a payload may go on past its last element.
    CopyPayload(request_.payloads[operand], place.in.host + offsets_[operand], input->Bytes());
  }
  request_.lease.reset();
  for (const Attachment& in : attachments.all()) {
    if (in.file && !in.memory && IsInput(in.operand) && failure_.ok())
      failure_ = in.file->Read(in.offset, in.bytes, place.in.host + offsets_[in.operand]);
  }
}

void Job::Stage(device::Batch& batch, Route route) {
  if (phase_ == 0) {
    failure_ = attachments.OpenFiles(route == Route::kDirect);
    Gather();
  }
  // It would read whatever the memory held before.
  if (!failure_.ok()) return;
  device::Launch& launch = batch.launches.emplace_back(
      device::Launch{plan_->kernels[phase_].get(), {}, place.workspace, &failure_, &stop});
  for (const Operand operand : AllOperands()) {
    if (!phase().has(operand)) continue;
    const TensorSpec& spec = phase().spec(operand);
    const device::Mirror bytes = Locate(operand, spec.Bytes());
    launch.buffers.Set(operand, bytes.device);
    if (!IsInput(operand) && spec.Bytes() != spec.Elements() * SizeOf(spec.dtype))
      batch.zeroed.push_back(bytes);
  }
  if (route == Route::kBatched) return;

  batch.in.push_back(phase_ == 0 ? place.in.Part(0, inline_.in) : exchanged_);
  batch.out.push_back(in_last_phase() ? place.out.Part(0, inline_.out)
                                      : Locate(kShardOut, phase().spec(kShardOut).Bytes()));
  for (const Attachment& attachment : attachments.all()) {
    const bool input = IsInput(attachment.operand);
    if (attachment.file && (input ? phase_ == 0 : in_last_phase()))
      (input ? batch.in : batch.out).push_back(Locate(attachment.operand, attachment.bytes));
  }
}

absl::Status Job::Collect() {
  NORMD_RETURN_IF_ERROR(failure_);
  if (!in_last_phase()) return absl::OkStatus();
  for (const Attachment& attachment : attachments.all()) {
    if (!attachment.file) continue;
    NORMD_RETURN_IF_ERROR(attachment.file->CheckReaches(attachment.offset + attachment.bytes));
    if (attachment.memory || IsInput(attachment.operand)) continue;
    NORMD_RETURN_IF_ERROR(attachment.file->Write(attachment.offset, attachment.bytes,
                                                 place.out.host + offsets_[attachment.operand]));
  }
  return absl::OkStatus();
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
  Reply reply{.lease = std::move(lease),
              .timing = timing,
              .shard_extents = problem().shard_extents(),
              .plan = plan_};
  reply.outputs.reserve(5);
  for (const Operand operand : OutputOperands()) {
    if (!problem().has(operand)) continue;
    const bool attached = attachments.Find(operand) != nullptr;
    reply.outputs.push_back(
        {operand, problem().spec(operand), attached ? nullptr : out + offsets_[operand]});
  }
  return reply;
}

}  // namespace normd::engine
