#ifndef SERVER_ENGINE_JOB_H_
#define SERVER_ENGINE_JOB_H_

#include <atomic>
#include <memory>
#include <vector>

#include "server/device/device.h"
#include "server/engine/request.h"

namespace normd::engine {

class Scheduler;
struct SyncGroup;

// A validated request on its way through the engine. It runs one phase, or for
// synchronized batch norm several, between which it is parked: holding memory,
// but no stream.
//
// One owner at a time uses a job, and hands it on under a lock. Only
// `cancelled` and `group` may be read by others.
class Job {
 public:
  // The bytes of its three regions.
  struct Sizes {
    size_t in = 0;
    size_t out = 0;
    size_t workspace = 0;
    size_t total() const { return in + out + workspace; }
  };

  // Where the regions lie while it runs.
  struct Place {
    device::Mirror in;
    device::Mirror out;
    char* workspace = nullptr;
  };

  // What a job that is not batched holds.
  struct Memory {
    device::Block host_in;
    device::Block host_out;
    device::Block device;
  };

  // Fails with kInvalidArgument, naming the field.
  static absl::StatusOr<std::shared_ptr<Job>> Create(Request request);

  absl::Status Plan(const device::Device& device);

  const Request& request() const { return request_; }
  // The last phase, whose outputs the caller gets.
  const Problem& problem() const { return phases_.back(); }
  const Problem& phase() const { return phases_[phase_]; }
  bool in_last_phase() const { return phase_ + 1 == phases_.size(); }
  size_t phases() const { return phases_.size(); }
  const Sizes& sizes() const { return sizes_; }
  size_t table_bytes() const { return kernels_[phase_]->table_bytes; }
  size_t payload_bytes() const { return payload_bytes_; }

  // Stages this phase's inputs at `place` and adds its launch to `batch`.
  // Returns the part of place.in that has changed.
  device::Mirror Stage(device::Batch& batch);

  // After a phase that is not the last: this rank's result, and then all ranks'.
  absl::Span<const Partial> Shard() const;
  void Advance(absl::Span<const Partial> merged);

  // After the last phase. `out` is place.out's bytes, or a copy of them.
  Reply MakeReply(const char* out, std::shared_ptr<const void> lease) const;

  Done done;
  Scheduler* scheduler = nullptr;
  std::shared_ptr<SyncGroup> group;
  std::atomic<bool> cancelled = false;
  Memory memory;
  Place place;
  Timing timing;
  Time waiting_since;

 private:
  explicit Job(Request request) : request_(std::move(request)) {}

  absl::Status CheckPayloads();
  absl::Status AddPhases();
  void LayOut();

  Request request_;
  std::vector<Problem> phases_;
  std::vector<std::unique_ptr<device::Kernel>> kernels_;
  size_t phase_ = 0;
  // In place.in for inputs and place.out for outputs, the same in every phase.
  std::array<size_t, kNumOperands> offsets_{};
  Sizes sizes_;
  size_t payload_bytes_ = 0;
  device::Mirror exchanged_;
};

using JobPtr = std::shared_ptr<Job>;

}  // namespace normd::engine

#endif  // SERVER_ENGINE_JOB_H_
