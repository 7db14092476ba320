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

__global__ void Occupy(volatile int* flags, int64_t limit) {
  if (threadIdx.x == 0) {
    flags[1 + blockIdx.x] = 1;
    for (const int64_t end = Nanoseconds() + limit; Nanoseconds() < end && flags[0] == 0;)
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
  void* memory = nullptr;
  Must(cudaMallocHost(&memory, (1 + multiprocessors) * sizeof(int)));
  flags_ = static_cast<int*>(memory);
  std::fill_n(flags_, 1 + multiprocessors, 0);
  // With all of a multiprocessor's shared memory, a block has it to itself.
  int shared_bytes = 0;
  Must(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0));
  Must(cudaFuncSetAttribute(Occupy, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  Occupy<<<multiprocessors, 512, shared_bytes, stream_>>>(flags_, limit.count());
  Must(cudaPeekAtLastError());
  for (int block = 0; block < multiprocessors; ++block) {
    while (flags_[1 + block] == 0 && running()) {
    }
  }
}

Occupier::~Occupier() {
  flags_[0] = 1;
  Must(cudaStreamSynchronize(stream_));
  Must(cudaStreamDestroy(stream_));
  Must(cudaFreeHost(const_cast<int*>(flags_)));
}

void CopyLate(const void* from, void* to, size_t bytes, cudaStream_t stream) {
  Late<<<1, 256, 0, stream>>>(static_cast<const uint4*>(from), static_cast<uint4*>(to),
                              bytes / sizeof(uint4));
}

}  // namespace normd::test
