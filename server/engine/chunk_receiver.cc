#include "server/engine/chunk_receiver.h"

#include <algorithm>

#include "normd/kernels/status.h"
#include "server/engine/executor.h"

namespace normd::engine {

ChunkReceiver::ChunkReceiver(JobPtr job, Storage& storage,
                             std::function<void(const absl::Status&)> then)
    : job_(std::move(job)), storage_(storage), then_(std::move(then)) {
  for (const Operand operand : InputOperands()) {
    if (!job_->ArrivesInChunks(operand)) continue;
    inputs_[operand] = {job_->ChunkedInput(operand),
                        !job_->request().spec.inputs[operand]->strides.empty()};
  }
}

// A job with bytes missing would read whatever the memory held before.
ChunkReceiver::~ChunkReceiver() {
  for (const auto& [operand, input] : inputs_) {
    if (input.received == input.memory.bytes) continue;
    failure_.Update(Invalid("the chunks of ", Name(operand), " hold ", input.received,
                            " bytes; its shape needs ", input.memory.bytes));
  }
  then_(failure_);
}

size_t ChunkReceiver::bytes() const {
  size_t total = 0;
  const MutexLock lock(mutex_);
  for (const auto& [operand, input] : inputs_) total += input.memory.bytes;
  return total;
}

bool ChunkReceiver::has_strides() const {
  const MutexLock lock(mutex_);
  return std::ranges::any_of(inputs_, [](const auto& one) { return one.second.strided; });
}

void ChunkReceiver::Fail(const absl::Status& cause) {
  const MutexLock lock(mutex_);
  failure_.Update(cause);
}

absl::StatusOr<device::Mirror> ChunkReceiver::Claim(Operand operand, int64_t offset, size_t bytes) {
  const auto refuse = [&](const auto&... cause) {
    return Invalid("the chunk of ", Name(operand), " with ", bytes, " bytes at offset ", offset,
                   cause...);
  };
  const MutexLock lock(mutex_);
  NORMD_RETURN_IF_ERROR(failure_);
  const auto found = inputs_.find(operand);
  if (found == inputs_.end())
    return refuse(" is for a tensor that the request lacks, or sends in another way");
  Input& input = found->second;
  const size_t size = input.memory.bytes;
  const auto begin = static_cast<size_t>(offset);
  // With strides, a payload may go on past its last element.
  if (offset < 0 || (begin + bytes > size && !input.strided))
    return refuse(" lies outside the tensor's ", size, " bytes");
  const size_t end = std::min(begin + bytes, size);
  if (end < size && bytes < kLeastChunkBytes)
    return refuse(" is too short; expected ", kLeastChunkBytes, " bytes, or the tensor's end");
  if (begin >= end) return device::Mirror();
  const auto next = input.ranges.lower_bound(end);
  if (next != input.ranges.begin() && std::prev(next)->second > begin)
    return refuse(" overlaps the chunk at offset ", std::prev(next)->first);
  input.ranges.emplace_hint(next, begin, end);
  input.received += end - begin;
  return input.memory.Part(begin, end - begin);
}

absl::Status ChunkReceiver::Write(Operand input, int64_t offset, const Payload& chunk) {
  NORMD_ASSIGN_OR_RETURN(const device::Mirror place, Claim(input, offset, Length(chunk)));
  if (place.bytes == 0) return absl::OkStatus();
  CopyPayload(chunk, place.host, place.bytes);
  if (place.device == place.host) return absl::OkStatus();
  storage_.CopyToDevice(job_->caller, job_->executor->device(), place,
                        [self = shared_from_this()](const absl::Status& status) {
                          if (!status.ok()) self->Fail(status);
                        });
  return absl::OkStatus();
}

}  // namespace normd::engine
