#ifndef SERVER_ENGINE_UPDATE_LOCKS_H_
#define SERVER_ENGINE_UPDATE_LOCKS_H_

#include <functional>
#include <map>
#include <set>
#include <vector>

#include "server/base/mutex.h"
#include "server/engine/job.h"

namespace normd::engine {

// Lets one job at a time update a resident tensor, in the order in which the jobs came, so that no
// update is lost. Thread-safe.
//
// The ranks of a sync group wait for each other, so they take one turn together, which dates from
// the first of them. A turn takes all its tensors at once, and waits only for earlier turns and
// running ones. So turns cannot deadlock, and every rank applies its steps in the same order.
class UpdateLocks {
 public:
  // Gives the jobs that may start now. If `job` is not one, it comes back from a later call.
  absl::StatusOr<std::vector<JobPtr>> Enter(const JobPtr& job);
  // For any job that ends. Gives the jobs that may now start.
  std::vector<JobPtr> Leave(const Job& job);
  // Takes out the waiting jobs that `veto` fails.
  std::vector<std::pair<JobPtr, absl::Status>> Purge(
      const std::function<absl::Status(const Job&)>& veto);

 private:
  using Tensor = store::Residents::EntryPtr;

  struct Turn {
    int missing_ranks;
    int jobs = 0;  // Those that have entered and not left.
    std::vector<JobPtr> waiting;
    std::set<Tensor> tensors;
  };

  struct Lock {
    std::set<uint64_t> turns;
    uint64_t holder = 0;
  };

  void TryStart(uint64_t number, std::vector<JobPtr>& ready) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex mutex_;
  uint64_t last_turn_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<uint64_t, Turn> turns_ ABSL_GUARDED_BY(mutex_);
  std::map<const SyncGroup*, uint64_t> turn_of_group_ ABSL_GUARDED_BY(mutex_);
  std::map<Tensor, Lock> locks_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace normd::engine

#endif  // SERVER_ENGINE_UPDATE_LOCKS_H_
