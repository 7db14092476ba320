#ifndef SERVER_ENGINE_ENGINE_H_
#define SERVER_ENGINE_ENGINE_H_

#include <atomic>
#include <memory>
#include <vector>

#include "server/base/workers.h"
#include "server/engine/executor.h"
#include "server/engine/storage.h"
#include "server/engine/sync_groups.h"
#include "server/engine/update_locks.h"

namespace normd::engine {

// Validates and admits requests, and places each on the least loaded device.
// Thread-safe, and only Tick waits for a device.
class Engine : private Executor::Sink {
 public:
  // Names a submitted request, for as long as it is in the engine.
  using Ticket = std::weak_ptr<Job>;

  static absl::StatusOr<std::unique_ptr<Engine>> Create(
      std::vector<std::unique_ptr<device::Device>> devices, Options options);
  // Whatever has not run ends with kUnavailable.
  ~Engine() override;

  // `done` may be called before this returns.
  Ticket Submit(Request request, Done done);
  // For a request that a front could not even decode: fails its sync group.
  void Refuse(const Rank& rank, Pass pass, const absl::Status& cause);
  // The request ends with kCancelled unless it has already run.
  void Cancel(const Ticket& ticket);

  // Enforces the calls' and the stores' time limits. Call it every few milliseconds.
  void Tick();
  // Latches a hung device. It never calls a device, so it cannot hang with one.
  void Watch();
  // Vetoes everything that has not run, and refuses all that follows. Returns
  // whether it was the first call to do so.
  bool Close(const absl::Status& reason);

  Storage& storage() { return *storage_; }
  const Storage& storage() const { return *storage_; }
  // With the defaults that depend on the devices filled in.
  const Options& options() const { return options_; }
  std::vector<const device::Device*> devices() const;
  // The input bytes of the requests that are waiting or running.
  const Budget& queued() const { return queued_; }
  // Their inputs and outputs, until the reply has been let go.
  const Budget& inflight() const { return inflight_; }
  AmountByIdentity pool_bytes() const;
  // The requests that wait for their plan to be made.
  int planning() const { return planning_; }

 private:
  Engine(std::vector<std::unique_ptr<device::Device>> devices, Options options);

  absl::Status ChooseDevice(Job& job);
  void PlanLater(const JobPtr& job, size_t request_bytes);
  void Admit(const JobPtr& job, absl::StatusOr<PlanPtr> plan, size_t request_bytes);
  absl::Status TakeLimits(Job& job, size_t request_bytes);
  // Gives the bytes of the reply's tensors.
  absl::StatusOr<size_t> CheckSizes(const Job& job) const;
  // Ends a job that has not been admitted.
  void Reject(Job& job, const absl::Status& cause);
  void Start(const JobPtr& job);
  void Settle(const SyncGroups::Outcome& outcome);

  void Finish(const JobPtr& job, absl::StatusOr<Reply> result) override;
  bool AwaitChunks(const JobPtr& job) override;
  void Park(const JobPtr& job) override;
  void Fault(const absl::Status& cause) override;
  absl::Status Veto(const Job& job) const override;

  const std::vector<std::unique_ptr<device::Device>> devices_;
  const Options options_;
  SyncGroups groups_;
  UpdateLocks update_locks_;
  Budget queued_;
  Budget inflight_;
  std::atomic<bool> closing_ = false;
  std::atomic<bool> closed_ = false;
  absl::Status closed_reason_;  // Written once, before closed_ is set.
  std::unique_ptr<Storage> storage_;
  std::vector<std::unique_ptr<Executor>> executors_;
  std::atomic<int> planning_ = 0;
  // One thread, so that a connection's requests keep their order.
  Workers planner_{1};
};

}  // namespace normd::engine

#endif  // SERVER_ENGINE_ENGINE_H_
