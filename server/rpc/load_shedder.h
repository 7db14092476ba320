#ifndef SERVER_RPC_LOAD_SHEDDER_H_
#define SERVER_RPC_LOAD_SHEDDER_H_

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "server/base/clock.h"
#include "server/base/mutex.h"

namespace normd::rpc {

// Refuses the calls that would miss their deadlines, before any work is spent on them.
//
// An identity's calls with like deadlines form a group. By Little's law, a new call will take the
// group's time for each call, times its open calls, wherever the bottleneck is. Nothing is refused
// until a call has really been late, and a group that falls idle is forgotten. Thread-safe.
class LoadShedder {
 private:
  struct Group {
    int open = 0;
    bool has_been_late = false;
    Duration time_per_call{};
    Duration quickest = Duration::max();
  };
  using Groups = std::map<std::pair<std::string, int>, Group>;

 public:
  struct Ticket {
    Groups::iterator group;
    int open = 0;  // The group's calls once this one had come. 0 for a call without a deadline.
    Time started;
    Duration allowed{};
  };

  // So few calls at once are no overload, and they keep the estimate current.
  static constexpr int kAlwaysAdmitted = 4;

  absl::StatusOr<Ticket> Admit(const std::string& identity, Time now, Time deadline);
  // Call it once for each ticket. Only success and a missed deadline say anything about the load.
  void Finish(const Ticket& ticket, absl::StatusCode code, Time now);

 private:
  Mutex mutex_;
  Groups groups_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace normd::rpc

#endif  // SERVER_RPC_LOAD_SHEDDER_H_
