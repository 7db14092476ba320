#include "server/store/residents.h"

#include "normd/kernels/status.h"
#include "server/base/random_id.h"

namespace normd::store {

struct Residents::Entry {
  Resident tensor;
  std::string identity;
  Duration ttl;
  bool default_ttl;
  Time expires;  // Time::max() is never.
  Charge slot;
};

namespace {

// The handle itself stays out of the message, and so out of the log.
absl::Status Unknown(absl::string_view field) {
  return absl::NotFoundError(absl::StrCat(
      field,
      " names no tensor here: it was deleted, expired, or made by another caller or server"));
}

}  // namespace

Residents::Residents(const Options& options, double identity_share,
                     const std::vector<device::Device*>& devices, Clock clock)
    : max_ttl_(options.handle_ttl),
      clock_(std::move(clock)),
      slots_("--max-handles", options.max_handles, identity_share, options.reclaim) {
  for (const device::Device* device : devices)
    bytes_.try_emplace(device, "--max-resident-bytes", options.max_resident_bytes, identity_share,
                       options.reclaim);
}

size_t Residents::bytes() const {
  size_t total = 0;
  for (const auto& [device, budget] : bytes_) total += budget.used();
  return total;
}

absl::Status Residents::Allocate(Draft& draft) {
  // What the quota has already given back must be free before it is used again.
  late_.Run();
  NORMD_ASSIGN_OR_RETURN(const device::Block memory,
                         draft.tensor.device->Allocate(draft.tensor.spec.Bytes()));
  draft.tensor.memory = {Together(late_.Wrap(memory), std::move(draft.bytes)), memory.get()};
  return absl::OkStatus();
}

absl::StatusOr<Residents::Draft> Residents::BeginUpdate(const std::string& identity,
                                                        const TensorSpec& spec,
                                                        device::Device& device) {
  Draft draft{{spec, &device}};
  NORMD_ASSIGN_OR_RETURN(draft.bytes, bytes_.at(&device).Take(identity, spec.Bytes()));
  return draft;
}

absl::StatusOr<Residents::Draft> Residents::Begin(const std::string& identity,
                                                  const TensorSpec& spec, device::Device& device,
                                                  double ttl_seconds) {
  if (!(ttl_seconds >= 0 && ttl_seconds <= Seconds(max_ttl_))) {
    return Invalid("keep.ttl_seconds is ", ttl_seconds, "; expected 0 to --handle-ttl, ",
                   Seconds(max_ttl_));
  }
  NORMD_ASSIGN_OR_RETURN(Charge slot, slots_.Take(identity, 1));
  NORMD_ASSIGN_OR_RETURN(Draft draft, BeginUpdate(identity, spec, device));
  draft.ttl = FromSeconds(ttl_seconds);
  draft.default_ttl = ttl_seconds == 0;
  draft.slot = std::move(slot);
  return draft;
}

std::string Residents::Publish(const std::string& identity, Draft draft) {
  std::string handle = RandomId();
  const Duration ttl = draft.default_ttl ? max_ttl_ : draft.ttl;
  auto entry =
      std::make_shared<Entry>(Entry{std::move(draft.tensor), identity, ttl, draft.default_ttl,
                                    clock_() + ttl, std::move(draft.slot)});
  const MutexLock lock(mutex_);
  next_expiry_ = std::min(next_expiry_, entry->expires);
  entries_[handle] = std::move(entry);
  return handle;
}

absl::StatusOr<Residents::EntryPtr> Residents::Find(const std::string& identity,
                                                    const std::string& handle,
                                                    absl::string_view field) {
  const Time now = clock_();
  const MutexLock lock(mutex_);
  const auto found = entries_.find(handle);
  if (found == entries_.end() || found->second->identity != identity ||
      found->second->expires <= now)
    return Unknown(field);
  if (found->second->expires != Time::max()) found->second->expires = now + found->second->ttl;
  return found->second;
}

std::vector<Resident> Residents::Read(const std::vector<EntryPtr>& entries) const {
  std::vector<Resident> tensors;
  if (entries.empty()) return tensors;
  tensors.reserve(entries.size());
  const MutexLock lock(mutex_);
  for (const EntryPtr& entry : entries) tensors.push_back(entry->tensor);
  return tensors;
}

// Here and below, memory is freed only after the lock is.
void Residents::Replace(std::vector<std::pair<EntryPtr, device::Block>> updates) {
  if (updates.empty()) return;
  const MutexLock lock(mutex_);
  for (auto& [entry, memory] : updates) {
    entry->tensor.memory.swap(memory);
    // The server now has the only copy of these values.
    if (entry->default_ttl) entry->expires = Time::max();
  }
}

absl::Status Residents::Delete(const std::string& identity, const std::string& handle) {
  NORMD_ASSIGN_OR_RETURN(const EntryPtr entry, Find(identity, handle, "handle"));
  const MutexLock lock(mutex_);
  entries_.erase(handle);
  return absl::OkStatus();
}

void Residents::Expire() {
  late_.Run();
  std::vector<EntryPtr> expired;
  const Time now = clock_();
  const MutexLock lock(mutex_);
  if (now < next_expiry_) return;
  next_expiry_ = Time::max();
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    if (entry->second->expires > now) {
      next_expiry_ = std::min(next_expiry_, entry++->second->expires);
      continue;
    }
    expired.push_back(std::move(entry->second));
    entry = entries_.erase(entry);
  }
}

}  // namespace normd::store
