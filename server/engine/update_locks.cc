#include "server/engine/update_locks.h"

#include "normd/kernels/status.h"

namespace normd::engine {

void UpdateLocks::TryStart(uint64_t number, std::vector<JobPtr>& ready) {
  Turn& turn = turns_.at(number);
  if (turn.missing_ranks > 0) return;
  for (const Tensor& tensor : turn.tensors) {
    const Lock& lock = locks_.at(tensor);
    if (lock.holder != 0 || *lock.turns.begin() != number) return;
  }
  for (const Tensor& tensor : turn.tensors) locks_.at(tensor).holder = number;
  for (JobPtr& job : std::exchange(turn.waiting, {})) ready.push_back(std::move(job));
}

absl::StatusOr<std::vector<JobPtr>> UpdateLocks::Enter(const JobPtr& job) {
  const std::vector<Tensor> tensors = job->attachments.Updated();
  std::vector<JobPtr> ready;
  if (tensors.empty()) ready.push_back(job);
  if (tensors.empty() && !job->group) return ready;
  const MutexLock lock(mutex_);
  uint64_t number = ++last_turn_;
  if (job->group) number = turn_of_group_.try_emplace(job->group.get(), number).first->second;
  const int ranks = job->request().sync.value_or(Rank{.size = 1}).size;
  Turn& turn = turns_.try_emplace(number, Turn{ranks}).first->second;
  for (const Tensor& tensor : tensors) {
    if (turn.tensors.contains(tensor))
      return Invalid(
          "another rank updates the same handle; expected running statistics for each rank");
  }
  job->update_turn = number;
  ++turn.jobs;
  --turn.missing_ranks;
  if (!tensors.empty()) turn.waiting.push_back(job);
  for (const Tensor& tensor : tensors) {
    turn.tensors.insert(tensor);
    locks_[tensor].turns.insert(number);
  }
  TryStart(number, ready);
  return ready;
}

std::vector<JobPtr> UpdateLocks::Leave(const Job& job) {
  std::vector<JobPtr> ready;
  if (job.update_turn == 0) return ready;
  const MutexLock lock(mutex_);
  if (--turns_.at(job.update_turn).jobs > 0) return ready;
  const std::set<Tensor> tensors = std::move(turns_.at(job.update_turn).tensors);
  turns_.erase(job.update_turn);
  turn_of_group_.erase(job.group.get());
  for (const Tensor& tensor : tensors) {
    Lock& freed = locks_.at(tensor);
    freed.turns.erase(job.update_turn);
    if (freed.holder == job.update_turn) freed.holder = 0;
    if (freed.turns.empty()) {
      locks_.erase(tensor);
    } else {
      TryStart(*freed.turns.begin(), ready);
    }
  }
  return ready;
}

std::vector<std::pair<JobPtr, absl::Status>> UpdateLocks::Purge(
    const std::function<absl::Status(const Job&)>& veto) {
  std::vector<std::pair<JobPtr, absl::Status>> ended;
  const MutexLock lock(mutex_);
  for (auto& [number, turn] : turns_) {
    std::erase_if(turn.waiting, [&](const JobPtr& job) {
      absl::Status status = veto(*job);
      return !status.ok() && ended.emplace_back(job, std::move(status)).first;
    });
  }
  return ended;
}

}  // namespace normd::engine
