// The seam between the engine and a processor.

#ifndef SERVER_DEVICE_DEVICE_H_
#define SERVER_DEVICE_DEVICE_H_

#include <atomic>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "normd/kernels/problem.h"
#include "server/device/pool.h"

namespace normd::device {

// A problem that has been planned for one device.
struct Kernel {
  virtual ~Kernel() = default;

  virtual std::unique_ptr<Kernel> WithMomentum(double momentum) const = 0;
  // One line for the log.
  virtual std::string Describe() const = 0;

  size_t workspace_bytes = 0;
  // Its share of a batch's table; 0 if it needs a launch of its own.
  size_t table_bytes = 0;
};

// The same bytes in staging memory and on the device. On the CPU they are one.
struct Mirror {
  char* host = nullptr;
  char* device = nullptr;
  size_t bytes = 0;

  Mirror Part(size_t offset, size_t length) const {
    return {host + offset, device + offset, length};
  }
};

struct Launch {
  const Kernel* kernel;
  Buffers buffers;
  void* workspace;
  // Gets a failure that leaves the device well, and so is this launch's alone.
  absl::Status* failure;
  // Once this is set nobody waits for the result, and the device may give the launch up.
  const std::atomic<bool>* stop;
};

// What a stream does in one go, in this order.
struct Batch {
  // Filled by the stream. Lies within the first of `in`, or is empty.
  Mirror table;
  std::vector<Mirror> in;
  // Outputs with gaps, which must not show what the memory held before.
  std::vector<Mirror> zeroed;
  std::vector<Launch> launches;
  // Left out if there are launches and none succeeds.
  std::vector<Mirror> out;
};

// Used by one thread at a time.
class Stream {
 public:
  virtual ~Stream() = default;

  // Returns when the outputs are in staging memory. An error means that the
  // device has failed, and may still be using the batch's memory.
  virtual absl::Status Run(const Batch& batch) = 0;
};

struct Allocation {
  Block memory;
  size_t bytes = 0;
};

// Thread-safe.
class Device {
 public:
  virtual ~Device() = default;

  virtual absl::StatusOr<std::unique_ptr<Kernel>> Plan(const Problem& problem) const = 0;
  // An urgent stream is for small calls.
  virtual absl::StatusOr<std::unique_ptr<Stream>> NewStream(bool urgent) = 0;
  // Memory outside the pools, for a resident tensor. It is not initialized.
  virtual absl::StatusOr<Block> Allocate(size_t bytes) = 0;
  // The same host memory, which copies can now reach directly. Null if they cannot.
  virtual Block Pin(const Block& /*memory*/, size_t /*bytes*/) { return nullptr; }
  // Another process's allocation, whole.
  virtual absl::StatusOr<Allocation> Import(std::string_view /*ipc_handle*/) {
    return absl::FailedPreconditionError(name + " is not a GPU, so it takes no CUDA IPC handle");
  }

  std::string name;
  std::string description;
  std::string bus_id;  // A GPU's PCI address.
  std::string uuid;    // Likewise only for a GPU.
  size_t total_bytes = 0;
  std::shared_ptr<Pool> host_pool;
  // Null where kernels work in host memory.
  std::shared_ptr<Pool> device_pool;
};

struct DeviceOptions {
  size_t host_bytes = size_t{2} << 30;
  size_t device_bytes = size_t{2} << 30;
  // For one large problem on the CPU; 0 takes one for each core.
  int cpu_threads = 0;
  bool shared_gpu = false;
};

absl::StatusOr<std::unique_ptr<Device>> OpenCpu(const DeviceOptions& options);
// Both fail with the reason: kNotFound if there is no GPU, and another code if one cannot be used.
absl::StatusOr<int> CountGpus();
absl::StatusOr<std::unique_ptr<Device>> OpenGpu(int index, const DeviceOptions& options);

// Runs problems with known answers, forward and backward.
absl::Status SelfTest(Device& device);

struct Selection {
  std::vector<std::unique_ptr<Device>> devices;
  std::string reason;  // Why these, for the log.
  bool gpu_is_unusable = false;
};

// `list` is auto, or any of cpu and cuda:N with commas between. A device that
// is named must open.
absl::StatusOr<Selection> OpenDevices(const std::string& list, const DeviceOptions& options);

}  // namespace normd::device

#endif  // SERVER_DEVICE_DEVICE_H_
