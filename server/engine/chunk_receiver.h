#ifndef SERVER_ENGINE_CHUNK_RECEIVER_H_
#define SERVER_ENGINE_CHUNK_RECEIVER_H_

#include <map>

#include "server/engine/job.h"

namespace normd::engine {

// Receives the inputs of a chunked job, which has its memory and waits for them. Each chunk is
// copied into the job's staging memory, and goes on to the device while others arrive.
//
// The job goes on when the last owner lets go of this. Every copy to the device is an owner, so the
// job neither runs nor frees its memory while one is under way. Thread-safe.
class ChunkReceiver : public std::enable_shared_from_this<ChunkReceiver> {
 public:
  // The least that a chunk may hold unless it ends its tensor. This bounds the bookkeeping.
  static constexpr size_t kLeastChunkBytes = 512;

  // `then` is told OK if every byte has arrived, and otherwise why the job must not run.
  ChunkReceiver(JobPtr job, Storage& storage, std::function<void(const absl::Status&)> then);
  ~ChunkReceiver();

  // `chunk` need not outlive the call. An error names the tensor and the range.
  absl::Status Write(Operand input, int64_t offset, const Payload& chunk);
  void Fail(const absl::Status& cause);

  // The size of all the inputs that arrive in chunks.
  size_t bytes() const;
  // Whether a chunk may be longer than that, because it goes on past a last element.
  bool has_strides() const;

 private:
  struct Input {
    device::Mirror memory;
    bool strided = false;
    std::map<size_t, size_t> ranges;  // The end of each chunk so far, by its start.
    size_t received = 0;
  };

  // Records a chunk's range, and gives the memory for it.
  absl::StatusOr<device::Mirror> Claim(Operand input, int64_t offset, size_t bytes);

  const JobPtr job_;
  Storage& storage_;
  const std::function<void(const absl::Status&)> then_;
  mutable Mutex mutex_;
  std::map<Operand, Input> inputs_ ABSL_GUARDED_BY(mutex_);
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace normd::engine

#endif  // SERVER_ENGINE_CHUNK_RECEIVER_H_
