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
  size_t CountOf(const std::string& identity) const {
    const auto found = identities_.find(identity);
    return found == identities_.end() ? 0 : found->second.items.size();
  }

  void Push(const Caller& caller, uint64_t work, Item item) {
    Identity& identity = identities_[caller.identity];
    // An identity gets no credit for the time in which it asked for nothing.
    if (identity.items.empty()) identity.served = std::max(identity.served, clock_);
    if (identity.finish.size() > 2 * identity.items.size() + 16)
      std::erase_if(identity.finish, [&](const auto& one) { return one.second <= identity.clock; });
    uint64_t& finish = identity.finish[caller.connection];
    const uint64_t start = std::max(finish, identity.clock);
    finish = start + work;
    identity.items.emplace(start, Entry{work, caller.connection, std::move(item)});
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

  // Takes out the item that would come last, of this identity or else of the one with the most.
  // That is the newest item of its busiest connection. There must be one.
  Item PopLast(const std::string* name) {
    const auto length = [](const auto& one) { return one.second.items.size(); };
    Identity& identity = name != nullptr
                             ? identities_.at(*name)
                             : std::ranges::max_element(identities_, {}, length)->second;
    auto last = identity.items.extract(std::prev(identity.items.end()));
    identity.finish[last.mapped().connection] = last.key();
    --size_;
    return std::move(last.mapped().item);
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
    uint64_t connection;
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
