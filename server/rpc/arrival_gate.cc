#include "server/rpc/arrival_gate.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "server/base/budget.h"

namespace normd::rpc {

ArrivalGate::Line::iterator ArrivalGate::Next() {
  auto next = waiting_.end();
  int fewest = options_.slots_per_caller;
  for (auto entry = waiting_.begin(); entry != waiting_.end() && fewest > 0; ++entry) {
    if (entry->caller->second.holding >= fewest) continue;
    fewest = entry->caller->second.holding;
    next = entry;
  }
  return next;
}

std::vector<std::shared_ptr<ArrivalGate::Reader>> ArrivalGate::Admit() {
  std::vector<std::shared_ptr<Reader>> admitted;
  while (std::ssize(holding_) - slow_ < options_.slots) {
    const auto next = Next();
    if (next == waiting_.end()) break;
    next->since = clock_();
    --next->caller->second.waiting;
    ++next->caller->second.holding;
    admitted.push_back(next->reader);
    holding_.splice(holding_.end(), waiting_, next);
  }
  return admitted;
}

std::shared_ptr<ArrivalGate::Reader> ArrivalGate::Remove(Line& line, Line::iterator entry) {
  Counts& counts = entry->caller->second;
  --(&line == &holding_ ? counts.holding : counts.waiting);
  if (counts.holding + counts.waiting == 0) callers_.erase(callers_.find(entry->caller->first));
  if (entry->slow) --slow_;
  std::shared_ptr<Reader> reader = std::move(entry->reader);
  line.erase(entry);
  return reader;
}

void ArrivalGate::Enter(const std::shared_ptr<Reader>& reader, const std::string& caller) {
  std::vector<std::shared_ptr<Reader>> admitted;
  std::shared_ptr<Reader> refused;
  {
    const MutexLock lock(mutex_);
    Callers::pointer counts = &*callers_.try_emplace(caller).first;
    ++counts->second.waiting;
    waiting_.push_back({reader, counts});
    admitted = Admit();
    if (std::ssize(waiting_) > options_.max_waiting) {
      // The latest call of whoever has the most in the line.
      const auto last =
          std::max_element(waiting_.rbegin(), waiting_.rend(), [](const Entry& a, const Entry& b) {
            return a.caller->second.waiting < b.caller->second.waiting;
          });
      refused = Remove(waiting_, std::prev(last.base()));
    }
  }
  for (const auto& next : admitted) next->OnSlot();
  if (refused)
    refused->OnRefused(Busy(absl::StrCat("--max-waiting-calls, ", options_.max_waiting,
                                         ", are waiting to be read")),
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

bool ArrivalGate::Withdraw(const Reader* reader) {
  const MutexLock lock(mutex_);
  const auto entry = std::find_if(waiting_.begin(), waiting_.end(),
                                  [&](const Entry& e) { return e.reader.get() == reader; });
  return entry != waiting_.end() && Remove(waiting_, entry);
}

void ArrivalGate::Tick() {
  std::vector<std::pair<std::shared_ptr<Reader>, absl::Status>> refused;
  std::vector<std::shared_ptr<Reader>> admitted;
  {
    const MutexLock lock(mutex_);
    const Time now = clock_();
    const bool wanted = Next() != waiting_.end();
    for (auto next = holding_.begin(); next != holding_.end();) {
      const auto entry = next++;
      const Duration held = now - entry->since;
      if (held >= options_.timeout) {
        refused.emplace_back(
            Remove(holding_, entry),
            absl::DeadlineExceededError("the request did not arrive within --arrival-timeout"));
      } else if (entry->slow || held < kSlowAfter) {
        continue;
      } else if (slow_ < options_.slots) {
        entry->slow = true;
        ++slow_;
      } else if (wanted && held >= kEvictAfter) {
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
  return waiting_.size();
}

}  // namespace normd::rpc
