#include "client/cpp/chunked.h"

#include <algorithm>
#include <list>
#include <random>
#include <thread>

#include "normd/kernels/status.h"
#include "wire/convert.h"

namespace normd::client {
namespace {

using google::protobuf::Message;
using RawStream = Client::Connection::RawStream;

constexpr size_t kChunkBytes = size_t{1} << 20;
// A balancer may send each try at joining to another replica.
constexpr int kMostJoins = 16;

const google::protobuf::FieldDescriptor* FieldFor(const Message& inner, const Message& outer) {
  const google::protobuf::Descriptor& type = *outer.GetDescriptor();
  for (int i = 0; i < type.field_count(); ++i) {
    if (type.field(i)->message_type() == inner.GetDescriptor()) return type.field(i);
  }
  return nullptr;
}

absl::Status Garbled(absl::string_view how) {
  return absl::DataLossError(absl::StrCat("the server's chunks ", how));
}

// Puts the outputs together from what the streams receive. Thread-safe.
class Assembly {
 public:
  Assembly(Message& response, wire::Payloads* kept) : response_(response), kept_(kept) {}

  // Every stream gets the same response, and the first to come counts.
  absl::Status Describe(const v1::ChunkedCallResponse& message) {
    const std::lock_guard lock(mutex_);
    if (std::exchange(described_, true)) return absl::OkStatus();
    const auto* field = FieldFor(response_, message);
    if (!message.GetReflection()->HasField(message, field)) return Garbled("have no response");
    response_.CopyFrom(message.GetReflection()->GetMessage(message, field));
    for (const Operand operand : OutputOperands()) {
      const v1::Tensor* tensor = wire::FindTensor(response_, operand);
      if (tensor == nullptr || !tensor->handle().empty() || tensor->has_region()) continue;
      NORMD_ASSIGN_OR_RETURN(const TensorSpec spec, wire::FromProto(*tensor, Name(operand)));
      NORMD_RETURN_IF_ERROR(spec.Validate(Name(operand)));
      Output& output = outputs_[Name(operand)] = {operand, spec.Bytes()};
      total_ += output.bytes;
      if (kept_ != nullptr) continue;
      std::string& data = *wire::AddTensor(response_, operand)->mutable_data();
      data.resize(output.bytes);
      output.memory = data.data();
    }
    return absl::OkStatus();
  }

  absl::Status Add(const v1::ChunkedCallResponse& message, wire::Payloads payloads) {
    Chunk chunk{0, std::move(payloads.data)};
    for (const std::string_view piece : chunk.pieces) chunk.bytes += std::ssize(piece);
    std::unique_lock lock(mutex_);
    const auto found = outputs_.find(message.tensor());
    if (found == outputs_.end() || message.offset() < 0 ||
        message.offset() > found->second.bytes - chunk.bytes)
      return Garbled("lie outside the outputs");
    Output& output = found->second;
    output.chunks.emplace(message.offset(), chunk);
    if (kept_ != nullptr) {
      buffers_.push_back(std::move(payloads.slices));
      return absl::OkStatus();
    }
    lock.unlock();
    char* to = output.memory + message.offset();
    for (const std::string_view piece : chunk.pieces) to += piece.copy(to, piece.size());
    return absl::OkStatus();
  }

  // Call it once the streams have ended.
  absl::Status Finish() {
    if (!described_) return Garbled("have no response");
    std::map<int, std::vector<std::string_view>> by_field;
    for (const auto& [name, output] : outputs_) {
      auto& pieces = by_field[wire::FindField(response_, output.operand)->number()];
      int64_t end = 0;
      for (const auto& [offset, chunk] : output.chunks) {
        if (std::exchange(end, end + chunk.bytes) != offset)
          return Garbled("overlap or leave a gap");
        pieces.insert(pieces.end(), chunk.pieces.begin(), chunk.pieces.end());
      }
      if (end != output.bytes) return Garbled("end early");
    }
    if (kept_ != nullptr)
      *kept_ = {.by_field = std::move(by_field), .buffers = std::move(buffers_)};
    return absl::OkStatus();
  }

