#ifndef SERVER_ENGINE_SCHEDULER_H_
#define SERVER_ENGINE_SCHEDULER_H_

#include <atomic>
#include <deque>
#include <limits>
#include <memory>
#include <thread>
#include <vector>

#include "server/base/mutex.h"
#include "server/engine/job.h"
#include "server/engine/options.h"

namespace normd::engine {

// One device's queues and streams. Each stream has a thread, which gathers a
// batch's inputs, runs it and hands on the results.
//
// There is no batching timer: a free stream takes whatever is waiting. So an
// idle server adds no delay, and a busy one batches by itself. Small jobs have
// streams and memory of their own, and never wait behind large ones.
class Scheduler {
 public:
  // What becomes of jobs. All but Veto are called with no lock held.
  class Sink {
   public:
    virtual ~Sink() = default;
    virtual void Finish(const JobPtr& job, absl::StatusOr<Reply> result) = 0;
    // The job has run a phase that is not its last.
    virtual void Park(const JobPtr& job) = 0;
    virtual void Fault(const absl::Status& cause) = 0;
    // Why the job should not run after all, if there is a reason.
    virtual absl::Status Veto(const Job& job) const = 0;
  };

  // `options` and `sink` must outlive it.
  static absl::StatusOr<std::unique_ptr<Scheduler>> Create(std::unique_ptr<device::Device> device,
                                                           const Options& options, Sink& sink);
  ~Scheduler();

  const device::Device& device() const { return *device_; }
  device::Device& device() { return *device_; }
  PlanCache& plans() { return plans_; }

  // Whether it is batched, in memory that is set aside for such jobs.
  bool IsSmall(const Job& job) const;
  // Whether the pools could ever hold the job.
  absl::Status CheckFits(const Job& job) const;
  void Enqueue(JobPtr job);
  // Ends the queued jobs that the sink vetoes.
  void Purge();
  // Whether a stream has been on one batch since before `limit`.
  bool StuckSince(Time limit) const;
  // Waits for the running batches, and starts no more.
  void Stop();

  // Roughly the bytes that are queued or running here; kept by the engine.
  std::atomic<size_t> load = 0;

 private:
  struct Lane {
    std::unique_ptr<device::Stream> stream;
    bool small = false;
    Job::Memory memory;  // For a small lane's batches.
    std::atomic<Time> busy_since = Time::max();
    std::thread thread;
  };

  struct Queue {
    Mutex mutex;
    std::condition_variable ready;
    std::deque<JobPtr> jobs ABSL_GUARDED_BY(mutex);
    bool stopping ABSL_GUARDED_BY(mutex) = false;
    // A lane is watching `changes`, so nobody needs waking.
    bool watched ABSL_GUARDED_BY(mutex) = false;
    int running ABSL_GUARDED_BY(mutex) = 0;  // Lanes that have a batch.
    // With this many at work, another lane joins only for a backlog. Each one polls
    // its stream, so more of them with thinner batches would take cores from the network.
    int enough = std::numeric_limits<int>::max();
    size_t backlog = 0;
    std::atomic<uint64_t> changes = 0;

    // Has a lane look at the jobs again.
    void Notify() ABSL_LOCKS_EXCLUDED(mutex);
  };

  Scheduler(std::unique_ptr<device::Device> device, const Options& options, Sink& sink)
      : device_(std::move(device)), options_(options), sink_(sink), plans_(*device_) {}

  absl::Status AddLane(bool small);
  bool Reserve(Job& job) const;
  // Waits for work, and gives nothing when it is time to stop.
  std::vector<JobPtr> Take(bool small, bool first);
  std::vector<JobPtr> PickSmall(std::deque<JobPtr>& queue) const;
  std::vector<JobPtr> PickLarge(std::deque<JobPtr>& queue) const;
  void Serve(Lane& lane);
  void Run(Lane& lane, const std::vector<JobPtr>& jobs);

  const std::unique_ptr<device::Device> device_;
  const Options& options_;
  Sink& sink_;
  PlanCache plans_;
  Queue small_;
  // Shared with the pools, which may outlive the scheduler inside replies.
  const std::shared_ptr<Queue> large_ = std::make_shared<Queue>();
  std::deque<Lane> lanes_;
  size_t set_aside_ = 0;  // Of each pool, for the small lanes.
};

}  // namespace normd::engine

#endif  // SERVER_ENGINE_SCHEDULER_H_
