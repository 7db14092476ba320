// Upload and Download. Each has one step under way at a time: a read, a copy or a write.

#include "normd/kernels/status.h"
#include "normd/v1/service.pb.h"
#include "server/rpc/gated_call.h"
#include "server/rpc/norm/streaming_calls.h"
#include "server/rpc/submit.h"
#include "wire/codec.h"
#include "wire/convert.h"

namespace normd::rpc {
namespace {

class Upload : public GatedCall {
 public:
  using GatedCall::GatedCall;

 private:
  // Another thread may drop the draft only while it is idle.
  enum class DraftState : uint8_t { kInUse, kIdle, kDropped };

  void OnStart() override { Continue(TakeStream()); }

  void Continue(const absl::Status& status) {
    LeaveGate();
    if (!status.ok()) {
      draft_.reset();
      return End(status);
    }
    if (!draft_) return ReadRequest();
    const TensorSpec& spec = draft_->tensor.spec;
    const auto bytes = spec.strides.empty() ? std::optional<size_t>(spec.Bytes()) : std::nullopt;
    resources_ |= kResidentMemory;
    draft_state_ = DraftState::kIdle;
    ReadChunk(bytes);
  }

  void ReleaseNow(const absl::Status& /*cause*/) override {
    DraftState idle = DraftState::kIdle;
    if (draft_state_.compare_exchange_strong(idle, DraftState::kDropped)) draft_.reset();
  }

  template <typename Step>
  void AfterRead(Step step) {
    if (draft_state_.exchange(DraftState::kInUse) == DraftState::kDropped) {
      LeaveGate();
      return End(absl::CancelledError("the upload was cancelled"));
    }
    if (const absl::Status status = Contained(step); !status.ok()) Continue(status);
  }

  void OnMessage(const absl::Status& read) override {
    AfterRead([&] { return read.ok() ? Store() : read; });
  }

  void OnNoMoreMessages() override {
    AfterRead([&] { return Publish(); });
  }

  absl::Status Store() {
    const auto chunk = std::make_shared<RequestData>();
    v1::UploadRequest request;
    NORMD_ASSIGN_OR_RETURN(chunk->payloads, wire::Parse(message_, request));
    message_.Clear();
    const v1::Tensor& tensor = request.tensor();
    if (!tensor.handle().empty() || tensor.has_region())
      return Invalid("tensor has a handle or a region; expected data or values");
    engine::Payload payload =
        std::move(chunk->payloads.by_field[v1::UploadRequest::kTensorFieldNumber]);
    if (!tensor.data().empty()) payload = {chunk->made.emplace_back(tensor.data())};
    engine::Storage& storage = backend().engine.storage();
    if (!draft_) {
      NORMD_ASSIGN_OR_RETURN(const TensorSpec spec,
                             DecodeTensor(tensor, "tensor", payload, chunk->made));
      NORMD_RETURN_IF_ERROR(spec.Validate("tensor"));
      const v1::Keep& keep = request.keep();
      NORMD_ASSIGN_OR_RETURN(device::Device * device,
                             storage.FindDevice(keep.device(), "keep.device"));
      NORMD_ASSIGN_OR_RETURN(
          draft_, storage.residents().Begin(identity(), spec, *device, keep.ttl_seconds()));
    } else if (tensor.values_size() > 0 || tensor.shape_size() > 0 || request.has_keep()) {
      return Invalid("a later message has a shape, values or keep; expected tensor.data alone");
    }
    const TensorSpec& spec = draft_->tensor.spec;
    const size_t offset = std::min<size_t>(received_, spec.Bytes());
    received_ += engine::Length(payload);
    if (received_ > static_cast<size_t>(spec.Bytes())) {
      NORMD_RETURN_IF_ERROR(spec.CheckPayload("tensor.data", static_cast<int64_t>(received_)));
      // With strides, a payload may go on past its last element.
      size_t room = spec.Bytes() - offset;
      for (std::string_view& piece : payload) room -= (piece = piece.substr(0, room)).size();
    }
    storage.Write(
        caller(), *draft_, offset, std::move(payload),
        [self = Self(this), chunk](const absl::Status& status) { self->Continue(status); });
    return absl::OkStatus();
  }

