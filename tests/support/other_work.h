// Kernels that are not normd's, which run beside its own or just before them.

#ifndef TESTS_SUPPORT_OTHER_WORK_H_
#define TESTS_SUPPORT_OTHER_WORK_H_

#include <cuda_runtime_api.h>

#include <chrono>
#include <cstddef>

namespace normd::test {

// Holds some multiprocessors on a stream of its own, as a collective does in training. The kernel
// is running when the constructor returns, and ends at `limit` or when this is destroyed.
class Occupier {
 public:
  Occupier(int multiprocessors, std::chrono::nanoseconds limit);
  Occupier(const Occupier&) = delete;
  Occupier& operator=(const Occupier&) = delete;
  ~Occupier();

  bool running() const { return cudaStreamQuery(stream_) == cudaErrorNotReady; }

 private:
  cudaStream_t stream_ = nullptr;
  int* started_ = nullptr;  // One for each block, on the host.
  int* stop_ = nullptr;
};

// Lets the next kernel start at once, and only much later copies `bytes`, a multiple of 16.
void CopyLate(const void* from, void* to, size_t bytes, cudaStream_t stream);

}  // namespace normd::test

#endif  // TESTS_SUPPORT_OTHER_WORK_H_
