#ifndef TESTS_SERVER_FAKE_DEVICE_H_
#define TESTS_SERVER_FAKE_DEVICE_H_

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "server/device/device.h"

namespace normd::test {

// Holds batches at the start of Run until it is opened.
class Turnstile {
 public:
  void Close() { Set(false, absl::OkStatus()); }
  // Batches then fail with `result`, unless it is OK.
  void Open(const absl::Status& result = absl::OkStatus()) { Set(true, result); }

  absl::Status Pass() {
    std::unique_lock lock(mutex_);
    ++arrived_;
    changed_.notify_all();
    changed_.wait(lock, [&] { return open_; });
    return result_;
  }

  int arrived() {
    const std::lock_guard lock(mutex_);
    return arrived_;
  }

  // Waits until this many batches have come, in all.
  void Await(int batches) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return arrived_ >= batches; });
  }

 private:
  void Set(bool open, const absl::Status& result) {
    const std::lock_guard lock(mutex_);
    open_ = open;
    result_ = result;
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  bool open_ = true;
  int arrived_ = 0;
  absl::Status result_;
};

// Failures that leave the device well.
struct Faults {
  std::atomic<bool> allocations = false;
  std::atomic<int> launch_in_batch = -1;
  // Outputs' memory holds this byte before each batch.
  std::atomic<char> poison = 0;
  // These count what the device is asked to do.
  std::atomic<int> plans = 0;
  std::atomic<int> pins = 0;
  // The last thread that planned or allocated.
  std::atomic<std::thread::id> last_thread;
};

// Like a GPU, it has memory of its own, which only the batch's copies reach.
class FakeDevice : public device::Device {
 public:
  FakeDevice(const std::string& label, size_t bytes, Turnstile& turnstile, Faults& faults)
      : cpu_(*device::OpenCpu({bytes, 0, 1})), turnstile_(turnstile), faults_(faults) {
    total_bytes = 4 * bytes;
    name = label;
    host_pool = (*device::OpenCpu({bytes, 0, 1}))->host_pool;
    device_pool = cpu_->host_pool;
  }

  absl::StatusOr<std::unique_ptr<device::Kernel>> Plan(const Problem& problem) const override {
    ++faults_.plans;
    faults_.last_thread = std::this_thread::get_id();
    return cpu_->Plan(problem);
  }

  absl::StatusOr<std::unique_ptr<device::Stream>> NewStream(bool urgent) override {
    return std::make_unique<Stream>(*cpu_->NewStream(urgent), *this);
  }

  absl::StatusOr<device::Block> Allocate(size_t bytes) override {
    faults_.last_thread = std::this_thread::get_id();
    if (faults_.allocations) return absl::ResourceExhaustedError("injected");
    return cpu_->Allocate(bytes);
  }

  device::Block Pin(const device::Block& /*memory*/, size_t /*bytes*/) override {
    ++faults_.pins;
    return nullptr;
  }

 private:
  struct Stream : device::Stream {
    Stream(std::unique_ptr<device::Stream> inner, FakeDevice& owner)
        : cpu(std::move(inner)), fake(owner) {}

    absl::Status Run(const device::Batch& given) override {
      absl::Status status = fake.turnstile_.Pass();
      device::Batch batch = given;
      if (const int index = fake.faults_.launch_in_batch;
          index >= 0 && index < std::ssize(batch.launches)) {
        *batch.launches[index].failure = absl::ResourceExhaustedError("injected");
        batch.launches.erase(batch.launches.begin() + index);
      }
      for (const device::Mirror& out : batch.out) {
        if (!batch.launches.empty()) std::fill_n(out.device, out.bytes, fake.faults_.poison.load());
      }
      status.Update(cpu->Run(batch));
      return status;
    }

    std::unique_ptr<device::Stream> cpu;
    FakeDevice& fake;
  };

  std::unique_ptr<device::Device> cpu_;
  Turnstile& turnstile_;
  Faults& faults_;
};

}  // namespace normd::test

#endif  // TESTS_SERVER_FAKE_DEVICE_H_
