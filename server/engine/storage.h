#ifndef SERVER_ENGINE_STORAGE_H_
#define SERVER_ENGINE_STORAGE_H_

#include <functional>
#include <memory>
#include <vector>

#include "server/engine/options.h"
#include "server/store/regions.h"
#include "server/store/residents.h"

namespace normd::engine {

// Resident tensors and regions, with a thread for each device that does their
// slow work: allocation, copies in and out, pinning and unpinning. Thread-safe.
class Storage {
 public:
  // Called once, on that thread.
  using Done = std::function<void(const absl::Status&)>;
  // The most that one Read gives.
  static constexpr size_t kChunkBytes = size_t{1} << 20;

  // The devices must outlive it. `on_fault` is told when one fails.
  static absl::StatusOr<std::unique_ptr<Storage>> Create(
      const std::vector<device::Device*>& devices, const Options& options, Done on_fault);
  ~Storage();

  store::Residents& residents() { return residents_; }
  const store::Residents& residents() const { return residents_; }
  store::Regions& regions() { return regions_; }
  const store::Regions& regions() const { return regions_; }

  // An empty name gives the first. Errors blame `field`.
  absl::StatusOr<device::Device*> FindDevice(const std::string& name,
                                             absl::string_view field) const;

  // The range must lie within the tensor. The host's side, and the draft, must last until `done`.
  // The first write to a draft gives it its memory.
  void Write(const Caller& caller, store::Residents::Draft& to, size_t offset, Payload from,
             Done done);
  void Read(const Caller& caller, const store::Resident& from, size_t offset, size_t bytes,
            char* to, Done done);
  // `bytes` is in the device's pools, and must last until `done`.
  void CopyToDevice(const Caller& caller, const device::Device& device, device::Mirror bytes,
                    Done done);

  void Register(const Caller& caller, store::RegionSpec spec,
                std::function<void(absl::StatusOr<store::RegionPtr>)> done);
  void Unregister(const Caller& caller, std::vector<std::string> names, Done done);

  void Expire();
  bool StuckSince(const device::Device& device, Time limit) const;
  // All later work fails with `reason`.
  void Close(const absl::Status& reason);
  // Finishes the work that is waiting, and ends the threads.
  void Stop();

 private:
  struct CopyThread;
  using Step = std::function<absl::Status(CopyThread&)>;

  Storage(const std::vector<device::Device*>& devices, const Options& options, Done on_fault);

  void Post(const Caller& caller, const device::Device& device, size_t bytes, Step step, Done done);
  absl::Status Run(CopyThread& copier, const device::Batch& batch);

  const Clock clock_;
  const Done on_fault_;
  store::Residents residents_;
  store::Regions regions_;
  Mutex mutex_;
  absl::Status closed_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::unique_ptr<CopyThread>> copiers_;
};

}  // namespace normd::engine

#endif  // SERVER_ENGINE_STORAGE_H_
