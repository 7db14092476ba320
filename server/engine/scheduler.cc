#include "server/engine/scheduler.h"

#include <algorithm>
#include <map>
#include <set>

namespace normd::engine {
namespace {

// At first nothing passes a task that lacks memory, or a run of smaller ones could starve it. If
// the memory does not come, a parked rank or a slow caller has it, and the others get a turn.
constexpr auto kRightOfWay = std::chrono::milliseconds(500);
constexpr auto kPassingTurn = std::chrono::milliseconds(1500);

}  // namespace

Scheduler::Scheduler(const Options& options, Duration spin, Runner& runner)
    : options_(options), spin_(spin), runner_(runner) {
  small_.enough = 2;
  small_.backlog = std::min(16, options.max_batch_size);
}

void Scheduler::Start() {
  for (int lane = 0; lane < options_.small_streams + options_.large_streams; ++lane)
    lanes_.emplace_back([this, lane] { Serve(lane); });
}

void Scheduler::Stop() {
  for (Queue* queue : {&small_, large_.get()}) {
    const MutexLock lock(queue->mutex);
    queue->stopping = true;
    queue->ready.notify_all();
  }
  lanes_.clear();
}

void Scheduler::Queue::Notify() {
  bool wake = false;
  {
    const MutexLock lock(mutex);
    if (tasks.empty() && resumed.empty()) return;
    wake = !watched && (running.size() < enough || tasks.size() >= backlog);
  }
  ++changes;
  if (wake) ready.notify_one();
}

std::function<void()> Scheduler::MemoryListener() const {
  return [weak = std::weak_ptr(large_)] {
    if (const auto queue = weak.lock()) queue->Notify();
  };
}

void Scheduler::Enqueue(TaskPtr task) {
  const Task& added = *task;
  Queue& queue = added.small ? small_ : *large_;
  {
    const MutexLock lock(queue.mutex);
    queue.tasks.Push(added.caller, added.work, std::move(task));
  }
  queue.Notify();
}

void Scheduler::Resume(TaskPtr task) {
  {
    const MutexLock lock(large_->mutex);
    large_->resumed.push_back(std::move(task));
  }
  large_->Notify();
}

void Scheduler::Tick() {
  std::vector<std::pair<TaskPtr, absl::Status>> dropped;
  const auto vetoed = [&](const TaskPtr& task) {
    absl::Status veto = runner_.Veto(*task);
    return !veto.ok() && dropped.emplace_back(task, std::move(veto)).first;
  };
  for (Queue* queue : {&small_, large_.get()}) {
    const MutexLock lock(queue->mutex);
    std::erase_if(queue->resumed, vetoed);
    queue->tasks.EraseIf(vetoed);
    for (const std::vector<TaskPtr>* batch : queue->running) {
      for (const TaskPtr& task : *batch) {
        if (!runner_.Veto(*task).ok()) task->stop = true;
      }
    }
  }
  for (const auto& [task, veto] : dropped) runner_.Drop(task, veto);
  TendBlockedTasks();
  large_->Notify();
}

void Scheduler::TendBlockedTasks() {
  bool pool_is_full = false;
  std::set<std::string> over_their_share;
  {
    Queue& queue = *large_;
    const MutexLock lock(queue.mutex);
    queue.tasks.Pop([&](const TaskPtr& task) {
      pool_is_full |= task->room == Room::kPoolIsFull;
      if (task->room == Room::kShareIsFull) over_their_share.insert(task->caller.identity);
      return Choice::kSkip;
    });
    const Time now = options_.clock();
    const bool memory_is_coming = pool_is_full && !queue.running.empty();
    if (!pool_is_full && over_their_share.empty()) {
      queue.passing_from = Time::max();
    } else if (queue.passing_from == Time::max() || now - queue.passing_from >= kPassingTurn ||
               (now < queue.passing_from && memory_is_coming)) {
      queue.passing_from = now + kRightOfWay;
    }
  }
  if (pool_is_full) options_.reclaim(nullptr);
  for (const std::string& identity : over_their_share) options_.reclaim(&identity);
}

void Scheduler::PickSmall(Queue& queue, std::vector<TaskPtr>& batch) const {
  size_t bytes = 0;
  size_t work = 0;
  const auto fits = [&](const TaskPtr& task) {
    bytes += task->batch_bytes;
    work += task->batch_work;
    return std::max(bytes, work) <= options_.max_batch_bytes ? Choice::kTake : Choice::kStop;
  };
  while (std::ssize(batch) < options_.max_batch_size) {
    std::optional<TaskPtr> task = queue.tasks.Pop(fits);
    if (!task) return;
    batch.push_back(*std::move(task));
  }
}

void Scheduler::PickLarge(Queue& queue, std::vector<TaskPtr>& batch) const {
  if (!queue.resumed.empty()) {
    batch.push_back(std::move(queue.resumed.front()));
    queue.resumed.pop_front();
    return;
  }
  const size_t most_lanes = ShareOf(options_.large_streams, options_.identity_share);
  std::map<std::string_view, size_t> lanes;
  for (const std::vector<TaskPtr>* other : queue.running) ++lanes[other->front()->caller.identity];
  const bool may_pass = options_.clock() >= queue.passing_from;
  std::optional<TaskPtr> picked = queue.tasks.Pop([&](const TaskPtr& task) {
    if (lanes[task->caller.identity] >= most_lanes) return Choice::kSkipIdentity;
    task->room = runner_.Reserve(*task);
    if (task->room == Room::kReserved) return Choice::kTake;
    if (may_pass) return Choice::kSkip;
    return task->room == Room::kShareIsFull ? Choice::kSkipIdentity : Choice::kStop;
  });
  if (picked) batch.push_back(*std::move(picked));
}

void Scheduler::Take(Queue& queue, std::vector<TaskPtr>& batch) {
  {
    const MutexLock lock(queue.mutex);
    std::erase(queue.running, &batch);
  }
  batch.clear();
  const Time awake_until = Now() + spin_;
  queue.mutex.Lock();
  while (!queue.stopping) {
    &queue == &small_ ? PickSmall(queue, batch) : PickLarge(queue, batch);
    if (!batch.empty()) {
      queue.running.push_back(&batch);
      break;
    }
    if (queue.watched || queue.running.size() >= queue.enough || Now() >= awake_until) {
      queue.mutex.Wait(queue.ready);
      continue;
    }
    queue.watched = true;
    const uint64_t seen = queue.changes;
    queue.mutex.Unlock();
    while (queue.changes == seen && Now() < awake_until) Relax();
    queue.mutex.Lock();
    queue.watched = false;
  }
  const bool more = !queue.tasks.empty() || !queue.resumed.empty();
  queue.mutex.Unlock();
  if (more) queue.Notify();
}

void Scheduler::Serve(int lane) {
  Queue& queue = lane < options_.small_streams ? small_ : *large_;
  std::vector<TaskPtr> batch;
  for (Take(queue, batch); !batch.empty(); Take(queue, batch)) runner_.Run(lane, batch);
}

}  // namespace normd::engine
