#ifndef SERVER_BASE_FAIR_QUEUE_H_
#define SERVER_BASE_FAIR_QUEUE_H_

#include <algorithm>
#include <map>
#include <optional>
#include <unordered_map>

#include "absl/container/inlined_vector.h"
#include "server/base/caller.h"

namespace normd {

// What to do with an item that a FairQueue offers.
enum class Choice : uint8_t { kTake, kSkip, kSkipIdentity, kStop };

// Gives each identity that is waiting the same amount of work, and each of an identity's
// connections the same part of that. One connection's items stay in order. This is start-time
// fair queueing on two levels. Not thread-safe.
template <typename Item>
class FairQueue {
 public:
  bool empty() const { return size_ == 0; }
  size_t size() const { return size_; }

  void Push(const Caller& caller, uint64_t work, Item item) {
    Identity& identity = identities_[caller.identity];
    // An identity gets no credit for the time in which it asked for nothing.
    if (identity.items.empty()) identity.served = std::max(identity.served, clock_);
    if (identity.finish.size() > 2 * identity.items.size() + 16)
      std::erase_if(identity.finish, [&](const auto& one) { return one.second <= identity.clock; });
    uint64_t& finish = identity.finish[caller.connection];
    const uint64_t start = std::max(finish, identity.clock);
    finish = start + work;
    identity.items.emplace(start, Entry{work, std::move(item)});
    ++size_;
  }

  // Offers items to `choose` in fair order, and gives the first that it takes.
  template <typename Choose>
  std::optional<Item> Pop(Choose choose) {
    absl::InlinedVector<Identity*, 8> order;
    for (auto& [name, identity] : identities_) {
      if (!identity.items.empty()) order.push_back(&identity);
    }
    std::ranges::sort(order, {}, &Identity::served);
    for (Identity* identity : order) {
      for (auto entry = identity->items.begin(); entry != identity->items.end(); ++entry) {
        const Choice choice = choose(entry->second.item);
        if (choice == Choice::kTake) return Remove(*identity, entry);
        if (choice == Choice::kStop) return std::nullopt;
        if (choice == Choice::kSkipIdentity) break;
      }
    }
    return std::nullopt;
  }

  std::optional<Item> Pop() {
    return Pop([](const Item&) { return Choice::kTake; });
  }

  template <typename Predicate>
  void EraseIf(Predicate unwanted) {
    for (auto& [name, identity] : identities_)
      size_ -=
          std::erase_if(identity.items, [&](const auto& one) { return unwanted(one.second.item); });
  }

 private:
  struct Entry {
    uint64_t work;
    Item item;
  };
  using Items = std::multimap<uint64_t, Entry>;

  struct Identity {
    uint64_t served = 0;
    // The rest is the same accounting for its connections. Items are keyed by their start.
    uint64_t clock = 0;
    std::unordered_map<uint64_t, uint64_t> finish;
    Items items;
  };

  Item Remove(Identity& identity, typename Items::iterator entry) {
    const uint64_t work = entry->second.work;
    clock_ = std::max(clock_, identity.served);
    identity.served += work;
    // The clock must move at every item, or a run of new connections would starve the old ones.
    identity.clock = std::max(identity.clock, entry->first) + work / identity.items.size();
    Item item = std::move(entry->second.item);
    identity.items.erase(entry);
    if (--size_ == 0) identities_.clear();
    return item;
  }

  std::map<std::string, Identity> identities_;
  uint64_t clock_ = 0;
  size_t size_ = 0;
};

}  // namespace normd

#endif  // SERVER_BASE_FAIR_QUEUE_H_
