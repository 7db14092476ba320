#ifndef SERVER_RPC_NORM_CHUNKED_CALL_H_
#define SERVER_RPC_NORM_CHUNKED_CALL_H_

#include <deque>
#include <set>
#include <unordered_map>

#include "server/base/random_id.h"
#include "server/rpc/submit.h"

namespace normd::rpc {

// What the streams of one ChunkedCall share. Thread-safe.
class ChunkedCall : public std::enable_shared_from_this<ChunkedCall> {
 public:
  // A call passes through these in order. One that fails may skip to the last.
  enum class Stage : uint8_t {
    kWaitingForMemory,
    kReceiving,
    kSending,
    // Every chunk has been written, or the call has failed and the engine has let go of it.
    kOver,
  };

  static constexpr int kMostStreams = 16;

  ChunkedCall(Backend& backend, std::string identity)
      : backend_(backend), identity_(std::move(identity)) {}

  // `first` is the stream that brought the request, and is the call's only stream so far.
  void Start(const std::shared_ptr<const Call>& first, const v1::ChunkedCallRequest& request);
  absl::Status Join();
  // Calls `then`, now or on any thread later, once the call has reached `stage`.
  void Await(Stage stage, std::function<void()> then);

  absl::Status Store(const v1::ChunkedCallRequest& chunk, const engine::Payload& data);
  // One stream has no more chunks. When that is true of all, the call runs.
  void CloseInput();

  // The message that describes the outputs.
  grpc::ByteBuffer response() const;
  // Nothing if none is left. Call ChunkWritten once for each that this gives.
  std::optional<grpc::ByteBuffer> NextChunk();
  void ChunkWritten();

  // Only the first cause counts, and only until the call is over.
  void Fail(const absl::Status& cause);

  // The size of the inputs, or nothing if a chunk may be longer. It is known once there is memory.
  std::optional<size_t> input_bytes() const { return input_bytes_; }
  Time last_chunk() const { return last_chunk_; }
  absl::Status status() const;
  std::optional<Kind> kind() const;
  const std::string& id() const { return id_; }
  const std::string& identity() const { return identity_; }

 private:
  void OnRoom(std::shared_ptr<engine::ChunkReceiver> receiver);
  void OnResult(std::optional<Kind> kind, absl::StatusOr<Encoded> result);
  // A transfer may take as long as unary messages of its size could.
  void StartClock(size_t bytes, Duration for_one_message, const char* flag)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void FailIfLate();
  // Moves on to the stage that the call is now in, and tells those who wait for it.
  void Advance() ABSL_LOCKS_EXCLUDED(mutex_);

  Backend& backend_;
  Submitter submitter_{backend_.engine};
  const std::string identity_;
  const std::string id_ = RandomId();
  // Start sets these two before anything reads them.
  int response_field_ = 0;
  std::set<Operand> kept_;
  std::optional<size_t> input_bytes_;
  std::atomic<Time> last_chunk_{};

  mutable Mutex mutex_;
  Stage stage_ ABSL_GUARDED_BY(mutex_) = Stage::kWaitingForMemory;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::pair<Stage, std::function<void()>>> waiting_ ABSL_GUARDED_BY(mutex_);
  std::optional<Kind> kind_ ABSL_GUARDED_BY(mutex_);
  Time limit_ ABSL_GUARDED_BY(mutex_) = Time::max();
  const char* limit_flag_ ABSL_GUARDED_BY(mutex_) = "";

  int streams_ ABSL_GUARDED_BY(mutex_) = 1;
  int open_inputs_ ABSL_GUARDED_BY(mutex_) = 1;
  std::shared_ptr<engine::ChunkReceiver> receiver_ ABSL_GUARDED_BY(mutex_);

  Encoded reply_ ABSL_GUARDED_BY(mutex_);
  // What is left of each output, and how far into the first of them the chunks have come.
  std::deque<std::pair<Operand, std::string_view>> unsent_ ABSL_GUARDED_BY(mutex_);
  size_t offset_ ABSL_GUARDED_BY(mutex_) = 0;
  int writing_ ABSL_GUARDED_BY(mutex_) = 0;
};

// The calls that a stream can join. Thread-safe.
class ChunkedCalls {
 public:
  void Add(const std::shared_ptr<ChunkedCall>& call);
  void Remove(const ChunkedCall& call);
  absl::StatusOr<std::shared_ptr<ChunkedCall>> Find(const std::string& identity,
                                                    const std::string& id) const;

 private:
  mutable Mutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<ChunkedCall>> calls_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace normd::rpc

#endif  // SERVER_RPC_NORM_CHUNKED_CALL_H_
