// Device memory and problems on it, for tests and benchmarks.

#ifndef TESTS_SUPPORT_GPU_H_
#define TESTS_SUPPORT_GPU_H_

#include <cuda_runtime_api.h>

#include <map>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/cuda/launch.h"
#include "normd/kernels/cuda.h"
#include "normd/kernels/status.h"
#include "tests/support/example.h"

namespace normd::test {

// Of device 0, initialized once.
const absl::StatusOr<cuda::DeviceInfo>& Gpu();

// Ends the process on an error: nothing can be tested after one.
void Must(cudaError_t error);

// Exactly `bytes`, so that compute-sanitizer sees any overrun, filled with NaN.
using DeviceMemory = std::unique_ptr<char, cudaError_t (*)(void*)>;
DeviceMemory Allocate(size_t bytes);

// An example's inputs on the device, and room for its outputs.
class DeviceExample {
 public:
  // Every tensor starts `shift` elements into its allocation.
  DeviceExample(const Example& example, const Problem& problem, int shift = 0);

  const Buffers& buffers() const { return buffers_; }
  // Waits for the device, and leaves NaN in the outputs' place.
  absl::StatusOr<Tensors> TakeOutputs() const;

 private:
  const Problem& problem_;
  std::map<Operand, DeviceMemory> memory_;
  Buffers buffers_;
};

}  // namespace normd::test

#endif  // TESTS_SUPPORT_GPU_H_
