#include "server/engine/storage.h"

#include <algorithm>
#include <cstdlib>

#include "normd/kernels/status.h"
#include "server/base/quote.h"

namespace normd::engine {

struct Storage::CopyThread {
  device::Device* device = nullptr;
  std::unique_ptr<device::Stream> stream;
  device::Block staging;
  std::atomic<Time> busy_since = Time::max();
  Mutex mutex;
  std::condition_variable ready;
  std::deque<std::pair<Task, Done>> tasks ABSL_GUARDED_BY(mutex);
  absl::Status closed ABSL_GUARDED_BY(mutex);
  bool stopping ABSL_GUARDED_BY(mutex) = false;
  std::thread thread;
};

Storage::Storage(const store::Options& options, const Clock& clock, Done on_fault)
    : clock_(clock),
      on_fault_(std::move(on_fault)),
      residents_(options, clock),
      regions_(options, clock) {}

absl::StatusOr<std::unique_ptr<Storage>> Storage::Create(
    const std::vector<device::Device*>& devices, const store::Options& options, const Clock& clock,
    Done on_fault) {
  std::unique_ptr<Storage> storage(new Storage(options, clock, std::move(on_fault)));
  for (device::Device* device : devices) {
    auto copier = std::make_unique<CopyThread>();
    copier->device = device;
    NORMD_ASSIGN_OR_RETURN(copier->stream, device->NewStream(false));
    copier->staging = {static_cast<char*>(std::aligned_alloc(4096, kChunkBytes)), std::free};
    if (copier->staging == nullptr) return absl::ResourceExhaustedError("out of memory");
    if (device::Block pinned = device->Pin(copier->staging, kChunkBytes))
      copier->staging = std::move(pinned);
    copier->thread = std::thread(&Storage::Serve, storage.get(), std::ref(*copier));
    storage->copiers_.push_back(std::move(copier));
  }
  return storage;
}

Storage::~Storage() {
  for (const auto& copier : copiers_) {
    {
      const MutexLock lock(copier->mutex);
      copier->stopping = true;
    }
    copier->ready.notify_one();
    copier->thread.join();
  }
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

void Storage::Post(const device::Device& device, Task task, Done done) {
  for (const auto& copier : copiers_) {
    if (copier->device != &device) continue;
    const MutexLock lock(copier->mutex);
    copier->tasks.emplace_back(std::move(task), std::move(done));
    copier->ready.notify_one();
    return;
  }
}

void Storage::Serve(CopyThread& copier) {
  while (true) {
    std::pair<Task, Done> next;
    absl::Status status;
    {
      const MutexLock lock(copier.mutex);
      while (copier.tasks.empty() && !copier.stopping) copier.mutex.Wait(copier.ready);
      if (copier.tasks.empty()) return;
      next = std::move(copier.tasks.front());
      copier.tasks.pop_front();
      status = copier.closed;
    }
    if (status.ok()) status = next.first(copier);
    next.first = nullptr;
    next.second(status);
  }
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

void Storage::Write(const store::Resident& to, size_t offset, Payload from, Done done) {
  auto task = [this, memory = to.memory, offset, from = std::move(from)](CopyThread& copier) {
    device::Mirror chunk{copier.staging.get(), memory.get() + offset, 0};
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
  Post(*to.device, std::move(task), std::move(done));
}

void Storage::Read(const store::Resident& from, size_t offset, size_t bytes, char* to, Done done) {
  auto task = [this, memory = from.memory, offset, bytes, to](CopyThread& copier) {
    NORMD_RETURN_IF_ERROR(
        Run(copier, {.out = {{copier.staging.get(), memory.get() + offset, bytes}}}));
    std::copy_n(copier.staging.get(), bytes, to);
    return absl::OkStatus();
  };
  Post(*from.device, std::move(task), std::move(done));
}

void Storage::Register(std::string identity, store::RegionSpec spec,
                       std::function<void(absl::StatusOr<store::RegionPtr>)> done) {
  for (const auto& copier : copiers_) {
    if (spec.device.empty() && copier->device->device_pool) spec.device = copier->device->name;
  }
  const absl::StatusOr<device::Device*> device = FindDevice(spec.device, "device");
  if (!device.ok()) return done(device.status());
  const auto region = std::make_shared<store::RegionPtr>();
  Post(
      **device,
      [this, identity = std::move(identity), spec = std::move(spec), region](CopyThread& copier) {
        NORMD_ASSIGN_OR_RETURN(*region, regions_.Register(identity, spec, *copier.device));
        return absl::OkStatus();
      },
      [region, done = std::move(done)](const absl::Status& status) {
        if (!status.ok()) return done(status);
        done(std::move(*region));
      });
}

void Storage::Unregister(std::string identity, std::vector<std::string> names, Done done) {
  Post(
      *copiers_[0]->device,
      [this, identity = std::move(identity), names = std::move(names)](CopyThread&) {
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
  for (const auto& copier : copiers_) {
    const MutexLock lock(copier->mutex);
    copier->closed = reason;
  }
}

}  // namespace normd::engine