  // It is valid once Describe has returned.
  int64_t total() const { return total_; }

 private:
  struct Chunk {
    int64_t bytes;
    std::vector<std::string_view> pieces;
  };
  struct Output {
    Operand operand;
    int64_t bytes;
    char* memory = nullptr;
    std::multimap<int64_t, Chunk> chunks;  // By offset.
  };

  Message& response_;
  wire::Payloads* const kept_;
  std::mutex mutex_;
  bool described_ = false;
  int64_t total_ = 0;
  std::map<std::string, Output> outputs_;
  std::vector<std::vector<grpc::Slice>> buffers_;
};

// One try at a call. Each stream has a thread, which takes the next chunk as soon as it is free.
class Transfer {
 public:
  Transfer(const Client::Connection& connection, const Client::Connection::Attempt& attempt,
           const ChunkedRequest& request, Assembly& assembly)
      : connection_(connection), attempt_(attempt), request_(request), assembly_(assembly) {
    // A proxy must not part the call's streams.
    if (attempt_.affinity.empty()) attempt_.affinity = std::to_string(std::random_device()());
    for (const ChunkedRequest::Input& input : request.inputs)
      sent_.total_bytes += std::ssize(input.data);
    if (std::cmp_greater_equal(sent_.total_bytes, kLeastSpreadBytes))
      connections_ = connection.options().connections;
  }

  absl::Status Run() {
    v1::ChunkedCallRequest start;
    start.GetReflection()
        ->MutableMessage(&start, FieldFor(request_.head, start))
        ->CopyFrom(request_.head);
    NORMD_ASSIGN_OR_RETURN(Stream * first, Open(0, start));
    chunk_bytes_ = std::clamp<int64_t>(first->accepted.max_chunk_bytes(), 1, kChunkBytes);
    {
      std::vector<std::jthread> threads;
      for (int i = 1; i < connections_; ++i)
        threads.emplace_back([this, i, first] { Join(i, first->accepted.id()); });
      Serve(*first);
      // A connection that is still being made must not hold up a call that is over.
      const std::lock_guard lock(mutex_);
      CancelStreams(/*accepted_too=*/false);
    }
    NORMD_RETURN_IF_ERROR(failure_);
    return assembly_.Finish();
  }

 private:
  struct Stream {
    grpc::ClientContext context;
    std::unique_ptr<RawStream> raw;
    v1::ChunkedCallResponse::Accepted accepted;
    bool in_use = false;
  };

  // Gives the stream once the server has accepted it.
  absl::StatusOr<Stream*> Open(int connection, const v1::ChunkedCallRequest& start) {
    std::unique_lock lock(mutex_);
    if (over_) return absl::CancelledError("the call is over");
    Stream& stream = streams_.emplace_back();
    lock.unlock();
    stream.raw =
        connection_.Open(attempt_, connection, "/normd.v1.NormService/ChunkedCall", stream.context);
    stream.raw->Write(wire::Serialize(start, {}));
    v1::ChunkedCallResponse response;
    grpc::ByteBuffer message;
    if (!stream.raw->Read(&message)) NORMD_RETURN_IF_ERROR(FromGrpc(stream.raw->Finish()));
    if (!message.Valid() || !wire::Parse(message, response).ok() || !response.has_accepted())
      return Garbled("were not accepted");
    stream.accepted = response.accepted();
    lock.lock();
    if (over_) return absl::CancelledError("the call is over");
    stream.in_use = true;
    return &stream;
  }

  // The call goes on without a stream that cannot join.
  void Join(int connection, const std::string& id) {
    v1::ChunkedCallRequest start;
    start.set_join(id);
    for (int tries = 0; tries < kMostJoins; ++tries) {
      const absl::StatusOr<Stream*> stream = Open(connection, start);
      if (stream.ok()) return Serve(**stream);
      if (!absl::IsNotFound(stream.status())) return;
    }
  }

