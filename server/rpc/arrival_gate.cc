#include "server/rpc/arrival_gate.h"

#include <algorithm>
#include <vector>

namespace normd::rpc {

bool ArrivalGate::HasSlotFor(const std::string& caller) const {
  return std::ssize(holding_) < options_.slots && std::count_if(
                                                      holding_.begin(), holding_.end(),
                                                      [&](const Entry& entry) {
                                                        return entry.caller == caller;
                                                      }) < options_.slots_per_caller;
}

void ArrivalGate::Enter(const std::shared_ptr<Guest>& guest, std::string caller) {
  {
    const MutexLock lock(mutex_);
    const bool admitted = HasSlotFor(caller);
    (admitted ? holding_ : waiting_).push_back({guest, std::move(caller), clock_()});
    if (!admitted) return;
  }
  guest->OnSlot();
}

void ArrivalGate::Leave(const Guest* guest) {
  std::shared_ptr<Guest> next;
  {
    const MutexLock lock(mutex_);
    if (holding_.remove_if([&](const Entry& entry) { return entry.guest.get() == guest; }) == 0)
      return;
    auto entry = waiting_.begin();
    while (entry != waiting_.end() && !HasSlotFor(entry->caller)) ++entry;
    if (entry == waiting_.end()) return;
    entry->since = clock_();
    next = entry->guest;
    holding_.splice(holding_.end(), waiting_, entry);
  }
  next->OnSlot();
}

bool ArrivalGate::Withdraw(const Guest* guest) {
  const MutexLock lock(mutex_);
  return waiting_.remove_if([&](const Entry& entry) { return entry.guest.get() == guest; }) > 0;
}

void ArrivalGate::Tick() {
  std::vector<std::shared_ptr<Guest>> late;
  {
    const MutexLock lock(mutex_);
    const engine::Time limit = clock_() - options_.timeout;
    for (const Entry& entry : holding_) {
      if (entry.since <= limit) late.push_back(entry.guest);
    }
  }
  for (const auto& guest : late) {
    guest->OnTimeout();
    Leave(guest.get());
  }
}

}  // namespace normd::rpc
