#include "server/rpc/arrival_gate.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace normd::rpc {
namespace {

constexpr auto kSlowAfter = std::chrono::seconds(1);
// An answer that takes longer waits for something other than the network threads.
constexpr auto kMoment = std::chrono::milliseconds(100);
// Every message counts the same, and FairQueue divides this by the length of a line.
constexpr uint64_t kWork = 1 << 20;

}  // namespace

ArrivalGate::ArrivalGate(const Options& options, size_t message_bytes, double identity_share,
                         Clock clock)
    : options_(options),
      message_bytes_(message_bytes),
      identity_share_(identity_share),
      clock_(std::move(clock)),
      slots_("--arrival-slots", options.slots + options.spare_slots(), identity_share),
      bytes_("--arrival-slots", options.slots * message_bytes, identity_share) {}

Choice ArrivalGate::TakeRoom(Entry& entry) {
  const bool is_chunk = entry.bytes > 0;
  const auto own = slots_by_connection_.find(entry.caller.connection);
  if (!is_chunk && own != slots_by_connection_.end() && own->second >= options_.slots_per_caller)
    return Choice::kSkip;
  Budget& budget = is_chunk ? bytes_ : slots_;
  const std::string& identity = entry.caller.identity;
  const size_t spare = is_chunk ? bytes_.limit() / 4 : options_.spare_slots();
  const size_t amount =
      std::clamp<size_t>(entry.bytes, 1, ShareOf(budget.limit(), identity_share_));
  auto charge = budget.Take(identity, amount, budget.HeldBy(identity) > 0 ? spare : 0);
  if (!charge.ok()) return Choice::kSkipIdentity;
  if (!is_chunk) ++slots_by_connection_[entry.caller.connection];
  entry.charge = *std::move(charge);
  entry.since = clock_();
  return Choice::kTake;
}

ArrivalGate::Readers ArrivalGate::Admit() {
  Readers admitted;
  const auto take = [this](Entry& one) ABSL_NO_THREAD_SAFETY_ANALYSIS { return TakeRoom(one); };
  for (FairQueue<Entry>* line : {&requests_, &chunks_}) {
    while (std::optional<Entry> next = line->Pop(take))
      admitted.push_back(reading_.emplace_front(*std::move(next)).reader);
  }
  return admitted;
}

ArrivalGate::Entries::iterator ArrivalGate::Find(const Reader* reader) {
  return std::ranges::find(reading_, reader, [](const Entry& one) { return one.reader.get(); });
}

void ArrivalGate::UncountSlot(const Entry& entry) {
  if (entry.bytes == 0 && --slots_by_connection_[entry.caller.connection] == 0)
    slots_by_connection_.erase(entry.caller.connection);
}

void ArrivalGate::Enter(const std::shared_ptr<Reader>& reader, const Caller& caller,
                        size_t chunk_bytes) {
  Readers admitted;
  std::optional<Entry> refused;
  bool line_is_full = false;
  const size_t share = ShareOf(options_.max_waiting, identity_share_);
  {
    const MutexLock lock(mutex_);
    if (identity_share_ < 1 && caller.identity != last_identity_) {
      if (!std::exchange(last_identity_, caller.identity).empty())
        competing_until_ = clock_() + kMoment;
    }
    (chunk_bytes > 0 ? chunks_ : requests_).Push(caller, kWork, {reader, caller, chunk_bytes});
    admitted = Admit();
    line_is_full = std::cmp_greater(requests_.size(), options_.max_waiting);
    if (line_is_full || requests_.CountOf(caller.identity) > share)
      refused = requests_.PopLast(line_is_full ? nullptr : &caller.identity);
  }
  for (const auto& next : admitted) next->OnSlot();
  if (!refused) return;
  refused->reader->OnRefused(
      Busy(line_is_full ? absl::StrCat("--max-waiting-calls is ", options_.max_waiting,
                                       ", and that many calls wait to be read")
                        : absl::StrCat("--identity-share allows one identity ", share,
                                       " of --max-waiting-calls, and this one has them all")),
      false);
}

void ArrivalGate::Leave(const Reader* reader) {
  Readers admitted;
  {
    const MutexLock lock(mutex_);
    const auto entry = Find(reader);
    if (entry == reading_.end()) return;
    UncountSlot(*entry);
    reading_.erase(entry);
    admitted = Admit();
  }
  for (const auto& next : admitted) next->OnSlot();
}

bool ArrivalGate::KeepUntilAnswered(const Reader* reader) {
  if (identity_share_ >= 1) return false;
  const MutexLock lock(mutex_);
  const auto entry = clock_() < competing_until_ ? Find(reader) : reading_.end();
  return entry != reading_.end() && (entry->is_read = true);
}

bool ArrivalGate::Withdraw(const Reader* reader) {
  bool found = false;
  const MutexLock lock(mutex_);
  for (FairQueue<Entry>* line : {&requests_, &chunks_})
    line->EraseIf([&](const Entry& one) { return one.reader.get() == reader && (found = true); });
  return found;
}

bool ArrivalGate::IsInTheWay(const Entry& entry) const {
  const std::string& identity = entry.caller.identity;
  const bool slots_are_full = std::cmp_greater_equal(slots_.used(), options_.slots);
  if (entry.bytes == 0)
    return requests_.CountOf(identity) > 0 || (slots_are_full && !requests_.empty());
  const bool bytes_are_full = bytes_.used() + message_bytes_ > bytes_.limit();
  return chunks_.CountOf(identity) > 0 || (bytes_are_full && !chunks_.empty());
}

void ArrivalGate::Tick() {
  Readers admitted;
  Readers refused;
  {
    const MutexLock lock(mutex_);
    const Time now = clock_();
    for (Entry& entry : reading_) {
      if (entry.bytes > 0 || entry.is_read || now - entry.since < kSlowAfter) continue;
      auto charge = bytes_.Take(entry.caller.identity, message_bytes_, bytes_.limit() / 2);
      if (!charge.ok()) continue;
      UncountSlot(entry);
      entry.bytes = message_bytes_;
      entry.charge = *std::move(charge);
    }
    admitted = Admit();
    reading_.remove_if([&](const Entry& entry) ABSL_NO_THREAD_SAFETY_ANALYSIS {
      const bool paused = entry.reader->paused() && IsInTheWay(entry);
      if (!(entry.is_read ? now - entry.since >= kMoment : paused)) return false;
      if (!entry.is_read) refused.push_back(entry.reader);
      UncountSlot(entry);
      return true;
    });
    std::ranges::move(Admit(), std::back_inserter(admitted));
  }
  for (const auto& reader : refused) reader->OnRefused(Paused(), true);
  for (const auto& reader : admitted) reader->OnSlot();
}

size_t ArrivalGate::waiting() const {
  const MutexLock lock(mutex_);
  return requests_.size() + chunks_.size();
}

}  // namespace normd::rpc
