#ifndef SERVER_ENGINE_JOB_H_
#define SERVER_ENGINE_JOB_H_

#include <atomic>
#include <memory>
#include <vector>

#include "server/device/device.h"
#include "server/engine/attachments.h"
#include "server/engine/plan_cache.h"
#include "server/engine/scheduler.h"

namespace normd::engine {

class Executor;
struct SyncGroup;

// A request on its way through the engine. It runs one phase, or for
// synchronized batch norm several, between which it is parked: holding memory,
// but no stream.
//
// One identity at a time uses a job, and hands it on under a lock. Only
// `cancelled`, `stop` and `group` may be used by others.
class Job : public Task {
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

  // How its bytes reach the device.
  enum class Route : uint8_t {
    kBatched,  // In copies that are made for the whole batch.
    kStaged,   // In copies of its own.
    kDirect,   // Likewise, but shared memory need not pass through staging.
  };

  Job(Request request, Done when_done);

  // Looks up the request's handles and regions.
  absl::Status Resolve(Storage& storage);
  // Checks the tensors against the plan, and lays them out. Fails with kInvalidArgument, naming
  // the field. Only `request` and `payload_bytes` may be called before this.
  absl::Status SetPlan(PlanPtr plan);
  // Lets go of all that the job holds, and gives the result to its caller.
  void End(absl::StatusOr<Reply> result);

  const Request& request() const { return request_; }
  // The last phase, whose outputs the caller gets.
  const Problem& problem() const { return plan_->phases.back(); }
  const Problem& phase() const { return plan_->phases[phase_]; }
  bool in_last_phase() const { return phase_ + 1 == plan_->phases.size(); }
  const Plan& plan() const { return *plan_; }
  size_t phases() const { return plan_->phases.size(); }
  const Sizes& sizes() const { return sizes_; }
  size_t table_bytes() const { return plan_->kernels[phase_]->table_bytes; }
  size_t payload_bytes() const { return payload_bytes_; }

  bool chunked() const { return chunked_; }
  // Whether the operand is an input that arrives after the request.
  bool ArrivesInChunks(Operand operand) const;
  // Such an input's bytes, once the job has its memory.
  device::Mirror ChunkedInput(Operand operand) const;
  // Gives the request's `on_room` the first time, and an empty function after that.
  std::function<void(std::shared_ptr<ChunkReceiver>)> TakeOnRoom() {
    return std::exchange(request_.on_room, {});
  }

  // Stages this phase's inputs at `place` and adds its launch to `batch`.
  void Stage(device::Batch& batch, Route route);
  // Once the batch has run: whether this job did. Delivers outputs to shared memory.
  absl::Status Collect();

  // After a phase that is not the last: this rank's result, and then all ranks'.
  absl::Span<const Partial> Shard() const;
  void Advance(absl::Span<const Partial> merged);

  // After the last phase. `out` is place.out's bytes, or a copy of them.
  Reply MakeReply(const char* out, std::shared_ptr<const void> lease) const;

  Attachments attachments;
  // Its shares of the engine's budgets.
  Charge queued;
  Charge inflight;
  Charge parked;
  Executor* executor = nullptr;
  std::shared_ptr<SyncGroup> group;
  uint64_t update_turn = 0;  // Its place in the order of UpdateLocks; 0 if it has none.
  std::atomic<bool> cancelled = false;
  Memory memory;
  Place place;
  Timing timing;
  Time waiting_since;

 private:
  absl::Status CheckPayloads() const;
  void LayOut();
  void Gather();
  device::Mirror Locate(Operand operand, size_t bytes) const;

  Request request_;
  const bool chunked_ = request_.on_room != nullptr;
  Done done_;
  PlanPtr plan_;
  size_t phase_ = 0;
  // In place.in for inputs and place.out for outputs, the same in every phase.
  std::array<size_t, kNumOperands> offsets_{};
  Sizes sizes_;
  // The start of each region, before the operands that come in chunks or are in shared memory.
  Sizes inline_;
  absl::Status failure_;
  size_t payload_bytes_ = 0;
  device::Mirror exchanged_;
};

using JobPtr = std::shared_ptr<Job>;

}  // namespace normd::engine

#endif  // SERVER_ENGINE_JOB_H_
