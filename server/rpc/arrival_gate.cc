#include "server/rpc/arrival_gate.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "server/base/budget.h"

namespace normd::rpc {

ArrivalGate::ArrivalGate(const Options& options, double identity_share, Clock clock)
    : options_(options),
      has_shares_(identity_share < 1),
      slots_per_identity_(static_cast<int>(ShareOf(options.slots, identity_share))),
      waiting_per_identity_(ShareOf(options.max_waiting, identity_share)),
      clock_(std::move(clock)) {}

std::optional<ArrivalGate::Line::iterator> ArrivalGate::Next() {
  std::ranges::sort(in_line_, {}, [](const Identity* one) {
    return std::pair(one->holding, one->last_admission);
  });
  for (Identity* identity : in_line_) {
    const auto in_use = identity->holding - identity->slow + std::ssize(identity->unanswered);
    if (in_use >= slots_per_identity_) continue;
    std::optional<Line::iterator> next;
    int fewest = options_.slots_per_caller;
    for (auto entry = identity->waiting.begin(); entry != identity->waiting.end() && fewest > 0;
         ++entry) {
      if (entry->connection->second.holding >= fewest) continue;
      fewest = entry->connection->second.holding;
      next = entry;
    }
    if (next) return next;
  }
  return std::nullopt;
}

std::vector<std::shared_ptr<ArrivalGate::Reader>> ArrivalGate::Admit() {
  std::vector<std::shared_ptr<Reader>> admitted;
  while (true) {
    const bool newcomer =
        std::ranges::any_of(in_line_, [](const Identity* one) { return one->holding == 0; });
    if (std::ssize(holding_) - slow_ >= options_.slots + (newcomer ? options_.spare_slots() : 0))
      break;
    const std::optional<Line::iterator> next = Next();
    if (!next) break;
    Entry& entry = **next;
    Identity& identity = *entry.identity;
    entry.since = clock_();
    --waiting_;
    --entry.connection->second.waiting;
    ++entry.connection->second.holding;
    ++identity.holding;
    identity.last_admission = ++admissions_;
    admitted.push_back(entry.reader);
    holding_.splice(holding_.end(), identity.waiting, *next);
    if (identity.waiting.empty()) std::erase(in_line_, &identity);
  }
  return admitted;
}

std::shared_ptr<ArrivalGate::Reader> ArrivalGate::Remove(Line& line, Line::iterator entry) {
  Identity& identity = *entry->identity;
  Counts& counts = entry->connection->second;
  const bool held = &line == &holding_;
  --(held ? counts.holding : counts.waiting);
  --(held ? identity.holding : waiting_);
  if (counts.holding + counts.waiting == 0)
    identity.connections.erase(identity.connections.find(entry->connection->first));
  if (entry->slow) {
    --slow_;
    --identity.slow;
  }
  std::shared_ptr<Reader> reader = std::move(entry->reader);
  line.erase(entry);
  if (identity.waiting.empty()) std::erase(in_line_, &identity);
  return reader;
}

std::shared_ptr<ArrivalGate::Reader> ArrivalGate::Shed(Identity& identity) {
  Line& line = identity.waiting;
  const auto last =
      std::max_element(line.rbegin(), line.rend(), [](const Entry& a, const Entry& b) {
        return a.connection->second.waiting < b.connection->second.waiting;
      });
  return Remove(line, std::prev(last.base()));
}

void ArrivalGate::Enter(const std::shared_ptr<Reader>& reader, const Caller& caller) {
  std::vector<std::shared_ptr<Reader>> admitted;
  std::shared_ptr<Reader> refused;
  bool line_is_full = false;
  {
    const MutexLock lock(mutex_);
    Identity& identity = identities_[caller.identity];
    const Identity* before = std::exchange(last_to_enter_, &identity);
    if (before != nullptr && before != &identity) compete_until_ = clock_() + kCompeteFor;
    auto* connection = &*identity.connections.try_emplace(caller.connection).first;
    ++connection->second.waiting;
    ++waiting_;
    if (identity.waiting.empty()) in_line_.push_back(&identity);
    identity.waiting.push_back({reader, &identity, connection});
    admitted = Admit();
    line_is_full = waiting_ > options_.max_waiting;
    if (line_is_full) {
      refused = Shed(**std::ranges::max_element(
          in_line_, {}, [](const Identity* one) { return one->waiting.size(); }));
    } else if (identity.waiting.size() > waiting_per_identity_) {
      refused = Shed(identity);
    }
  }
  for (const auto& next : admitted) next->OnSlot();
  if (!refused) return;
  refused->OnRefused(
      Busy(line_is_full
               ? absl::StrCat("--max-waiting-calls is ", options_.max_waiting,
                              ", and that many calls wait to be read")
               : absl::StrCat("--identity-share allows one identity ", waiting_per_identity_,
                              " of --max-waiting-calls, and this one has them all")),
      false);
}

void ArrivalGate::Leave(const Reader* reader) {
  std::vector<std::shared_ptr<Reader>> admitted;
  {
    const MutexLock lock(mutex_);
    const auto entry = std::find_if(holding_.begin(), holding_.end(),
                                    [&](const Entry& e) { return e.reader.get() == reader; });
    if (entry == holding_.end()) return;
    Remove(holding_, entry);
    admitted = Admit();
  }
  for (const auto& next : admitted) next->OnSlot();
}

bool ArrivalGate::Withdraw(const Reader* reader, const Caller& caller) {
  const MutexLock lock(mutex_);
  Line& line = identities_[caller.identity].waiting;
  const auto entry =
      std::ranges::find_if(line, [&](const Entry& e) { return e.reader.get() == reader; });
  return entry != line.end() && Remove(line, entry);
}

std::optional<uint64_t> ArrivalGate::AwaitAnswer(const Caller& caller) {
  if (!has_shares_) return std::nullopt;
  const MutexLock lock(mutex_);
  const Time now = clock_();
  if (now >= compete_until_) return std::nullopt;
  identities_[caller.identity].unanswered.emplace(++answers_, now);
  return answers_;
}

void ArrivalGate::Answered(const Caller& caller, uint64_t number) {
  std::vector<std::shared_ptr<Reader>> admitted;
  {
    const MutexLock lock(mutex_);
    identities_[caller.identity].unanswered.erase(number);
    admitted = Admit();
  }
  for (const auto& next : admitted) next->OnSlot();
}

void ArrivalGate::Tick() {
  std::vector<std::pair<std::shared_ptr<Reader>, absl::Status>> refused;
  std::vector<std::shared_ptr<Reader>> admitted;
  {
    const MutexLock lock(mutex_);
    const Time now = clock_();
    for (Identity* identity : in_line_) {
      std::erase_if(identity->unanswered,
                    [&](const auto& one) { return now - one.second >= kCountAnswerFor; });
    }
    const bool wanted = Next().has_value();
    for (auto next = holding_.begin(); next != holding_.end();) {
      const auto entry = next++;
      const Duration held = now - entry->since;
      const Identity& identity = *entry->identity;
      const bool blocks_its_own =
          !identity.waiting.empty() && identity.holding - identity.slow >= slots_per_identity_;
      if (held >= options_.timeout) {
        refused.emplace_back(
            Remove(holding_, entry),
            absl::DeadlineExceededError("the request did not arrive within --arrival-timeout"));
      } else if (entry->slow || held < kSlowAfter) {
        continue;
      } else if (slow_ < options_.slots && entry->identity->slow < slots_per_identity_) {
        entry->slow = true;
        ++slow_;
        ++entry->identity->slow;
      } else if ((wanted || blocks_its_own) && held >= kEvictAfter) {
        refused.emplace_back(
            Remove(holding_, entry),
            Busy(absl::StrCat("the request arrives slowly, and others wait for --arrival-slots, ",
                              options_.slots)));
      }
    }
    admitted = Admit();
  }
  for (const auto& [reader, cause] : refused) reader->OnRefused(cause, true);
  for (const auto& reader : admitted) reader->OnSlot();
}

size_t ArrivalGate::waiting() const {
  const MutexLock lock(mutex_);
  return waiting_;
}

}  // namespace normd::rpc
