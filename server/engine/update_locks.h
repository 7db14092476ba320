#ifndef SERVER_ENGINE_UPDATE_LOCKS_H_
#define SERVER_ENGINE_UPDATE_LOCKS_H_

#include <functional>
#include <list>
#include <map>
#include <vector>

#include "server/base/mutex.h"
#include "server/engine/job.h"

namespace normd::engine {

// Lets one job at a time update a resident tensor, so that no update is lost.
// A job takes all its tensors at once, so none can deadlock. Thread-safe.
class UpdateLocks {
 public:
  // Whether the job may start now. If not, Leave or Purge gives it back later.
  bool Enter(const JobPtr& job);
  // For any job that ends. Gives the jobs that may now start.
  std::vector<JobPtr> Leave(const Job& job);
  // Takes out the waiting jobs that `veto` fails.
  std::vector<std::pair<JobPtr, absl::Status>> Purge(
      const std::function<absl::Status(const Job&)>& veto);

 private:
  bool TryTake(const Job& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex mutex_;
  std::map<store::Residents::EntryPtr, const Job*> holders_ ABSL_GUARDED_BY(mutex_);
  std::list<JobPtr> waiting_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace normd::engine

#endif  // SERVER_ENGINE_UPDATE_LOCKS_H_
