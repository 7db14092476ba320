// The client's streaming methods.

#include <future>
#include <map>
#include <mutex>

#include "absl/functional/function_ref.h"
#include "client/cpp/connection.h"
#include "normd/kernels/status.h"
#include "wire/convert.h"

namespace normd::client {
namespace {

constexpr size_t kUploadChunkBytes = size_t{4} << 20;

absl::StatusOr<v1::Tensor> SendChunks(const Client::Connection& connection,
                                      const v1::UploadRequest& first, std::string_view data,
                                      const std::shared_ptr<const void>& owner) {
  grpc::ClientContext context;
  const auto stream = connection.Open("/normd.v1.NormService/Upload", context, true);
  bool open = stream->Write(wire::Serialize(first, {}));
  for (size_t sent = 0; open && sent < data.size(); sent += kUploadChunkBytes) {
    open = stream->Write(wire::Serialize(
        v1::UploadRequest(), {{v1::UploadRequest::kTensorFieldNumber,
                               {},
                               wire::Lend(data.substr(sent, kUploadChunkBytes), owner)}}));
  }
  stream->WritesDone();
  grpc::ByteBuffer message;
  stream->Read(&message);
  NORMD_RETURN_IF_ERROR(connection.Finish(*stream));
  v1::UploadResponse response;
  NORMD_RETURN_IF_ERROR(wire::Parse(message, response).status());
  return response.tensor();
}

// place(description, bytes) says where the data goes.
absl::StatusOr<v1::Tensor> Fetch(
    const Client::Connection& connection, const std::string& handle,
    absl::FunctionRef<absl::StatusOr<char*>(v1::Tensor&, size_t)> place) {
  grpc::ClientContext context;
  const auto stream = connection.Open("/normd.v1.NormService/Download", context, true);
  v1::DownloadRequest request;
  request.set_handle(handle);
  stream->WriteLast(wire::Serialize(request, {}), {});
  std::optional<v1::Tensor> tensor;
  char* to = nullptr;
  size_t room = 0;
  for (grpc::ByteBuffer message; stream->Read(&message);) {
    v1::DownloadResponse chunk;
    NORMD_ASSIGN_OR_RETURN(wire::Payloads payloads, wire::Parse(message, chunk));
    if (!tensor) {
      NORMD_ASSIGN_OR_RETURN(const TensorSpec spec, wire::FromProto(chunk.tensor(), "tensor"));
      NORMD_RETURN_IF_ERROR(spec.Validate("tensor"));
      wire::Describe(spec, tensor.emplace());
      room = spec.Bytes();
      NORMD_ASSIGN_OR_RETURN(to, place(*tensor, room));
    }
    auto& pieces = payloads.by_field[v1::DownloadResponse::kTensorFieldNumber];
    pieces.emplace_back(chunk.tensor().data());
    for (const std::string_view piece : pieces) {
      if (piece.size() > room) return absl::DataLossError("the download is longer than its tensor");
      to += piece.copy(to, room);
      room -= piece.size();
    }
  }
  NORMD_RETURN_IF_ERROR(connection.Finish(*stream));
  if (!tensor || room > 0) return absl::DataLossError("the download ended early");
  return *std::move(tensor);
}

}  // namespace

absl::StatusOr<v1::Tensor> Client::Upload(const v1::Tensor& description, std::string_view data,
                                          const v1::Keep& keep) const {
  v1::UploadRequest first;
  NORMD_ASSIGN_OR_RETURN(const TensorSpec spec, wire::FromProto(description, "tensor"));
  wire::Describe(spec, *first.mutable_tensor());
  *first.mutable_keep() = keep;
  // gRPC sends the caller's own memory, so this waits until it has let go.
  const auto released = std::make_shared<std::promise<void>>();
  auto tensor = SendChunks(*connection_, first, data,
                           {nullptr, [released](const void*) { released->set_value(); }});
  released->get_future().wait();
  return tensor;
}

absl::StatusOr<v1::Tensor> Client::Download(const std::string& handle, void* to,
                                            size_t bytes) const {
  return Fetch(*connection_, handle, [&](v1::Tensor&, size_t size) -> absl::StatusOr<char*> {
    if (size != bytes) return Invalid("the tensor has ", size, " bytes; the buffer has ", bytes);
    return static_cast<char*>(to);
  });
}

absl::StatusOr<v1::Tensor> Client::Download(const std::string& handle) const {
  return Fetch(*connection_, handle, [](v1::Tensor& tensor, size_t size) -> absl::StatusOr<char*> {
    tensor.mutable_data()->resize(size);
    return tensor.mutable_data()->data();
  });
}

struct Stream::State {
  std::shared_ptr<const Client::Connection> connection;
  grpc::ClientContext context;
  std::unique_ptr<Client::Connection::RawStream> raw;
  std::optional<absl::Status> ended;
  // One thread may send while another receives.
  std::mutex mutex;
  std::multimap<uint64_t, wire::FieldNames> to_apply;  // By the call's id.

