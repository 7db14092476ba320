#ifndef SERVER_ENGINE_EXECUTOR_H_
#define SERVER_ENGINE_EXECUTOR_H_

#include <deque>
#include <memory>

#include "server/engine/device_memory.h"
#include "server/engine/scheduler.h"

namespace normd::engine {

// Runs jobs on one device: it stages each batch that the scheduler picks, runs it on the lane's
// stream, and makes the replies.
class Executor : private Scheduler::Runner {
 public:
  // What becomes of jobs. All but Veto are called with no lock held.
  class Sink {
   public:
    virtual ~Sink() = default;
    virtual void Finish(const JobPtr& job, absl::StatusOr<Reply> result) = 0;
    // The job has its memory. Returns false unless it must now wait for its inputs.
    virtual bool AwaitChunks(const JobPtr& job) = 0;
    // The job has run a phase that is not its last.
    virtual void Park(const JobPtr& job) = 0;
    virtual void Fault(const absl::Status& cause) = 0;
    // Why the job should not run after all, if there is a reason.
    virtual absl::Status Veto(const Job& job) const = 0;
  };

  // All four must outlive it.
  Executor(device::Device& device, const Options& options, store::Residents& residents, Sink& sink);
  ~Executor() override { scheduler_.Stop(); }

  absl::Status Start();

  const device::Device& device() const { return device_; }
  PlanCache& plans() { return plans_; }
  const DeviceMemory& memory() const { return memory_; }
  Scheduler& scheduler() { return scheduler_; }
  // The pool memory of ranks of sync groups.
  Budget& parked() { return parked_; }
  // Whether a stream has been on one batch since before `limit`.
  bool StuckSince(Time limit) const;

  // The work that is queued or running here, as the engine counts it.
  std::atomic<size_t> load = 0;

 private:
  struct Lane {
    std::unique_ptr<device::Stream> stream;
    std::atomic<Time> busy_since = Time::max();
  };

  Room Reserve(Task& large) override;
  absl::Status Veto(const Task& task) const override;
  void Drop(const TaskPtr& task, const absl::Status& veto) override;
  void Run(int lane, const std::vector<TaskPtr>& tasks) override;

  // Ends the jobs that cannot run, and gives those that can run now.
  std::vector<JobPtr> Prepare(const std::vector<TaskPtr>& tasks, Time now);
  void ReportDeviceTime(const std::vector<JobPtr>& jobs, Duration time) const;
  void Deliver(const JobPtr& job);

  device::Device& device_;
  const Options& options_;
  store::Residents& residents_;
  Sink& sink_;
  PlanCache plans_{device_};
  DeviceMemory memory_{device_, options_};
  Budget parked_{"--max-parked-bytes", options_.max_parked_bytes, options_.identity_share};
  std::deque<Lane> lanes_;
  Scheduler scheduler_;
};

}  // namespace normd::engine

#endif  // SERVER_ENGINE_EXECUTOR_H_
