#include "server/engine/sync_groups.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_format.h"
#include "normd/kernels/shards.h"
#include "normd/kernels/status.h"
#include "server/base/budget.h"
#include "server/base/quote.h"

namespace normd::engine {

struct SyncGroup {
  std::tuple<std::string, uint64_t, Pass, std::string> key;
  int size;
  // A group that fails sooner stays until then, to tell its late ranks at once.
  Time expires;
  std::vector<std::string> traits;  // Of the first rank to join,
  int first_rank = 0;               // which was this one.
  std::set<int> joined;
  std::map<int, JobPtr> parked;
  bool complete = false;
  absl::Status failure;
};

namespace {

// What ranks must agree on to get the same statistics.
std::vector<std::string> Traits(const Job& job) {
  const Descriptor& norm = job.request().spec.norm;
  const ShardExtents& extents = job.problem().shard_extents();
  return {absl::StrCat("size ", job.request().sync.value_or(Rank{}).size),
          absl::StrCat("norm.kind ", Name(norm.kind)),
          absl::StrCat(extents.samples, " samples (N) in x.shape"),
          absl::StrCat(extents.channels, " channels (C) in x.shape"),
          absl::StrCat("norm.groups ", extents.groups),
          absl::StrFormat("norm.epsilon %.15g", norm.epsilon),
          job.problem().has(kSavedMean) ? "saved statistics" : "no saved statistics"};
}

absl::Status Missing(const SyncGroup& group) {
  constexpr int kNamed = 8;
  const bool all_joined = std::ssize(group.joined) == group.size;
  std::string ranks;
  int count = 0;
  for (int rank = 0; rank < group.size; ++rank) {
    if (all_joined ? group.parked.contains(rank) : group.joined.contains(rank)) continue;
    if (++count <= kNamed) absl::StrAppend(&ranks, count > 1 ? ", " : "", rank);
  }
  if (count > kNamed) absl::StrAppend(&ranks, " and ", count - kNamed, " more");
  return absl::DeadlineExceededError(
      absl::StrCat(count == 1 ? "rank " : "ranks ", ranks, " of ", group.size,
                   all_joined ? " did not get to run in time" : " did not come in time"));
}

absl::Status Blame(int rank, const absl::Status& cause) {
  return absl::AbortedError(absl::StrCat("rank ", rank, " dropped out: ", cause.message()));
}

int RankOf(const Job& job) { return job.request().sync.value_or(Rank{}).rank; }

}  // namespace

absl::Status SyncGroups::Validate(const Rank& rank) {
  if (rank.group_id.empty() || rank.group_id.size() > 128) {
    return Invalid("sync.group_id has ", rank.group_id.size(), " bytes; expected 1 to 128");
  }
  if (rank.size < 1 || rank.size > kMaxRanks)
    return Invalid("sync.size is ", rank.size, "; expected 1 to ", kMaxRanks);
  if (rank.rank < 0 || rank.rank >= rank.size) {
    return Invalid("sync.rank is ", rank.rank, "; expected 0 to ", rank.size - 1);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<SyncGroup>> SyncGroups::Find(const Rank& rank, Pass pass, Time now) {
  const Key key{rank.group_id, rank.sequence, pass, rank.identity};
  if (const auto found = groups_.find(key); found != groups_.end()) {
    const std::shared_ptr<SyncGroup>& group = found->second.first;
    // A rank that comes back to a failed group is trying again.
    if (group->failure.ok() || !group->joined.contains(rank.rank)) return group;
    groups_.erase(found);
  }
  absl::StatusOr<Charge> slot = slots_.Take(rank.identity, 1);
  if (!slot.ok()) {
    // Failed groups stay only as a courtesy to their late ranks.
    std::erase_if(groups_, [](const auto& entry) { return !entry.second.first->failure.ok(); });
    NORMD_ASSIGN_OR_RETURN(slot, slots_.Take(rank.identity, 1));
  }
  auto group = std::make_shared<SyncGroup>(SyncGroup{key, rank.size, now + timeout_});
  groups_[key] = {group, *std::move(slot)};
  return group;
}

absl::Status SyncGroups::Join(const JobPtr& job, Time now, Outcome& outcome) {
  const Request& request = job->request();
  const Rank rank = request.sync.value_or(Rank{});
  const std::vector<std::string> traits = Traits(*job);
  const MutexLock lock(mutex_);
  NORMD_ASSIGN_OR_RETURN(const std::shared_ptr<SyncGroup> group,
                         Find(rank, request.spec.pass, now));
  if (group->traits.empty())
    std::tie(group->traits, group->first_rank) = std::tie(traits, rank.rank);
  if (!group->joined.insert(rank.rank).second) {
    Fail(*group, Invalid("rank ", rank.rank, " came twice"), outcome);
  } else if (traits != group->traits) {
    const auto [own, first] = std::ranges::mismatch(traits, group->traits);
    Fail(*group,
         Invalid("rank ", rank.rank, " has ", *own, ", but rank ", group->first_rank, " has ",
                 *first),
         outcome);
  }
  if (!group->failure.ok()) return group->failure;
  if (request.deadline != Time::max()) {
    // Early enough for the error, which names the missing ranks, to arrive
    // before the caller gives up.
    const Duration margin =
        std::min<Duration>((request.deadline - now) / 4, std::chrono::milliseconds(250));
    group->expires = std::min(group->expires, request.deadline - margin);
  }
  job->group = group;
  return absl::OkStatus();
}

SyncGroups::Outcome SyncGroups::Park(const JobPtr& job) {
  Outcome outcome;
  SyncGroup& group = *job->group;
  {
    const MutexLock lock(mutex_);
    if (!group.failure.ok()) return {.failed = {{job, group.failure}}};
    group.parked[RankOf(*job)] = job;
    if (std::ssize(group.parked) < group.size) return {};
    for (const auto& [rank, parked] : std::exchange(group.parked, {}))
      outcome.resumed.push_back(parked);
    // After the last exchange, no rank depends on another.
    group.complete =
        job->problem().pass() == Pass::kForward || job->phase().pass() == Pass::kGradientSums;
    if (group.complete) groups_.erase(group.key);
  }
  std::vector<Partial> merged(job->Shard().size());
  for (const JobPtr& member : outcome.resumed)
    MergeShard(job->phase().pass(), member->Shard(), absl::MakeSpan(merged));
  for (const JobPtr& member : outcome.resumed) member->Advance(merged);
  return outcome;
}

void SyncGroups::Fail(SyncGroup& group, const absl::Status& cause, Outcome& outcome) {
  if (group.complete || !group.failure.ok()) return;
  group.failure = {cause.code(),
                   absl::StrCat("sync group ", Quote(std::get<0>(group.key)), ", sequence ",
                                std::get<1>(group.key), ": ", cause.message())};
  for (const auto& [rank, job] : std::exchange(group.parked, {}))
    outcome.failed.emplace_back(job, group.failure);
}

SyncGroups::Outcome SyncGroups::Abandon(const Job& job, const absl::Status& cause) {
  Outcome outcome;
  const MutexLock lock(mutex_);
  if (job.group) Fail(*job.group, Blame(RankOf(job), cause), outcome);
  return outcome;
}

SyncGroups::Outcome SyncGroups::Refuse(const Rank& rank, Pass pass, const absl::Status& cause,
                                       Time now) {
  Outcome outcome;
  const MutexLock lock(mutex_);
  // A call whose own rank makes no sense does not get to start a group.
  if (!Validate(rank).ok() &&
      !groups_.contains({rank.group_id, rank.sequence, pass, rank.identity}))
    return outcome;
  if (const auto group = Find(rank, pass, now); group.ok()) {
    (*group)->joined.insert(rank.rank);
    Fail(**group, Blame(rank.rank, cause), outcome);
  }
  return outcome;
}

SyncGroups::Outcome SyncGroups::Expire(Time now, const absl::Status& everything) {
  Outcome outcome;
  const MutexLock lock(mutex_);
  for (auto entry = groups_.begin(); entry != groups_.end();) {
    SyncGroup& group = *entry->second.first;
    if (!everything.ok()) Fail(group, everything, outcome);
    if (now >= group.expires && group.failure.ok()) Fail(group, Missing(group), outcome);
    entry = now >= group.expires ? groups_.erase(entry) : std::next(entry);
  }
  return outcome;
}

absl::Status SyncGroups::Failure(const SyncGroup& group) const {
  const MutexLock lock(mutex_);
  return group.failure;
}

}  // namespace normd::engine
