#ifndef SERVER_STORE_RESIDENTS_H_
#define SERVER_STORE_RESIDENTS_H_

#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "server/base/budget.h"
#include "server/base/mutex.h"
#include "server/device/device.h"
#include "server/store/late_release.h"
#include "server/store/options.h"

namespace normd::store {

// A tensor in a device's memory. The bytes of a published one never change: an
// update swaps in new ones, so whoever holds a copy of this has one whole value.
struct Resident {
  TensorSpec spec;
  device::Device* device = nullptr;
  device::Block memory;
};

// The tensors that handles name. Thread-safe.
class Residents {
 public:
  // What a handle names, for as long as anyone holds this.
  struct Entry;
  using EntryPtr = std::shared_ptr<Entry>;

  // A tensor that has its place in the quotas, and that nobody else can see yet.
  struct Draft {
    Resident tensor;
    Duration ttl{};
    bool default_ttl = false;
    Charge slot;
    Charge bytes;
  };

  Residents(const Options& options, double identity_share,
            const std::vector<device::Device*>& devices, Clock clock);

  // A draft for Publish. `ttl_seconds` is the caller's, with 0 for the default.
  absl::StatusOr<Draft> Begin(const std::string& identity, const TensorSpec& spec,
                              device::Device& device, double ttl_seconds);
  // A draft whose memory is for Replace.
  absl::StatusOr<Draft> BeginUpdate(const std::string& identity, const TensorSpec& spec,
                                    device::Device& device);
  // Gives a draft its memory. Only this and Expire wait for the device.
  absl::Status Allocate(Draft& draft);
  // Returns the new handle. Every byte must have been written.
  std::string Publish(const std::string& identity, Draft draft);

  // Counts as a use. Errors blame `field`.
  absl::StatusOr<EntryPtr> Find(const std::string& identity, const std::string& handle,
                                absl::string_view field);
  // Read and Replace each act on all their entries at one moment.
  std::vector<Resident> Read(const std::vector<EntryPtr>& entries) const;
  // A tensor that has been replaced expires only if its caller chose its time to live.
  void Replace(std::vector<std::pair<EntryPtr, device::Block>> updates);

  absl::Status Delete(const std::string& identity, const std::string& handle);
  void Expire();

  size_t handles() const { return slots_.used(); }
  size_t bytes() const;
  const Budget& bytes_on(const device::Device& device) const { return bytes_.at(&device); }

 private:
  const Duration max_ttl_;
  const Clock clock_;
  Budget slots_;
  std::map<const device::Device*, Budget> bytes_;
  LateRelease late_;
  mutable Mutex mutex_;  // Also guards every Entry.
  std::unordered_map<std::string, EntryPtr> entries_ ABSL_GUARDED_BY(mutex_);
  // No entry expires before this.
  Time next_expiry_ ABSL_GUARDED_BY(mutex_) = Time::max();
};

}  // namespace normd::store

#endif  // SERVER_STORE_RESIDENTS_H_
