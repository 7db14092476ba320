#ifndef SERVER_RPC_ARRIVAL_GATE_H_
#define SERVER_RPC_ARRIVAL_GATE_H_

#include <list>

#include "server/base/budget.h"
#include "server/base/fair_queue.h"
#include "server/base/mutex.h"

namespace normd::rpc {

// Limits what is being read at once. gRPC buffers all of a message as soon as it is asked for, so
// without this the memory of calls that have not even been looked at would have no bound.
//
// A request may have any size, and takes a slot. A chunk has a known limit, and takes that many
// bytes of a second budget, to which slow requests move too. Each budget keeps a part for
// identities that hold none of it. Thread-safe.
class ArrivalGate {
 public:
  struct Options {
    int slots = 16;
    int slots_per_caller = 8;
    Duration timeout = std::chrono::seconds(60);
    int max_waiting = 4096;

    int spare_slots() const { return (slots + 3) / 4; }
  };

  class Reader {
   public:
    virtual ~Reader() = default;
    virtual bool paused() const = 0;
    // These two are called with no lock held.
    virtual void OnSlot() = 0;
    // It has lost its slot, perhaps before OnSlot has returned, or else its place in the line.
    virtual void OnRefused(const absl::Status& cause, bool had_slot) = 0;
  };

  ArrivalGate(const Options& options, size_t message_bytes, double identity_share, Clock clock);

  // The reader gets OnSlot now or when its turn comes. `chunk_bytes` is 0 for a request.
  void Enter(const std::shared_ptr<Reader>& reader, const Caller& caller, size_t chunk_bytes = 0);
  // Gives back what the reader holds, if anything.
  void Leave(const Reader* reader);
  // The network threads take all calls' steps in the order of arrival, so one identity's many calls
  // would delay each step of another's. While identities with shares compete, a request that has
  // been read may therefore keep its slot for a moment. If so, call Leave once it is answered.
  bool KeepUntilAnswered(const Reader* reader);
  // Returns whether the reader was still waiting; if so, it never gets a slot.
  bool Withdraw(const Reader* reader);
  void Tick();

  const Options& options() const { return options_; }
  size_t waiting() const;

 private:
  struct Entry {
    std::shared_ptr<Reader> reader;
    Caller caller;
    size_t bytes = 0;  // 0 for one that takes a slot.
    Charge charge;
    Time since;
    bool is_read = false;
  };
  using Entries = std::list<Entry>;
  using Readers = std::vector<std::shared_ptr<Reader>>;

  Choice TakeRoom(Entry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Lets in all for whom there is room, and returns them.
  Readers Admit() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Entries::iterator Find(const Reader* reader) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void UncountSlot(const Entry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool IsInTheWay(const Entry& entry) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Options options_;
  const size_t message_bytes_;
  const double identity_share_;
  const Clock clock_;
  Budget slots_;
  Budget bytes_;
  mutable Mutex mutex_;
  FairQueue<Entry> requests_ ABSL_GUARDED_BY(mutex_);
  FairQueue<Entry> chunks_ ABSL_GUARDED_BY(mutex_);
  Entries reading_ ABSL_GUARDED_BY(mutex_);  // The newest comes first.
  std::unordered_map<uint64_t, int> slots_by_connection_ ABSL_GUARDED_BY(mutex_);
  std::string last_identity_ ABSL_GUARDED_BY(mutex_);
  Time competing_until_ ABSL_GUARDED_BY(mutex_);
};

// What a paused call is told when it loses what it holds.
inline absl::Status Paused() {
  return Busy("the caller has paused for 1 s, and other calls need what this one holds");
}

}  // namespace normd::rpc

#endif  // SERVER_RPC_ARRIVAL_GATE_H_
