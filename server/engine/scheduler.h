#ifndef SERVER_ENGINE_SCHEDULER_H_
#define SERVER_ENGINE_SCHEDULER_H_

#include <atomic>
#include <deque>
#include <limits>
#include <memory>
#include <thread>
#include <vector>

#include "server/base/budget.h"
#include "server/base/fair_queue.h"
#include "server/base/mutex.h"
#include "server/engine/options.h"

namespace normd::engine {

enum class Room : uint8_t { kReserved, kPoolIsFull, kShareIsFull };

// All that the scheduler knows of a job.
struct Task {
  Caller caller;
  uint64_t work = 0;  // Shares are fair in this unit.
  bool small = false;
  // What a small task takes of a batch's capacity.
  size_t batch_bytes = 0;
  size_t batch_work = 0;
  // What a large task found when it last asked for memory.
  Room room = Room::kReserved;
  // This is set once nobody waits for the result.
  std::atomic<bool> stop = false;
};

using TaskPtr = std::shared_ptr<Task>;

// Decides what each of one device's lanes runs next. A lane is a thread with a stream.
//
// Small tasks and large ones have separate queues and lanes, so a small task never waits behind a
// large one. Both queues are fair among callers. A free small lane takes whatever is waiting as one
// batch. There is no batching timer, so an idle server adds no delay and a busy one batches by
// itself. A free large lane takes the next task for which there is memory.
class Scheduler {
 public:
  class Runner {
   public:
    virtual ~Runner() = default;
    // These two are called under a queue's lock, and the others with no lock held.
    virtual Room Reserve(Task& large) = 0;
    // Why the task should not run after all, if there is a reason.
    virtual absl::Status Veto(const Task& task) const = 0;
    virtual void Drop(const TaskPtr& task, const absl::Status& veto) = 0;
    // The small lanes have the lowest numbers.
    virtual void Run(int lane, const std::vector<TaskPtr>& batch) = 0;
  };

  // One idle lane of each size stays awake for `spin`. `options` and `runner` must outlive this.
  Scheduler(const Options& options, Duration spin, Runner& runner);
  ~Scheduler() { Stop(); }

  void Start();
  void Enqueue(TaskPtr task);
  // For a task that already holds memory. It goes first, because others may need that memory.
  void Resume(TaskPtr task);
  // A function to call when memory has come free. It may outlive the scheduler.
  std::function<void()> MemoryListener() const;
  // Drops the waiting tasks that are vetoed, and tells the running ones to stop. If a task lacks
  // memory, it takes back what paused calls hold.
  void Tick();
  // Waits for the running batches, and starts no more.
  void Stop();

 private:
  struct Queue {
    Mutex mutex;
    std::condition_variable ready;
    std::deque<TaskPtr> resumed ABSL_GUARDED_BY(mutex);
    FairQueue<TaskPtr> tasks ABSL_GUARDED_BY(mutex);
    // The batches that lanes are running.
    std::vector<const std::vector<TaskPtr>*> running ABSL_GUARDED_BY(mutex);
    bool stopping ABSL_GUARDED_BY(mutex) = false;
    // A lane is watching `changes`, so nobody needs waking.
    bool watched ABSL_GUARDED_BY(mutex) = false;
    // Tasks that fit may pass those that lack memory, from this time on.
    Time passing_from ABSL_GUARDED_BY(mutex) = Time::max();
    // With this many lanes at work, another joins only for a backlog. Each one polls
    // its stream, so more of them with thinner batches would take cores from the network.
    size_t enough = std::numeric_limits<size_t>::max();
    size_t backlog = 0;
    std::atomic<uint64_t> changes = 0;

    // Has a lane look at the tasks again.
    void Notify() ABSL_LOCKS_EXCLUDED(mutex);
  };

  // Replaces the lane's last batch with its next one, which is empty when it is time to stop.
  void Take(Queue& queue, std::vector<TaskPtr>& batch);
  void PickSmall(Queue& queue, std::vector<TaskPtr>& batch) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(queue.mutex);
  void PickLarge(Queue& queue, std::vector<TaskPtr>& batch) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(queue.mutex);
  void TendBlockedTasks();
  void Serve(int lane);

  const Options& options_;
  const Duration spin_;
  Runner& runner_;
  Queue small_;
  const std::shared_ptr<Queue> large_ = std::make_shared<Queue>();
  std::vector<std::jthread> lanes_;
};

}  // namespace normd::engine

#endif  // SERVER_ENGINE_SCHEDULER_H_
