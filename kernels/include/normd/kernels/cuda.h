// Runs problems on a CUDA device. docs/library.md has a whole example.
//
// Launch neither allocates nor synchronizes, so it can be captured in a CUDA
// graph. Everything here is thread-safe.

#ifndef NORMD_KERNELS_CUDA_H_
#define NORMD_KERNELS_CUDA_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "normd/kernels/device_info.h"
#include "normd/kernels/problem.h"

struct CUstream_st;  // cudaStream_t points to this.

namespace normd::cuda {

using Stream = CUstream_st*;

// Loads the kernels on the current device and returns its properties. Call it
// for each device before the first launch there, outside any graph capture.
absl::StatusOr<DeviceInfo> Initialize();

// A plan holds the launches that solve one problem on one model of device. It is cheap to copy.
// Keep it to run the same problem on other data.
class Plan {
 public:
  // This makes no CUDA call. Without `tier`, it takes the fastest tier. It fails only if `tier` is
  // set and that tier cannot run the problem.
  static absl::StatusOr<Plan> Create(const Problem& problem, const DeviceInfo& device,
                                     std::optional<Tier> tier = std::nullopt,
                                     PlanOptions options = {});

  // Gives the same plan for another momentum, from 0 to 1, at far less cost than Create.
  Plan WithMomentum(double momentum) const;

  Tier tier() const;
  size_t workspace_bytes() const;
  // Gives one line about the launches, for logs and benchmarks.
  std::string Describe() const;

  // Enqueues the work on `stream`, which belongs to the current device.
  // `buffers` holds device addresses. `workspace` must be 16-byte aligned, and need not be
  // initialized. Nothing else may use it until the stream has finished this work.
  absl::Status Launch(const Buffers& buffers, void* workspace, Stream stream) const;

  // Plans of the small tier can share one launch, whatever their kinds, types
  // and passes, with the same results as from Launch. Write an entry for each
  // into a table, copy that to the device, and call LaunchTable.
  static size_t table_entry_bytes();
  absl::Status WriteTableEntry(const Buffers& buffers, void* workspace, void* entry) const;
  static absl::Status LaunchTable(const void* device_table, int entries, Stream stream);

 private:
  struct State;
  explicit Plan(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

}  // namespace normd::cuda

#endif  // NORMD_KERNELS_CUDA_H_
