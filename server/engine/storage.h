#ifndef SERVER_ENGINE_STORAGE_H_
#define SERVER_ENGINE_STORAGE_H_

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "server/engine/request.h"
#include "server/store/regions.h"
#include "server/store/residents.h"

namespace normd::engine {

// Resident tensors and regions, with a thread for each device that does their
// slow work: copies in and out, pinning and unpinning. Thread-safe.
class Storage {
 public:
  // Called once, on that thread.
  using Done = std::function<void(const absl::Status&)>;
  // The most that one Read gives.
  static constexpr size_t kChunkBytes = size_t{1} << 20;

  // The devices must outlive it. `on_fault` is told when one fails.
  static absl::StatusOr<std::unique_ptr<Storage>> Create(
      const std::vector<device::Device*>& devices, const store::Options& options,
      const Clock& clock, Done on_fault);
  ~Storage();

  store::Residents& residents() { return residents_; }
  const store::Residents& residents() const { return residents_; }
  store::Regions& regions() { return regions_; }
  const store::Regions& regions() const { return regions_; }

  // An empty name gives the first. Errors blame `field`.
  absl::StatusOr<device::Device*> FindDevice(const std::string& name,
                                             absl::string_view field) const;

  // The range must lie within the tensor, and the host's side last until `done`.
  void Write(const store::Resident& to, size_t offset, Payload from, Done done);
  void Read(const store::Resident& from, size_t offset, size_t bytes, char* to, Done done);

  void Register(std::string identity, store::RegionSpec spec,
                std::function<void(absl::StatusOr<store::RegionPtr>)> done);
  void Unregister(std::string identity, std::vector<std::string> names, Done done);

  void Expire();
  bool StuckSince(const device::Device& device, Time limit) const;
  // All later work fails with `reason`.
  void Close(const absl::Status& reason);

 private:
  struct CopyThread;
  using Task = std::function<absl::Status(CopyThread&)>;

  Storage(const store::Options& options, const Clock& clock, Done on_fault);

  void Post(const device::Device& device, Task task, Done done);
  void Serve(CopyThread& copier);
  absl::Status Run(CopyThread& copier, const device::Batch& batch);

  const Clock clock_;
  const Done on_fault_;
  store::Residents residents_;
  store::Regions regions_;
  std::vector<std::unique_ptr<CopyThread>> copiers_;
};

}  // namespace normd::engine

#endif  // SERVER_ENGINE_STORAGE_H_
