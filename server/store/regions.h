#ifndef SERVER_STORE_REGIONS_H_
#define SERVER_STORE_REGIONS_H_

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/base/budget.h"
#include "server/store/late_release.h"
#include "server/store/options.h"
#include "server/store/shared_file.h"

namespace normd::store {

// What a caller asks to register.
struct RegionSpec {
  std::string name;
  std::optional<std::string> shared_memory;
  std::optional<std::string> cuda_ipc_handle;
  int64_t offset = 0;
  int64_t size = 0;
  std::string device;
};

// Usable for as long as it is held, even once it is unregistered.
struct Region {
  RegionSpec spec;  // With its real size.
  // A file, or else a whole allocation on a GPU.
  std::shared_ptr<SharedFile> file;
  device::Block memory;
  device::Device* device = nullptr;
  Charge slot;
  Charge bytes;
};

using RegionPtr = std::shared_ptr<const Region>;

// Same-host memory by identity and name. Thread-safe. Register, Unregister and Expire can take tens
// of milliseconds.
class Regions {
 public:
  Regions(const Options& options, double identity_share, Clock clock);

  // `device` opens the IPC handle, or pins the file.
  absl::StatusOr<RegionPtr> Register(const std::string& identity, RegionSpec spec,
                                     device::Device& device);
  absl::Status Unregister(const std::string& identity, const std::string& name);
  // Counts as a use.
  absl::StatusOr<RegionPtr> Find(const std::string& identity, const std::string& name);
  std::vector<RegionPtr> List(const std::string& identity) const;
  void Expire();

  size_t count() const { return slots_.used(); }
  const Budget& bytes() const { return bytes_; }

 private:
  struct Entry {
    RegionPtr region;
    Time expires;
  };

  const Options options_;
  const Clock clock_;
  Budget slots_;
  Budget bytes_;
  LateRelease late_;
  mutable Mutex mutex_;
  std::map<std::pair<std::string, std::string>, Entry> entries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace normd::store

#endif  // SERVER_STORE_REGIONS_H_
