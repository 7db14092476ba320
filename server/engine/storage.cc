#include "server/engine/storage.h"

#include <algorithm>
#include <cstdlib>

#include "normd/kernels/status.h"
#include "server/base/quote.h"

namespace normd::engine {

struct Storage::Porter {
  device::Device* device = nullptr;
  std::unique_ptr<device::Stream> stream;
  device::Block staging;
  std::atomic<Time> busy_since = Time::max();
  Mutex mutex;
  std::condition_variable ready;
  std::deque<std::pair<Errand, Done>> errands ABSL_GUARDED_BY(mutex);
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
    auto porter = std::make_unique<Porter>();
    porter->device = device;
    NORMD_ASSIGN_OR_RETURN(porter->stream, device->NewStream(false));
    porter->staging = {static_cast<char*>(std::aligned_alloc(4096, kChunkBytes)), std::free};
    if (porter->staging == nullptr) return absl::ResourceExhaustedError("out of memory");
    if (device::Block pinned = device->Pin(porter->staging, kChunkBytes))
      porter->staging = std::move(pinned);
    porter->thread = std::thread(&Storage::Serve, storage.get(), std::ref(*porter));
    storage->porters_.push_back(std::move(porter));
  }
  return storage;
}

Storage::~Storage() {
  for (const auto& porter : porters_) {
    {
      const MutexLock lock(porter->mutex);
      porter->stopping = true;
    }
    porter->ready.notify_one();
    porter->thread.join();
  }
}

absl::StatusOr<device::Device*> Storage::FindDevice(const std::string& name,
                                                    absl::string_view field) const {
  std::string names;
  for (const auto& porter : porters_) {
    if (name.empty() || porter->device->name == name) return porter->device;
    absl::StrAppend(&names, names.empty() ? "" : ", ", porter->device->name);
  }
  return Invalid(field, " is ", Quote(name), "; expected one of ", names);
}

void Storage::Post(const device::Device& device, Errand errand, Done done) {
  for (const auto& porter : porters_) {
    if (porter->device != &device) continue;
    const MutexLock lock(porter->mutex);
    porter->errands.emplace_back(std::move(errand), std::move(done));
    porter->ready.notify_one();
    return;
  }
}

void Storage::Serve(Porter& porter) {
  while (true) {
    std::pair<Errand, Done> next;
    absl::Status status;
    {
      const MutexLock lock(porter.mutex);
      while (porter.errands.empty() && !porter.stopping) porter.mutex.Wait(porter.ready);
      if (porter.errands.empty()) return;
      next = std::move(porter.errands.front());
      porter.errands.pop_front();
      status = porter.closed;
    }
    if (status.ok()) status = next.first(porter);
    next.first = nullptr;
    next.second(status);
  }
}

absl::Status Storage::Run(Porter& porter, const device::Batch& batch) {
  porter.busy_since = clock_();
  const absl::Status status = porter.stream->Run(batch);
  porter.busy_since = Time::max();
  if (status.ok()) return absl::OkStatus();
  const std::string cause = absl::StrCat(porter.device->name, " failed: ", status.message());
  on_fault_(absl::InternalError(cause));
  return absl::UnavailableError(cause);
}

void Storage::Write(const store::Resident& to, size_t offset, Payload from, Done done) {
  auto errand = [this, memory = to.memory, offset, from = std::move(from)](Porter& porter) {
    device::Mirror chunk{porter.staging.get(), memory.get() + offset, 0};
    for (std::string_view piece : from) {
      while (!piece.empty()) {
        if (chunk.bytes == kChunkBytes) {
          NORMD_RETURN_IF_ERROR(Run(porter, {.in = {chunk}}));
          chunk.device += std::exchange(chunk.bytes, 0);
        }
        const size_t copied = piece.copy(chunk.host + chunk.bytes, kChunkBytes - chunk.bytes);
        chunk.bytes += copied;
        piece.remove_prefix(copied);
      }
    }
    return Run(porter, {.in = {chunk}});
  };
  Post(*to.device, std::move(errand), std::move(done));
}

void Storage::Read(const store::Resident& from, size_t offset, size_t bytes, char* to, Done done) {
  auto errand = [this, memory = from.memory, offset, bytes, to](Porter& porter) {
    NORMD_RETURN_IF_ERROR(
        Run(porter, {.out = {{porter.staging.get(), memory.get() + offset, bytes}}}));
    std::copy_n(porter.staging.get(), bytes, to);
    return absl::OkStatus();
  };
  Post(*from.device, std::move(errand), std::move(done));
}

void Storage::Register(std::string owner, store::RegionSpec spec,
                       std::function<void(absl::StatusOr<store::RegionPtr>)> done) {
  for (const auto& porter : porters_) {
    if (spec.device.empty() && porter->device->device_pool) spec.device = porter->device->name;
  }
  const absl::StatusOr<device::Device*> device = FindDevice(spec.device, "device");
  if (!device.ok()) return done(device.status());
  const auto region = std::make_shared<store::RegionPtr>();
  Post(
      **device,
      [this, owner = std::move(owner), spec = std::move(spec), region](Porter& porter) {
        NORMD_ASSIGN_OR_RETURN(*region, regions_.Register(owner, spec, *porter.device));
        return absl::OkStatus();
      },
      [region, done = std::move(done)](const absl::Status& status) {
        if (!status.ok()) return done(status);
        done(std::move(*region));
      });
}

void Storage::Unregister(std::string owner, std::vector<std::string> names, Done done) {
  Post(
      *porters_[0]->device,
      [this, owner = std::move(owner), names = std::move(names)](Porter&) {
        absl::Status status;
        for (const std::string& name : names) status.Update(regions_.Unregister(owner, name));
        return status;
      },
      std::move(done));
}

void Storage::Expire() {
  residents_.Expire();
  regions_.Expire();
}

bool Storage::StuckSince(const device::Device& device, Time limit) const {
  return std::any_of(porters_.begin(), porters_.end(), [&](const auto& porter) {
    return porter->device == &device && porter->busy_since.load() < limit;
  });
}

void Storage::Close(const absl::Status& reason) {
  for (const auto& porter : porters_) {
    const MutexLock lock(porter->mutex);
    porter->closed = reason;
  }
}

}  // namespace normd::engine