  void Serve(Stream& stream) {
    for (auto chunk = NextChunk(); chunk && stream.raw->Write(*chunk);) chunk = NextChunk();
    stream.raw->WritesDone();
    if (const absl::Status status = Receive(*stream.raw); !status.ok()) return Fail(status);
    if (const grpc::Status status = stream.raw->Finish(); !status.ok()) Fail(FromGrpc(status));
  }

  std::optional<grpc::ByteBuffer> NextChunk() {
    std::unique_lock lock(mutex_);
    while (input_ < request_.inputs.size() && offset_ == request_.inputs[input_].data.size()) {
      ++input_;
      offset_ = 0;
    }
    if (input_ == request_.inputs.size()) return std::nullopt;
    const ChunkedRequest::Input& input = request_.inputs[input_];
    const std::string_view data = input.data.substr(offset_, chunk_bytes_);
    const size_t offset = std::exchange(offset_, offset_ + data.size());
    Report(sent_, data.size());
    lock.unlock();
    v1::ChunkedCallRequest chunk;
    chunk.set_tensor(input.name);
    chunk.set_offset(static_cast<int64_t>(offset));
    return wire::Serialize(chunk, v1::ChunkedCallRequest::kDataFieldNumber,
                           {input.lent != nullptr ? input.lent->sub(offset, offset + data.size())
                                                  : grpc::Slice(data.data(), data.size())});
  }

  absl::Status Receive(RawStream& stream) {
    bool described = false;
    for (grpc::ByteBuffer message; stream.Read(&message);) {
      v1::ChunkedCallResponse chunk;
      NORMD_ASSIGN_OR_RETURN(wire::Payloads payloads, wire::ParseChunk(message, chunk));
      if (!std::exchange(described, true)) {
        NORMD_RETURN_IF_ERROR(assembly_.Describe(chunk));
        continue;
      }
      size_t bytes = 0;
      for (const std::string_view piece : payloads.data) bytes += piece.size();
      NORMD_RETURN_IF_ERROR(assembly_.Add(chunk, std::move(payloads)));
      const std::lock_guard lock(mutex_);
      received_.total_bytes = assembly_.total();
      Report(received_, bytes);
    }
    return absl::OkStatus();
  }

  void Fail(const absl::Status& cause) {
    const std::lock_guard lock(mutex_);
    // Once one stream has failed, the others are cancelled, which says nothing of the cause.
    if (failure_.ok() || (absl::IsCancelled(failure_) && !absl::IsCancelled(cause)))
      failure_ = cause;
    CancelStreams(/*accepted_too=*/true);
  }

  // These two need the lock.
  void CancelStreams(bool accepted_too) {
    over_ = true;
    for (Stream& stream : streams_) {
      if (accepted_too || !stream.in_use) stream.context.TryCancel();
    }
  }

  void Report(Progress& progress, size_t bytes) const {
    progress.done_bytes += static_cast<int64_t>(bytes);
    if (connection_.options().on_progress) connection_.options().on_progress(progress);
  }

  const Client::Connection& connection_;
  Client::Connection::Attempt attempt_;
  const ChunkedRequest& request_;
  Assembly& assembly_;
  int connections_ = 1;
  size_t chunk_bytes_ = 0;

  std::mutex mutex_;
  std::list<Stream> streams_;
  bool over_ = false;
  absl::Status failure_;
  // Where the next chunk starts.
  size_t input_ = 0;
  size_t offset_ = 0;
  Progress sent_{.sending = true};
  Progress received_{.sending = false};
};

}  // namespace

absl::Status CallInChunks(const Client::Connection& connection,
                          const Client::Connection::Attempt& attempt, const ChunkedRequest& request,
                          Message& response, wire::Payloads* kept) {
  Assembly assembly(response, kept);
  return Transfer(connection, attempt, request, assembly).Run();
}

}  // namespace normd::client
