#ifndef SERVER_RPC_ARRIVAL_GATE_H_
#define SERVER_RPC_ARRIVAL_GATE_H_

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "absl/status/status.h"
#include "server/base/caller.h"
#include "server/base/clock.h"
#include "server/base/mutex.h"

namespace normd::rpc {

// Limits how many messages are being read at once. gRPC buffers all of a
// message as soon as it is asked for, so without this the memory of calls that
// have not even been looked at would have no bound. Thread-safe.
//
// So that stalled callers cannot hold every slot, a slow message moves to a second
// set of as many. If that is full too, it must soon give way to those who wait.
// An identity that holds no slot does not wait even for that: it takes one of a few spare slots.
//
// The network threads take the steps of all calls in the order of arrival, so one identity's many
// calls delay every step of another's. While identities with a share compete, a call that has been
// read therefore counts against its identity's slots until it is answered.
class ArrivalGate {
 public:
  struct Options {
    int slots = 16;
    int slots_per_caller = 8;
    Duration timeout = std::chrono::seconds(60);
    int max_waiting = 4096;

    int spare_slots() const { return (slots + 3) / 4; }
  };

  static constexpr auto kSlowAfter = std::chrono::seconds(1);
  static constexpr auto kEvictAfter = std::chrono::seconds(5);
  // Identities compete for this long after one of them has entered behind another.
  static constexpr auto kCompeteFor = std::chrono::milliseconds(100);
  // A call that takes longer waits for something other than the network threads.
  static constexpr auto kCountAnswerFor = std::chrono::milliseconds(100);

  // Both are called with no lock held.
  class Reader {
   public:
    virtual ~Reader() = default;
    virtual void OnSlot() = 0;
    // It has lost its slot, perhaps before OnSlot has returned, or else its place in the line.
    virtual void OnRefused(const absl::Status& cause, bool had_slot) = 0;
  };

  ArrivalGate(const Options& options, double identity_share, Clock clock);

  // The reader gets a slot now or when its turn comes. The identity that holds the fewest slots
  // goes first, and among its connections, the one that holds the fewest.
  void Enter(const std::shared_ptr<Reader>& reader, const Caller& caller);
  // Gives back the reader's slot, if it has one.
  void Leave(const Reader* reader);
  // Returns whether the reader was still waiting; if so, it never gets a slot.
  bool Withdraw(const Reader* reader, const Caller& caller);
  // Says that a call now waits for its answer. If this returns a number, pass that to Answered.
  std::optional<uint64_t> AwaitAnswer(const Caller& caller);
  void Answered(const Caller& caller, uint64_t number);
  void Tick();

  const Options& options() const { return options_; }
  size_t waiting() const;

 private:
  struct Counts {
    int holding = 0;
    int waiting = 0;
  };
  struct Identity;

  struct Entry {
    std::shared_ptr<Reader> reader;
    Identity* identity;
    std::pair<const uint64_t, Counts>* connection;
    Time since;
    bool slow = false;
  };
  using Line = std::list<Entry>;

  struct Identity {
    int holding = 0;
    int slow = 0;  // Of those that it holds.
    uint64_t last_admission = 0;
    std::unordered_map<uint64_t, Counts> connections;
    Line waiting;
    std::map<uint64_t, Time> unanswered;
  };

  // The entry that should get the next slot, or nothing if each is over a limit of its own.
  std::optional<Line::iterator> Next() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Fills the free slots, and returns those who got one.
  std::vector<std::shared_ptr<Reader>> Admit() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::shared_ptr<Reader> Remove(Line& line, Line::iterator entry)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Takes out the newest waiting call of the identity's connection that has the most.
  std::shared_ptr<Reader> Shed(Identity& identity) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Options options_;
  const bool has_shares_;
  const int slots_per_identity_;
  const size_t waiting_per_identity_;
  const Clock clock_;
  mutable Mutex mutex_;
  std::map<std::string, Identity> identities_ ABSL_GUARDED_BY(mutex_);
  // The identities that have calls waiting.
  std::vector<Identity*> in_line_ ABSL_GUARDED_BY(mutex_);
  Line holding_ ABSL_GUARDED_BY(mutex_);
  uint64_t admissions_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t answers_ ABSL_GUARDED_BY(mutex_) = 0;
  const Identity* last_to_enter_ ABSL_GUARDED_BY(mutex_) = nullptr;
  Time compete_until_ ABSL_GUARDED_BY(mutex_);
  int waiting_ ABSL_GUARDED_BY(mutex_) = 0;
  int slow_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace normd::rpc

#endif  // SERVER_RPC_ARRIVAL_GATE_H_
