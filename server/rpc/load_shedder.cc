#include "server/rpc/load_shedder.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_cat.h"
#include "server/base/budget.h"

namespace normd::rpc {

absl::StatusOr<LoadShedder::Ticket> LoadShedder::Admit(const std::string& identity, Time now,
                                                       Time deadline) {
  if (deadline == Time::max() || deadline <= now) return Ticket();
  const Duration allowed = deadline - now;
  const auto power_of_four = static_cast<int>(std::bit_width<uint64_t>(allowed.count()) / 2);
  const MutexLock lock(mutex_);
  const auto found = groups_.try_emplace({identity, power_of_four}).first;
  Group& group = found->second;
  // Calls may use half of the time that the quickest had to spare. The rest absorbs their spread.
  const Duration target = (allowed + (group.quickest < allowed ? group.quickest : Duration())) / 2;
  if (group.has_been_late && group.open >= kAlwaysAdmitted &&
      group.time_per_call * (group.open + 1) > target) {
    return Busy(absl::StrCat("the server is overloaded, and behind ", group.open,
                             " others the call would miss its deadline"));
  }
  return Ticket{found, ++group.open, now, allowed};
}

void LoadShedder::Finish(const Ticket& ticket, absl::StatusCode code, Time now) {
  if (ticket.open == 0) return;
  const MutexLock lock(mutex_);
  Group& group = ticket.group->second;
  const auto learn = [&](Duration sample) {
    const bool first = group.time_per_call == Duration::zero();
    group.time_per_call += (sample - group.time_per_call) / (first ? 1 : 8);
  };
  if (code == absl::StatusCode::kOk) {
    group.quickest = std::min(group.quickest, now - ticket.started);
    learn((now - ticket.started) / ticket.open);
  } else if (code == absl::StatusCode::kDeadlineExceeded && ticket.open > kAlwaysAdmitted) {
    group.has_been_late = true;
    // It would have taken longer still, so it can only raise the estimate.
    learn(std::max(group.time_per_call, ticket.allowed / ticket.open));
  }
  if (--group.open == 0) groups_.erase(ticket.group);
}

}  // namespace normd::rpc
