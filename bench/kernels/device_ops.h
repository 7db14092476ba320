// The benchmark's own kernels. All run on the given stream.

#ifndef BENCH_KERNELS_DEVICE_OPS_H_
#define BENCH_KERNELS_DEVICE_OPS_H_

#include <cuda_runtime_api.h>

#include <cstdint>

#include "normd/kernels/types.h"

namespace normd::bench {

struct DeviceArray {
  void* data;
  DType dtype;
  int64_t size;
};

// Uniform in [low, high).
void Fill(DeviceArray array, uint64_t seed, float low, float high, cudaStream_t stream);

// The plain pass that kernels are compared with: reads `a`, and `b` unless it
// is null, and writes `out`, 16 bytes a thread.
void Copy(const void* a, const void* b, void* out, int64_t bytes, cudaStream_t stream);

// Adds 1 to one element. This is the kernel, not normd's, that runs before every timed call.
void Increment(float* cell, cudaStream_t stream);

// Zeroes dy where z is near 0, and either branch of a ReLU would be right.
void ZeroNearKink(DeviceArray z, DeviceArray dy, cudaStream_t stream);

// How many elements differ by more than an ulp plus `tolerance` times the
// largest magnitude in `expected` or `also`. NaN counts, except in the gaps of a strided output,
// where both have it. Waits for the stream.
int64_t CountWrong(DeviceArray actual, DeviceArray expected, DeviceArray also, float tolerance,
                   cudaStream_t stream);

}  // namespace normd::bench

#endif  // BENCH_KERNELS_DEVICE_OPS_H_
