#ifndef SERVER_RPC_ARRIVAL_GATE_H_
#define SERVER_RPC_ARRIVAL_GATE_H_

#include <list>
#include <memory>
#include <string>

#include "server/engine/request.h"
#include "server/mutex.h"

namespace normd::rpc {

// Limits how many messages are being read at once. gRPC buffers all of a
// message as soon as it is asked for, so without this the memory of calls that
// have not even been looked at would have no bound. Thread-safe.
class ArrivalGate {
 public:
  struct Options {
    int slots = 16;
    int slots_per_caller = 8;
    engine::Duration timeout = std::chrono::seconds(60);
  };

  // Both are called with no lock held.
  class Guest {
   public:
    virtual ~Guest() = default;
    virtual void OnSlot() = 0;
    // It has held its slot for too long, and has lost it.
    virtual void OnTimeout() = 0;
  };

  ArrivalGate(const Options& options, engine::Clock clock)
      : options_(options), clock_(std::move(clock)) {}

  // The guest gets a slot now or when its turn comes.
  void Enter(const std::shared_ptr<Guest>& guest, std::string caller);
  // Gives back the guest's slot, if it has one.
  void Leave(const Guest* guest);
  // Returns whether the guest was still waiting; if so, it never gets a slot.
  bool Withdraw(const Guest* guest);
  void Tick();

 private:
  struct Entry {
    std::shared_ptr<Guest> guest;
    std::string caller;
    engine::Time since;
  };

  bool HasSlotFor(const std::string& caller) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Options options_;
  const engine::Clock clock_;
  Mutex mutex_;
  std::list<Entry> holding_ ABSL_GUARDED_BY(mutex_);
  std::list<Entry> waiting_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace normd::rpc

#endif  // SERVER_RPC_ARRIVAL_GATE_H_
