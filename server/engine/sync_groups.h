#ifndef SERVER_ENGINE_SYNC_GROUPS_H_
#define SERVER_ENGINE_SYNC_GROUPS_H_

#include <map>
#include <memory>
#include <tuple>
#include <vector>

#include "server/base/mutex.h"
#include "server/engine/job.h"

namespace normd::engine {

// Where the ranks of synchronized batch norms meet. It runs nothing itself:
// each call says which parked jobs may go on, and which must end. Thread-safe.
class SyncGroups {
 public:
  static constexpr int kMaxRanks = 4096;

  struct Outcome {
    std::vector<JobPtr> resumed;
    std::vector<std::pair<JobPtr, absl::Status>> failed;
  };

  explicit SyncGroups(const Options& options)
      : timeout_(options.sync_timeout),
        slots_("--max-sync-groups", options.max_sync_groups, options.identity_share) {}

  static absl::Status Validate(const Rank& rank);

  // Sets job->group. After an error, `outcome` may hold the group's other jobs.
  absl::Status Join(const JobPtr& job, Time now, Outcome& outcome);
  // The job has its shard. The last rank to come merges them.
  Outcome Park(const JobPtr& job);
  // A rank that has joined, or one that never will, cannot go on.
  Outcome Abandon(const Job& job, const absl::Status& cause);
  Outcome Refuse(const Rank& rank, Pass pass, const absl::Status& cause, Time now);
  // Fails the groups whose time is up, or with an error, all of them.
  Outcome Expire(Time now, const absl::Status& everything = absl::OkStatus());

  // The group's failure, if it has failed.
  absl::Status Failure(const SyncGroup& group) const;

 private:
  using Key = std::tuple<std::string, uint64_t, Pass, std::string>;

  absl::StatusOr<std::shared_ptr<SyncGroup>> Find(const Rank& rank, Pass pass, Time now)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Fail(SyncGroup& group, const absl::Status& cause, Outcome& outcome)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Duration timeout_;
  Budget slots_;
  mutable Mutex mutex_;  // Also guards every SyncGroup.
  std::map<Key, std::pair<std::shared_ptr<SyncGroup>, Charge>> groups_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace normd::engine

#endif  // SERVER_ENGINE_SYNC_GROUPS_H_
