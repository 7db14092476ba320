// One stream of a ChunkedCall. It has one step under way at a time: a read, a wait or a write.

#include "normd/kernels/status.h"
#include "server/rpc/gated_call.h"
#include "server/rpc/norm/chunked_call.h"
#include "server/rpc/norm/streaming_calls.h"

namespace normd::rpc {
namespace {

using Stage = ChunkedCall::Stage;

// A chunk's name, offset and framing take less than this.
constexpr size_t kEnvelopeBytes = 64;

absl::Status Cut() {
  return absl::CancelledError("a stream of the call was cancelled, or lost its connection");
}

class ChunkedStream : public GatedCall {
 public:
  ChunkedStream(const Setting& setting, std::shared_ptr<ChunkedCalls> calls)
      : GatedCall(setting), calls_(std::move(calls)) {}

 private:
  enum class Writing : uint8_t { kAccepted, kResponse, kChunk };

  void OnStart() override { ReadRequest(); }

  void OnMessage(const absl::Status& read) override {
    const bool opening = call_ == nullptr;
    const absl::Status status = read.ok() ? Contained([&] { return Take(); }) : read;
    LeaveGate();
    if (!status.ok()) return Stop(status);
    if (!opening) return ReadChunk(call_->input_bytes());
    When(Stage::kReceiving, &ChunkedStream::Accept);
  }

  absl::Status Take() {
    v1::ChunkedCallRequest request;
    NORMD_ASSIGN_OR_RETURN(const wire::Payloads payloads, wire::ParseChunk(message_, request));
    const bool starts = request.start_case() != v1::ChunkedCallRequest::START_NOT_SET;
    if (call_) {
      if (starts) return Invalid("a later message has a request or join; expected a chunk alone");
      return call_->Store(request, payloads.data);
    }
    if (!starts || !request.tensor().empty() || engine::Length(payloads.data) > 0)
      return Invalid("the first message must have a request or join, and no chunk");
    Linger();
    const std::optional<Pass> pass = PassOf(request);
    if (!pass) return Join(request.join());
    CountAs(backend().metrics.ForMethod(Name(*pass)));
    const bool is_rank = request.forward().has_sync() || request.backward().has_sync();
    if (!is_rank) NORMD_RETURN_IF_ERROR(CheckLoad());
    first_ = true;
    Attach(std::make_shared<ChunkedCall>(backend(), identity()));
    calls_->Add(call_);
    call_->Start(Self(this), request);
    return absl::OkStatus();
  }

  absl::Status Join(const std::string& id) {
    // Behind a balancer it is routine for a stream to reach the wrong replica.
    LeaveUncounted();
    NORMD_ASSIGN_OR_RETURN(std::shared_ptr<ChunkedCall> call, calls_->Find(identity(), id));
    NORMD_RETURN_IF_ERROR(TakeStream());
    NORMD_RETURN_IF_ERROR(call->Join());
    Attach(std::move(call));
    return absl::OkStatus();
  }

  void Attach(std::shared_ptr<ChunkedCall> call) {
    call_ = std::move(call);
    attached_ = true;
    resources_ |= kMemory;
    if (cancelled()) call_->Fail(Cut());
  }

  Time LastChunk() const override { return attached_ ? call_->last_chunk() : Time(); }

  void ReleaseNow(const absl::Status& cause) override {
    if (attached_) call_->Fail(cause);
  }

  void OnCancel() override {
    if (attached_) call_->Fail(Cut());
    GatedCall::OnCancel();
  }

  // Takes the step once the call has reached the stage, unless the call has failed.
  void When(Stage stage, void (ChunkedStream::*step)()) {
    call_->Await(stage, [self = Self(this), step] {
      self->call_->status().ok() ? (*self.*step)() : self->EndWithCall();
    });
  }

  void Accept() {
    v1::ChunkedCallResponse message;
    message.mutable_accepted()->set_id(call_->id());
    message.mutable_accepted()->set_max_chunk_bytes(
        static_cast<int64_t>(backend().engine.options().max_message_bytes - kEnvelopeBytes));
    writing_ = Writing::kAccepted;
    Write(wire::Serialize(message, {}));
  }

  void OnNoMoreMessages() override {
    if (!call_) return GatedCall::OnNoMoreMessages();
    LeaveGate();
    if (cancelled()) return Stop(Cut());
    call_->CloseInput();
    When(Stage::kSending, &ChunkedStream::Respond);
  }

  void Respond() {
    writing_ = Writing::kResponse;
    Write(call_->response());
  }

  void OnWritten(bool ok) override {
    if (!ok) return Stop(Cut());
    if (writing_ == Writing::kAccepted) return ReadChunk(call_->input_bytes());
    if (std::exchange(writing_, Writing::kChunk) == Writing::kChunk) call_->ChunkWritten();
    if (const auto chunk = call_->NextChunk()) return Write(*chunk);
    EndWithCall();
  }

  void Stop(const absl::Status& cause) {
    // A client cancels the streams that have yet to join when its call is over.
    if (!call_ && cancelled()) LeaveUncounted();
    if (!call_) return End(cause);
    call_->Fail(cause);
    EndWithCall(cause);
  }

  // As with a unary call, an error comes only once the engine has let go of the call's regions.
  // `own` is for a stream that went wrong after the others had completed the call.
  void EndWithCall(const absl::Status& own = absl::OkStatus()) {
    call_->Await(Stage::kOver, [self = Self(this), own] {
      if (self->first_) self->calls_->Remove(*self->call_);
      absl::Status status = self->call_->status();
      status.Update(own);
      self->kind_ = self->call_->kind();
      self->End(status);
    });
  }

  const std::shared_ptr<ChunkedCalls> calls_;
  // This is set once, and other threads may read it only after `attached_` is.
  std::shared_ptr<ChunkedCall> call_;
  std::atomic<bool> attached_ = false;
  bool first_ = false;
  Writing writing_ = Writing::kAccepted;
};

}  // namespace

std::function<std::shared_ptr<Call>(const Call::Setting&)> ChunkedStreamFactory() {
  return [calls = std::make_shared<ChunkedCalls>()](const Call::Setting& setting) {
    return std::make_shared<ChunkedStream>(setting, calls);
  };
}

}  // namespace normd::rpc
