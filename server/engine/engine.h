#ifndef SERVER_ENGINE_ENGINE_H_
#define SERVER_ENGINE_ENGINE_H_

#include <atomic>
#include <memory>
#include <vector>

#include "server/engine/scheduler.h"
#include "server/engine/sync_groups.h"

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

  // Enforces every time limit. Call it every few milliseconds.
  void Tick();

  const Options& options() const { return options_; }
  std::vector<const device::Device*> devices() const;
  // The input bytes of the requests that are waiting or running.
  size_t queued_bytes() const { return queued_bytes_; }

 private:
  explicit Engine(Options options) : options_(std::move(options)), groups_(options_.sync_timeout) {}

  absl::StatusOr<JobPtr> Admit(Request request);
  absl::Status CheckSizes(const Job& job) const;
  void Settle(const SyncGroups::Outcome& outcome);
  // Vetoes everything that is not running, and refuses all that follows. Returns
  // whether it was the first call to do so.
  bool Close(const absl::Status& reason);

  void Finish(const JobPtr& job, absl::StatusOr<Reply> result) override;
  void Park(const JobPtr& job) override;
  void Fault(const absl::Status& cause) override;
  absl::Status Veto(const Job& job) const override;

  const Options options_;
  SyncGroups groups_;
  std::atomic<size_t> queued_bytes_ = 0;
  std::atomic<bool> closing_ = false;
  std::atomic<bool> closed_ = false;
  absl::Status closed_reason_;  // Written once, before closed_ is set.
  std::vector<std::unique_ptr<Scheduler>> schedulers_;
};

}  // namespace normd::engine

#endif  // SERVER_ENGINE_ENGINE_H_
