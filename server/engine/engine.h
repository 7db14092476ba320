#ifndef SERVER_ENGINE_ENGINE_H_
#define SERVER_ENGINE_ENGINE_H_

#include <atomic>
#include <memory>
#include <vector>

#include "server/engine/scheduler.h"
#include "server/engine/storage.h"
#include "server/engine/sync_groups.h"
#include "server/engine/update_locks.h"

namespace normd::engine {

// Validates and admits requests, and places each on the least loaded device.
// Thread-safe, and no call waits for a device.
class Engine : private Scheduler::Sink {
 public:
  // Names a submitted request, for as long as it is in the engine.
  using Ticket = std::weak_ptr<Job>;

  static absl::StatusOr<std::unique_ptr<Engine>> Create(
      std::vector<std::unique_ptr<device::Device>> devices, Options options);
  // Whatever has not run ends with kUnavailable.
  ~Engine() override;

  // A refusal calls `done` before this returns.
  Ticket Submit(Request request, Done done);
  // For a request that a front could not even decode: fails its sync group.
  void Refuse(const Rank& rank, Pass pass, const absl::Status& cause);
  // The request ends with kCancelled unless it is already running.
  void Cancel(const Ticket& ticket);

  // Enforces the calls' and the stores' time limits. Call it every few milliseconds.
  void Tick();
  // Latches a hung device. It never calls a device, so it cannot hang with one.
  void Watch();
  // Vetoes everything that is not running, and refuses all that follows. Returns
  // whether it was the first call to do so.
  bool Close(const absl::Status& reason);

  Storage& storage() { return *storage_; }
  const Storage& storage() const { return *storage_; }
  // With the defaults that depend on the devices filled in.
  const Options& options() const { return options_; }
  std::vector<const device::Device*> devices() const;
  // The input bytes of the requests that are waiting or running.
  size_t queued_bytes() const { return queued_.used(); }
  // Their inputs and outputs, until the reply has been let go.
  size_t inflight_bytes() const { return inflight_.used(); }

 private:
  explicit Engine(Options options);

  absl::StatusOr<JobPtr> Admit(Request request);
  // Gives the bytes of the reply's tensors.
  absl::StatusOr<size_t> CheckSizes(const Job& job) const;
  absl::Status TakeBudgets(Job& job, size_t reply_bytes, bool small);
  void Start(const JobPtr& job);
  void Settle(const SyncGroups::Outcome& outcome);

  void Finish(const JobPtr& job, absl::StatusOr<Reply> result) override;
  void Park(const JobPtr& job) override;
  void Fault(const absl::Status& cause) override;
  absl::Status Veto(const Job& job) const override;

  const Options options_;
  SyncGroups groups_;
  UpdateLocks update_locks_;
  Budget queued_;
  Budget inflight_;
  Budget parked_;
  std::atomic<bool> closing_ = false;
  std::atomic<bool> closed_ = false;
  absl::Status closed_reason_;  // Written once, before closed_ is set.
  std::vector<std::unique_ptr<Scheduler>> schedulers_;
  std::unique_ptr<Storage> storage_;
};

}  // namespace normd::engine

#endif  // SERVER_ENGINE_ENGINE_H_
