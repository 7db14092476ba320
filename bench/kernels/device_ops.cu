#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "bench/kernels/device_ops.h"
#include "kernels/op/activations.h"

namespace normd::bench {
namespace {

constexpr int kBlocks = 2048;
constexpr int kThreads = 256;

__device__ float Get(DeviceArray array, int64_t i) {
  if (array.dtype == DType::kFloat32) return static_cast<float*>(array.data)[i];
  if (array.dtype == DType::kFloat16) return static_cast<__half*>(array.data)[i];
  if (array.dtype == DType::kBFloat16) return static_cast<__nv_bfloat16*>(array.data)[i];
  if (array.dtype == DType::kFloat64)
    return static_cast<float>(static_cast<double*>(array.data)[i]);
  return static_cast<int8_t*>(array.data)[i];
}

__device__ void Set(DeviceArray array, int64_t i, float value) {
  if (array.dtype == DType::kFloat32) static_cast<float*>(array.data)[i] = value;
  if (array.dtype == DType::kFloat16) static_cast<__half*>(array.data)[i] = value;
  if (array.dtype == DType::kBFloat16) static_cast<__nv_bfloat16*>(array.data)[i] = value;
  if (array.dtype == DType::kInt8)
    static_cast<int8_t*>(array.data)[i] = static_cast<int8_t>(value * 50);
}

template <typename Body>
__device__ void ForEach(int64_t size, Body body) {
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < size; i += kBlocks * kThreads)
    body(i);
}

__global__ void FillKernel(DeviceArray array, uint64_t seed, float low, float high) {
  ForEach(array.size, [&](int64_t i) {
    uint64_t bits = (seed + 1) * 0xd1342543de82ef95U + i * 0x9e3779b97f4a7c15U;
    for (int round = 0; round < 2; ++round) bits = (bits ^ (bits >> 31)) * 0xbf58476d1ce4e5b9U;
    Set(array, i, low + (high - low) * static_cast<float>(bits >> 40) * 0x1p-24F);
  });
}

__global__ void CopyKernel(const uint4* a, const uint4* b, uint4* out, int64_t packets) {
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i >= packets) return;
  const uint4 second = b == nullptr ? uint4{} : b[i];
  const uint4 first = a[i];
  out[i] = {first.x ^ second.x, first.y ^ second.y, first.z ^ second.z, first.w ^ second.w};
}

__global__ void IncrementKernel(float* cell) { *cell += 1; }

__global__ void KinkKernel(DeviceArray z, DeviceArray dy) {
  ForEach(z.size, [&](int64_t i) {
    if (internal::IsNearAKink(Get(z, i))) Set(dy, i, 0);
  });
}

__device__ unsigned largest;  // The bits of a float that is not negative.
__device__ unsigned long long wrong;

__global__ void ResetKernel() { wrong = largest = 0; }

__global__ void LargestKernel(DeviceArray array) {
  float most = 0;
  ForEach(array.size, [&](int64_t i) { most = fmaxf(most, fabsf(Get(array, i))); });
  if (__float_as_uint(most) > largest) atomicMax(&largest, __float_as_uint(most));
}

__global__ void CompareKernel(DeviceArray actual, DeviceArray expected, float tolerance) {
  const float relative = actual.dtype == DType::kFloat16    ? 0x1p-10F
                         : actual.dtype == DType::kBFloat16 ? 0x1p-7F
                                                            : 0x1p-23F;
  const float allowance =
      tolerance * __uint_as_float(largest) + (actual.dtype == DType::kInt8 ? 1 : 0);
  ForEach(actual.size, [&](int64_t i) {
    const float want = Get(expected, i);
    if (isnan(want) && isnan(Get(actual, i))) return;
    if (!(fabsf(Get(actual, i) - want) <= relative * fabsf(want) + allowance)) atomicAdd(&wrong, 1);
  });
}

}  // namespace

void Fill(DeviceArray array, uint64_t seed, float low, float high, cudaStream_t stream) {
  FillKernel<<<kBlocks, kThreads, 0, stream>>>(array, seed, low, high);
}

void Copy(const void* a, const void* b, void* out, int64_t bytes, cudaStream_t stream) {
  const int64_t packets = (bytes + 15) / 16;
  CopyKernel<<<static_cast<unsigned>((packets + kThreads - 1) / kThreads), kThreads, 0, stream>>>(
      static_cast<const uint4*>(a), static_cast<const uint4*>(b), static_cast<uint4*>(out),
      packets);
}

void Increment(float* cell, cudaStream_t stream) { IncrementKernel<<<1, 1, 0, stream>>>(cell); }

void ZeroNearKink(DeviceArray z, DeviceArray dy, cudaStream_t stream) {
  KinkKernel<<<kBlocks, kThreads, 0, stream>>>(z, dy);
}

int64_t CountWrong(DeviceArray actual, DeviceArray expected, DeviceArray also, float tolerance,
                   cudaStream_t stream) {
  ResetKernel<<<1, 1, 0, stream>>>();
  LargestKernel<<<kBlocks, kThreads, 0, stream>>>(expected);
  LargestKernel<<<kBlocks, kThreads, 0, stream>>>(also);
  CompareKernel<<<kBlocks, kThreads, 0, stream>>>(actual, expected, tolerance);
  unsigned long long count = 0;
  if (cudaStreamSynchronize(stream) != cudaSuccess ||
      cudaMemcpyFromSymbol(&count, wrong, sizeof(count)) != cudaSuccess) {
    return actual.size;
  }
  return static_cast<int64_t>(count);
}

}  // namespace normd::bench
