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

// The launches that solve one problem on one model of device. Cheap to copy;
// keep it to run the same problem on other data.
class Plan {
 public:
  // Makes no CUDA call. Fails only if `tier` is set and cannot run the problem;
  // the default takes the fastest.
  static absl::StatusOr<Plan> Create(const Problem& problem, const DeviceInfo& device,
                                     std::optional<Tier> tier = std::nullopt,
                                     PlanOptions options = {});

  // The same plan for another momentum, which must be from 0 to 1. It costs far less than Create.
  Plan WithMomentum(double momentum) const;

  Tier tier() const;
  size_t workspace_bytes() const;
  // One line about the launches, for logs and benchmarks.
  std::string Describe() const;

  // Enqueues the work on `stream`, which belongs to the current device.
  // `buffers` holds device addresses. `workspace` is 16-byte aligned, need not
  // be initialized, and is this call's alone until the stream has passed it.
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