  // Turns the answer of a server that ignored a field into a failure.
  void CheckApplied(v1::StreamResult& result) {
    const std::lock_guard lock(mutex);
    const auto sent = to_apply.find(result.id());
    if (sent == to_apply.end()) return;
    const absl::Status status =
        wire::CheckApplied(sent->second, result.has_backward() ? result.backward().applied()
                                                               : result.forward().applied());
    if (status.ok() || result.code() != 0) {
      to_apply.erase(sent);
      return;
    }
    // The entry stays, in case another call has the same id.
    result.clear_response();
    result.set_code(static_cast<int>(status.code()));
    result.set_message(std::string(status.message()));
  }
};

Stream Client::OpenStream() const {
  auto state = std::make_unique<Stream::State>();
  state->connection = connection_;
  state->raw = connection_->Open("/normd.v1.NormService/CallStream", state->context, false);
  return Stream(std::move(state));
}

Stream::Stream(std::unique_ptr<State> state) : state_(std::move(state)) {}
Stream::Stream(Stream&&) noexcept = default;
Stream& Stream::operator=(Stream&&) noexcept = default;
Stream::~Stream() = default;

bool Stream::Send(absl::Span<const StreamCall> calls) {
  if (calls.empty()) return true;
  std::vector<grpc::Slice> slices;
  for (const StreamCall& call : calls) {
    v1::StreamCall head;
    head.set_id(call.id);
    head.set_timeout_seconds(call.timeout_seconds);
    const Request::Encoding& encoding = *call.request.encoding_;
    if (!encoding.to_apply.empty()) {
      const std::lock_guard lock(state_->mutex);
      state_->to_apply.emplace(call.id, encoding.to_apply);
    }
    const grpc::ByteBuffer request = encoding.Buffer();
    wire::AppendNested(v1::CallStreamRequest::kCallsFieldNumber, head,
                       encoding.backward() ? v1::StreamCall::kBackwardFieldNumber
                                           : v1::StreamCall::kForwardFieldNumber,
                       &request, slices);
  }
  return state_->raw->Write({slices.data(), slices.size()});
}

void Stream::CloseSend() { state_->raw->WritesDone(); }

void Stream::Cancel() { state_->context.TryCancel(); }

absl::StatusOr<v1::CallStreamResponse> Stream::Receive() {
  v1::CallStreamResponse response;
  if (grpc::ByteBuffer message; !state_->ended && state_->raw->Read(&message)) {
    NORMD_RETURN_IF_ERROR(wire::ParseWhole(message, response));
    for (v1::StreamResult& result : *response.mutable_results()) state_->CheckApplied(result);
    return response;
  }
  if (!state_->ended) state_->ended = state_->connection->Finish(*state_->raw);
  NORMD_RETURN_IF_ERROR(*state_->ended);
  return response;
}

}  // namespace normd::client
