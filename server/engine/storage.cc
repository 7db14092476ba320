#include "server/engine/storage.h"

#include <algorithm>
#include <cstdlib>

#include "normd/kernels/status.h"
#include "server/base/quote.h"
#include "server/base/workers.h"

namespace normd::engine {
namespace {

// Pinning or unpinning a region takes about as long as copying this many bytes.
constexpr size_t kPinningWork = size_t{64} << 20;

}  // namespace

struct Storage::CopyThread {
  device::Device* device = nullptr;
  std::unique_ptr<device::Stream> stream;
  device::Block staging;
  std::atomic<Time> busy_since = Time::max();
  Workers thread{1};
};

Storage::Storage(const std::vector<device::Device*>& devices, const Options& options, Done on_fault)
    : clock_(options.clock),
      on_fault_(std::move(on_fault)),
      residents_(options.store, options.identity_share, devices, options.clock),
      regions_(options.store, options.identity_share, options.clock) {}

absl::StatusOr<std::unique_ptr<Storage>> Storage::Create(
    const std::vector<device::Device*>& devices, const Options& options, Done on_fault) {
  std::unique_ptr<Storage> storage(new Storage(devices, options, std::move(on_fault)));
  for (device::Device* device : devices) {
    auto copier = std::make_unique<CopyThread>();
    copier->device = device;
    NORMD_ASSIGN_OR_RETURN(copier->stream, device->NewStream(false));
    copier->staging = {static_cast<char*>(std::aligned_alloc(4096, kChunkBytes)), std::free};
    if (copier->staging == nullptr) return absl::ResourceExhaustedError("out of memory");
    if (device::Block pinned = device->Pin(copier->staging, kChunkBytes))
      copier->staging = std::move(pinned);
    storage->copiers_.push_back(std::move(copier));
  }
  return storage;
}

Storage::~Storage() { Stop(); }

void Storage::Stop() {
  for (const auto& copier : copiers_) copier->thread.Stop();
}

absl::StatusOr<device::Device*> Storage::FindDevice(const std::string& name,
                                                    absl::string_view field) const {
  std::string names;
  for (const auto& copier : copiers_) {
    if (name.empty() || copier->device->name == name) return copier->device;
    absl::StrAppend(&names, names.empty() ? "" : ", ", copier->device->name);
  }
  return Invalid(field, " is ", Quote(name), "; expected one of ", names);
}

void Storage::Post(const Caller& caller, const device::Device& device, size_t bytes, Step step,
                   Done done) {
  CopyThread& copier =
      **std::ranges::find_if(copiers_, [&](const auto& one) { return one->device == &device; });
  copier.thread.Post(caller, bytes + kCallOverhead,
                     [this, &copier, step = std::move(step), done = std::move(done)]() mutable {
                       absl::Status status;
                       {
                         const MutexLock lock(mutex_);
                         status = closed_;
                       }
                       if (status.ok()) status = step(copier);
                       step = nullptr;
                       done(status);
                     });
}

absl::Status Storage::Run(CopyThread& copier, const device::Batch& batch) {
  copier.busy_since = clock_();
  const absl::Status status = copier.stream->Run(batch);
  copier.busy_since = Time::max();
  if (status.ok()) return absl::OkStatus();
  const std::string cause = absl::StrCat(copier.device->name, " failed: ", status.message());
  on_fault_(absl::InternalError(cause));
  return absl::UnavailableError(cause);
}

void Storage::Write(const Caller& caller, store::Residents::Draft& to, size_t offset, Payload from,
                    Done done) {
  const size_t bytes = Length(from);
  auto step = [this, &to, offset, from = std::move(from)](CopyThread& copier) {
    if (!to.tensor.memory) NORMD_RETURN_IF_ERROR(residents_.Allocate(to));
    device::Mirror chunk{copier.staging.get(), to.tensor.memory.get() + offset, 0};
    for (std::string_view piece : from) {
      while (!piece.empty()) {
        if (chunk.bytes == kChunkBytes) {
          NORMD_RETURN_IF_ERROR(Run(copier, {.in = {chunk}}));
          chunk.device += std::exchange(chunk.bytes, 0);
        }
        const size_t copied = piece.copy(chunk.host + chunk.bytes, kChunkBytes - chunk.bytes);
        chunk.bytes += copied;
        piece.remove_prefix(copied);
      }
    }
    return Run(copier, {.in = {chunk}});
  };
  Post(caller, *to.tensor.device, bytes, std::move(step), std::move(done));
}

void Storage::Read(const Caller& caller, const store::Resident& from, size_t offset, size_t bytes,
                   char* to, Done done) {
  auto step = [this, memory = from.memory, offset, bytes, to](CopyThread& copier) {
    NORMD_RETURN_IF_ERROR(
        Run(copier, {.out = {{copier.staging.get(), memory.get() + offset, bytes}}}));
    std::copy_n(copier.staging.get(), bytes, to);
    return absl::OkStatus();
  };
  Post(caller, *from.device, bytes, std::move(step), std::move(done));
}

void Storage::CopyToDevice(const Caller& caller, const device::Device& device, device::Mirror bytes,
                           Done done) {
  Post(
      caller, device, bytes.bytes,
      [this, bytes](CopyThread& copier) { return Run(copier, {.in = {bytes}}); }, std::move(done));
}

void Storage::Register(const Caller& caller, store::RegionSpec spec,
                       std::function<void(absl::StatusOr<store::RegionPtr>)> done) {
  for (const auto& copier : copiers_) {
    if (spec.device.empty() && copier->device->device_pool) spec.device = copier->device->name;
  }
  const absl::StatusOr<device::Device*> device = FindDevice(spec.device, "device");
  if (!device.ok()) return done(device.status());
  const auto region = std::make_shared<store::RegionPtr>();
  Post(
      caller, **device, kPinningWork,
      [this, identity = caller.identity, spec = std::move(spec), region](CopyThread& copier) {
        NORMD_ASSIGN_OR_RETURN(*region, regions_.Register(identity, spec, *copier.device));
        return absl::OkStatus();
      },
      [region, done = std::move(done)](const absl::Status& status) {
        if (!status.ok()) return done(status);
        done(std::move(*region));
      });
}

void Storage::Unregister(const Caller& caller, std::vector<std::string> names, Done done) {
  Post(
      caller, *copiers_[0]->device, kPinningWork,
      [this, identity = caller.identity, names = std::move(names)](CopyThread&) {
        absl::Status status;
        for (const std::string& name : names) status.Update(regions_.Unregister(identity, name));
        return status;
      },
      std::move(done));
}

void Storage::Expire() {
  residents_.Expire();
  regions_.Expire();
}

bool Storage::StuckSince(const device::Device& device, Time limit) const {
  return std::any_of(copiers_.begin(), copiers_.end(), [&](const auto& copier) {
    return copier->device == &device && copier->busy_since.load() < limit;
  });
}

void Storage::Close(const absl::Status& reason) {
  const MutexLock lock(mutex_);
  closed_ = reason;
}

}  // namespace normd::engine
