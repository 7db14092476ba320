#include "server/rpc/norm/chunked_call.h"

#include <algorithm>

#include "normd/kernels/status.h"
#include "server/base/quote.h"
#include "server/engine/chunk_receiver.h"

namespace normd::rpc {

void ChunkedCall::Start(const std::shared_ptr<const Call>& first,
                        const v1::ChunkedCallRequest& request) {
  // A request and its response have the same number in their messages.
  response_field_ = request.start_case();
  const auto self = shared_from_this();
  const auto decode = [&](Decoded& decoded) {
    decoded.request.on_room = [self](auto receiver) { self->OnRoom(std::move(receiver)); };
    absl::Status status = Decode(request, decoded);
    // gRPC holds this much for the stream while the call waits.
    decoded.request.leased_bytes += backend_.options.window_bytes;
    for (const engine::Binding& binding : decoded.request.bindings) {
      if (std::holds_alternative<engine::Keep>(binding.place)) kept_.insert(binding.operand);
    }
    return status;
  };
  submitter_.Submit(first, first->method(), first->started(), first->deadline(), decode,
                    std::bind_front(&ChunkedCall::OnResult, self));
}

void ChunkedCall::OnRoom(std::shared_ptr<engine::ChunkReceiver> receiver) {
  {
    const MutexLock lock(mutex_);
    if (!failure_.ok()) return receiver->Fail(failure_);
    StartClock(receiver->bytes(), backend_.gate.options().timeout, "--arrival-timeout");
    if (!receiver->has_strides()) input_bytes_ = receiver->bytes();
    receiver_ = std::move(receiver);
    stage_ = Stage::kReceiving;
  }
  Advance();
}

absl::Status ChunkedCall::Join() {
  FailIfLate();
  const MutexLock lock(mutex_);
  NORMD_RETURN_IF_ERROR(failure_);
  if (streams_ == kMostStreams) return Invalid("the call already has ", kMostStreams, " streams");
  ++streams_;
  ++open_inputs_;
  return absl::OkStatus();
}

absl::Status ChunkedCall::Store(const v1::ChunkedCallRequest& chunk, const engine::Payload& data) {
  const auto inputs = InputOperands();
  const auto input =
      std::ranges::find_if(inputs, [&](Operand one) { return chunk.tensor() == Name(one); });
  if (input == inputs.end())
    return Invalid("tensor is ", Quote(chunk.tensor()), "; expected the name of an input");
  last_chunk_ = Now();
  FailIfLate();
  std::shared_ptr<engine::ChunkReceiver> receiver;
  {
    const MutexLock lock(mutex_);
    NORMD_RETURN_IF_ERROR(failure_);
    receiver = receiver_;
  }
  if (!receiver) return Invalid("a chunk came after all of the call's streams had been closed");
  absl::Status status = receiver->Write(*input, chunk.offset(), data);
  if (!status.ok()) receiver->Fail(status);
  return status;
}

// Here and below, the receiver is dropped only after the lock, because that may end the call.
void ChunkedCall::CloseInput() {
  std::shared_ptr<engine::ChunkReceiver> receiver;
  const MutexLock lock(mutex_);
  if (--open_inputs_ > 0 || !receiver_) return;
  receiver.swap(receiver_);
  limit_ = Time::max();
}

void ChunkedCall::Fail(const absl::Status& cause) {
  std::shared_ptr<engine::ChunkReceiver> receiver;
  {
    const MutexLock lock(mutex_);
    if (!failure_.ok() || stage_ == Stage::kOver) return;
    failure_ = cause;
    receiver.swap(receiver_);
  }
  if (receiver) {
    std::exchange(receiver, nullptr)->Fail(cause);
  } else {
    submitter_.Cancel();
  }
  Advance();
}

void ChunkedCall::OnResult(std::optional<Kind> kind, absl::StatusOr<Encoded> result) {
  {
    const MutexLock lock(mutex_);
    kind_ = kind;
    stage_ = Stage::kSending;
    failure_.Update(result.status());
    if (result.ok()) reply_ = *std::move(result);
    size_t bytes = 0;
    for (const engine::Output& output : reply_.outputs) {
      // The response itself holds a rank's moments or sums.
      if (output.data == nullptr || output.operand == kShardOut || output.spec.Bytes() == 0)
        continue;
      bytes +=
          unsent_.emplace_back(output.operand, std::string_view(output.data, output.spec.Bytes()))
              .second.size();
    }
    StartClock(bytes, backend_.options.reply_timeout, "--reply-timeout");
  }
  Advance();
}

grpc::ByteBuffer ChunkedCall::response() const {
  grpc::Slice whole;
  const MutexLock lock(mutex_);
  std::ignore = reply_.message.DumpToSingleSlice(&whole);
  return wire::Serialize(v1::ChunkedCallResponse(), response_field_, {whole});
}

std::optional<grpc::ByteBuffer> ChunkedCall::NextChunk() {
  FailIfLate();
  const MutexLock lock(mutex_);
  if (unsent_.empty()) return std::nullopt;
  const auto [operand, bytes] = unsent_.front();
  const std::string_view data = bytes.substr(offset_, engine::Storage::kChunkBytes);
  v1::ChunkedCallResponse chunk;
  chunk.set_tensor(Name(operand));
  chunk.set_offset(static_cast<int64_t>(offset_));
  offset_ += data.size();
  if (offset_ == bytes.size()) {
    unsent_.pop_front();
    offset_ = 0;
  }
  ++writing_;
  return wire::Serialize(chunk, v1::ChunkedCallResponse::kDataFieldNumber,
                         {wire::Lend(data, reply_.lease)});
}

void ChunkedCall::ChunkWritten() {
  last_chunk_ = Now();
  {
    const MutexLock lock(mutex_);
    --writing_;
  }
  Advance();
}

void ChunkedCall::StartClock(size_t bytes, Duration for_one_message, const char* flag) {
  const size_t messages = bytes / backend_.engine.options().max_message_bytes + 1;
  limit_ =
      Now() + FromSeconds(std::min(Seconds(for_one_message) * static_cast<double>(messages), 1e6));
  limit_flag_ = flag;
}

// Each message has its own time limit too, so a check between messages is enough.
void ChunkedCall::FailIfLate() {
  const char* flag = nullptr;
  {
    const MutexLock lock(mutex_);
    if (Now() < limit_) return;
    flag = limit_flag_;
  }
  Fail(absl::DeadlineExceededError(
      absl::StrCat("the call's chunks took longer than ", flag, " allows")));
}

void ChunkedCall::Await(Stage stage, std::function<void()> then) {
  {
    const MutexLock lock(mutex_);
    waiting_.emplace_back(stage, std::move(then));
  }
  Advance();
}

void ChunkedCall::Advance() {
  std::vector<std::function<void()>> ready;
  std::shared_ptr<const void> lease;
  std::vector<engine::Output> undelivered;
  {
    const MutexLock lock(mutex_);
    if (stage_ == Stage::kSending && (!failure_.ok() || (unsent_.empty() && writing_ == 0))) {
      stage_ = Stage::kOver;
      unsent_.clear();
      lease.swap(reply_.lease);
      if (!failure_.ok()) undelivered.swap(reply_.outputs);
    }
    std::erase_if(waiting_, [&, reached = stage_](const auto& waiter) {
      return waiter.first <= reached && ready.emplace_back(waiter.second);
    });
  }
  lease.reset();
  // Nobody would delete the new handles of a call that has failed.
  for (const engine::Output& output : undelivered) {
    if (kept_.contains(output.operand))
      backend_.engine.storage().residents().Delete(identity_, output.handle).IgnoreError();
  }
  for (const auto& then : ready) then();
}

absl::Status ChunkedCall::status() const {
  const MutexLock lock(mutex_);
  return failure_;
}

std::optional<Kind> ChunkedCall::kind() const {
  const MutexLock lock(mutex_);
  return kind_;
}

void ChunkedCalls::Add(const std::shared_ptr<ChunkedCall>& call) {
  const MutexLock lock(mutex_);
  calls_[call->id()] = call;
}

void ChunkedCalls::Remove(const ChunkedCall& call) {
  const MutexLock lock(mutex_);
  calls_.erase(call.id());
}

absl::StatusOr<std::shared_ptr<ChunkedCall>> ChunkedCalls::Find(const std::string& identity,
                                                                const std::string& id) const {
  const MutexLock lock(mutex_);
  const auto found = calls_.find(id);
  if (found != calls_.end() && found->second->identity() == identity) return found->second;
  return absl::NotFoundError(
      "join names no call here: it has ended, or belongs to another caller or server");
}

}  // namespace normd::rpc
