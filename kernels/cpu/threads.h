#ifndef KERNELS_CPU_THREADS_H_
#define KERNELS_CPU_THREADS_H_

#include <atomic>

namespace normd::internal {

// The threads that may run a problem's items, and the flag that tells them to skip the rest.
struct Threads {
  int count;
  const std::atomic<bool>* stop;

  Threads Single() const { return {1, stop}; }
  bool stopped() const { return stop->load(std::memory_order_relaxed); }
};

}  // namespace normd::internal

#endif  // KERNELS_CPU_THREADS_H_
