#include <algorithm>
#include <cstdint>

#include "tests/support/other_work.h"

namespace normd::test {

// This is declared again here so that nvcc need not parse Abseil.
void Must(cudaError_t error);

namespace {

__device__ int64_t Nanoseconds() {
  int64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// The flag that stops it lies in device memory. Polling the host's would hold up other kernels.
__global__ void Occupy(volatile int* started, const volatile int* stop, int64_t limit) {
  if (threadIdx.x == 0) {
    started[blockIdx.x] = 1;
    for (const int64_t end = Nanoseconds() + limit; Nanoseconds() < end && *stop == 0;)
      __nanosleep(1000);
  }
  __syncthreads();
}

__global__ void Late(const uint4* from, uint4* to, size_t count) {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
  for (const int64_t end = Nanoseconds() + 300'000; Nanoseconds() < end;) __nanosleep(1000);
  for (size_t i = threadIdx.x; i < count; i += blockDim.x) to[i] = from[i];
}

}  // namespace

Occupier::Occupier(int multiprocessors, std::chrono::nanoseconds limit) {
  Must(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
  Must(cudaMallocHost(&started_, multiprocessors * sizeof(int)));
  std::fill_n(started_, multiprocessors, 0);
  Must(cudaMalloc(&stop_, sizeof(int)));
  Must(cudaMemsetAsync(stop_, 0, sizeof(int), stream_));
  // With all of a multiprocessor's shared memory, a block has it to itself.
  int shared_bytes = 0;
  Must(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0));
  Must(cudaFuncSetAttribute(Occupy, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  Occupy<<<multiprocessors, 512, shared_bytes, stream_>>>(started_, stop_, limit.count());
  Must(cudaPeekAtLastError());
  for (int block = 0; block < multiprocessors; ++block) {
    while (static_cast<volatile int*>(started_)[block] == 0 && running()) {
    }
  }
}

Occupier::~Occupier() {
  Must(cudaMemset(stop_, 1, sizeof(int)));
  Must(cudaStreamSynchronize(stream_));
  Must(cudaStreamDestroy(stream_));
  Must(cudaFreeHost(started_));
  Must(cudaFree(stop_));
}

void CopyLate(const void* from, void* to, size_t bytes, cudaStream_t stream) {
  Late<<<1, 256, 0, stream>>>(static_cast<const uint4*>(from), static_cast<uint4*>(to),
                              bytes / sizeof(uint4));
}

}  // namespace normd::test