  absl::Status Publish() {
    if (cancelled()) return absl::CancelledError("the upload was cancelled");
    if (!draft_)
      return Invalid("the upload has no message; expected one that describes the tensor");
    // A short one would show what the memory held before.
    NORMD_RETURN_IF_ERROR(
        draft_->tensor.spec.CheckPayload("tensor.data", static_cast<int64_t>(received_)));
    v1::UploadResponse response;
    wire::Describe(draft_->tensor.spec, *response.mutable_tensor());
    response.mutable_tensor()->set_handle(
        backend().engine.storage().residents().Publish(identity(), *std::move(draft_)));
    LeaveGate();
    EndWith(wire::Serialize(response, {}));
    return absl::OkStatus();
  }

  std::optional<store::Residents::Draft> draft_;
  std::atomic<DraftState> draft_state_ = DraftState::kInUse;
  size_t received_ = 0;
};

class Download : public GatedCall {
 public:
  using GatedCall::GatedCall;

 private:
  void OnStart() override {
    const absl::Status status = TakeStream();
    if (!status.ok()) return End(status);
    // Its request has no tensor, and so needs no slot.
    ReadChunk(0);
  }

  void OnMessage(const absl::Status& read) override {
    const absl::Status status = read.ok() ? Open() : read;
    LeaveGate();
    if (!status.ok()) return End(status);
    SendChunk();
  }

  absl::Status Open() {
    v1::DownloadRequest request;
    NORMD_RETURN_IF_ERROR(wire::Parse(message_, request).status());
    store::Residents& residents = backend().engine.storage().residents();
    NORMD_ASSIGN_OR_RETURN(const auto entry,
                           residents.Find(identity(), request.handle(), "handle"));
    tensor_ = residents.Read({entry})[0];
    return absl::OkStatus();
  }

  void SendChunk() {
    const size_t bytes =
        std::min<size_t>(tensor_.spec.Bytes() - sent_, engine::Storage::kChunkBytes);
    wire::LooseTensor chunk{v1::DownloadResponse::kTensorFieldNumber,
                            {},
                            grpc::Slice(bytes == 0 ? 0 : std::max<size_t>(bytes, 64))};
    if (sent_ == 0) wire::Describe(tensor_.spec, chunk.description);
    // A slice of under 64 bytes might hold them inside itself, and move.
    char* to = reinterpret_cast<char*>(const_cast<uint8_t*>(chunk.data.begin()));
    const size_t offset = std::exchange(sent_, sent_ + bytes);
    backend().engine.storage().Read(
        caller(), tensor_, offset, bytes, to,
        [self = Self(this), chunk, bytes](const absl::Status& status) mutable {
          if (!status.ok()) return self->Stop(status);
          chunk.data = chunk.data.sub(0, bytes);
          self->Write(wire::Serialize(v1::DownloadResponse(), {chunk}));
        });
  }

  void OnWritten(bool ok) override {
    if (!ok) return Stop(absl::CancelledError("the download was cancelled"));
    if (sent_ == static_cast<size_t>(tensor_.spec.Bytes())) return Stop(absl::OkStatus());
    SendChunk();
  }

  void Stop(const absl::Status& status) {
    tensor_ = {};
    End(status);
  }

  store::Resident tensor_;
  size_t sent_ = 0;
};

}  // namespace

std::shared_ptr<Call> NewUpload(const Call::Setting& setting) {
  return std::make_shared<Upload>(setting);
}
std::shared_ptr<Call> NewDownload(const Call::Setting& setting) {
  return std::make_shared<Download>(setting);
}

}  // namespace normd::rpc
