#include "server/store/regions.h"

#include "normd/kernels/status.h"
#include "server/base/quote.h"

namespace normd::store {
namespace {

absl::Status Unknown(const std::string& name) {
  return absl::NotFoundError(
      absl::StrCat("region ", Quote(name),
                   " is not registered here: it never was, it expired, or the server restarted"));
}

}  // namespace

Regions::Regions(const Options& options, double identity_share, Clock clock)
    : options_(options),
      clock_(std::move(clock)),
      slots_("--max-regions", options.max_regions, identity_share),
      bytes_("--max-region-bytes", options.max_region_bytes, identity_share) {}

absl::StatusOr<RegionPtr> Regions::Register(const std::string& identity, RegionSpec spec,
                                            device::Device& device) {
  if (spec.name.empty() || spec.name.size() > 128)
    return Invalid("name has ", spec.name.size(), " bytes; expected 1 to 128");
  late_.Run();
  auto region = std::make_shared<Region>();
  NORMD_ASSIGN_OR_RETURN(region->slot, slots_.Take(identity, 1));
  int64_t whole = 0;
  if (spec.shared_memory) {
    NORMD_ASSIGN_OR_RETURN(region->file,
                           SharedFile::Open(options_.shared_memory_prefix, *spec.shared_memory));
    whole = static_cast<int64_t>(region->file->opened_bytes());
  } else if (!spec.cuda_ipc_handle) {
    return Invalid("the region has no memory; expected shared_memory or cuda_ipc_handle");
  } else if (!options_.allow_cuda_ipc) {
    return absl::FailedPreconditionError("CUDA IPC is off; start the server with --allow-cuda-ipc");
  } else {
    NORMD_ASSIGN_OR_RETURN(const device::Allocation allocation,
                           device.Import(*spec.cuda_ipc_handle));
    region->memory = allocation.memory;
    region->device = &device;
    whole = static_cast<int64_t>(allocation.bytes);
  }
  if (spec.offset < 0 || spec.size < 0 || spec.offset >= whole || spec.size > whole - spec.offset) {
    return Invalid("offset is ", spec.offset, " and size ", spec.size, "; expected a part of the ",
                   whole, " bytes that the memory has");
  }
  if (spec.size == 0) spec.size = whole - spec.offset;
  if (region->file) {
    NORMD_ASSIGN_OR_RETURN(region->bytes, bytes_.Take(identity, spec.size));
    region->file->Share(spec.offset, spec.size, device.device_pool ? &device : nullptr);
  }
  region->spec = spec;

  const MutexLock lock(mutex_);
  for (const auto& [key, entry] : entries_) {
    const Region& other = *entry.region;
    const bool same = region->file ? other.file && other.file->SameFile(*region->file)
                                   : other.spec.cuda_ipc_handle == spec.cuda_ipc_handle;
    if (same && key.first != identity)
      return absl::PermissionDeniedError("another identity has registered this memory");
  }
  if (!entries_
           .try_emplace({identity, spec.name},
                        Entry{late_.Wrap(region), clock_() + options_.region_ttl})
           .second)
    return absl::AlreadyExistsError(
        absl::StrCat("region ", Quote(spec.name), " is already registered"));
  return region;
}

absl::Status Regions::Unregister(const std::string& identity, const std::string& name) {
  {
    const MutexLock lock(mutex_);
    if (entries_.erase({identity, name}) == 0) return Unknown(name);
  }
  late_.Run();
  return absl::OkStatus();
}

absl::StatusOr<RegionPtr> Regions::Find(const std::string& identity, const std::string& name) {
  const MutexLock lock(mutex_);
  const auto found = entries_.find({identity, name});
  if (found == entries_.end()) return Unknown(name);
  found->second.expires = clock_() + options_.region_ttl;
  return found->second.region;
}

std::vector<RegionPtr> Regions::List(const std::string& identity) const {
  std::vector<RegionPtr> regions;
  const MutexLock lock(mutex_);
  for (const auto& [key, entry] : entries_) {
    if (key.first == identity) regions.push_back(entry.region);
  }
  return regions;
}

void Regions::Expire() {
  const Time now = clock_();
  {
    const MutexLock lock(mutex_);
    std::erase_if(entries_, [&](const auto& entry) { return entry.second.expires <= now; });
  }
  late_.Run();
}

}  // namespace normd::store
