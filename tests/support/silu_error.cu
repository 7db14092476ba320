#include "kernels/cuda/arch.cuh"
#include "kernels/op/activations.h"
#include "tests/support/silu_error.h"

namespace normd::test {

// This is declared again here so that nvcc need not parse Abseil.
void Must(cudaError_t error);

namespace {

__device__ unsigned largest;  // The bits of a float that is not negative.

__global__ void Compare(unsigned step) {
  using internal::Silu;
  const uint64_t threads = uint64_t{gridDim.x} * blockDim.x;
  float most = 0;
  for (uint64_t i = blockIdx.x * blockDim.x + threadIdx.x; i * step >> 32 == 0; i += threads) {
    const float z = __uint_as_float(static_cast<unsigned>(i * step));
    // Half of a subnormal number is rounded.
    if (!isfinite(z) || fabsf(z) < 0x1p-125F) continue;
    const double exact = Silu::Value(internal::ExactMath(), double{z}, 0.0);
    const auto error =
        static_cast<float>((Silu::Value(internal::RoughMath(), z, 0.0F) - exact) / z);
    most = isnan(error) ? INFINITY : fmaxf(most, fabsf(error));
  }
  atomicMax(&largest, __float_as_uint(most));
}

}  // namespace

float LargestSiluError(unsigned step) {
  Compare<<<1024, 256>>>(step);
  float error = 0;
  Must(cudaMemcpyFromSymbol(&error, largest, sizeof(error)));
  return error;
}

}  // namespace normd::test
