#include "server/engine/update_locks.h"

#include <algorithm>

namespace normd::engine {

bool UpdateLocks::TryTake(const Job& job) {
  const auto entries = job.attachments.Updated();
  for (const auto& entry : entries) {
    if (holders_.contains(entry)) return false;
  }
  for (const auto& entry : entries) holders_[entry] = &job;
  return true;
}

bool UpdateLocks::Enter(const JobPtr& job) {
  if (job->attachments.Updated().empty()) return true;
  const MutexLock lock(mutex_);
  if (TryTake(*job)) return true;
  waiting_.push_back(job);
  return false;
}

std::vector<JobPtr> UpdateLocks::Leave(const Job& job) {
  std::vector<JobPtr> ready;
  if (job.attachments.Updated().empty()) return ready;
  const MutexLock lock(mutex_);
  if (std::erase_if(holders_, [&](const auto& held) { return held.second == &job; }) == 0)
    return ready;
  for (auto next = waiting_.begin(); next != waiting_.end();) {
    const bool taken = TryTake(**next);
    if (taken) ready.push_back(*next);
    next = taken ? waiting_.erase(next) : std::next(next);
  }
  return ready;
}

std::vector<std::pair<JobPtr, absl::Status>> UpdateLocks::Purge(
    const std::function<absl::Status(const Job&)>& veto) {
  std::vector<std::pair<JobPtr, absl::Status>> ended;
  const MutexLock lock(mutex_);
  waiting_.remove_if([&](const JobPtr& job) {
    absl::Status status = veto(*job);
    return !status.ok() && ended.emplace_back(job, std::move(status)).first;
  });
  return ended;
}

}  // namespace normd::engine
