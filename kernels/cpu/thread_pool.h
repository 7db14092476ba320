// The threads that share out a problem on the CPU. They are not OpenMP's, whose library a caller
// may lack or have another copy of, and which hangs in the child of a fork.

#ifndef KERNELS_CPU_THREAD_POOL_H_
#define KERNELS_CPU_THREAD_POOL_H_

#include <cstdint>

#include "absl/functional/function_ref.h"

namespace normd::internal {

// Calls run(begin, end) on ranges that cover 0 to `items`, on the caller's thread and up to
// `threads` - 1 others. Any number of threads may call it at once.
void ShareOut(int threads, int64_t items, absl::FunctionRef<void(int64_t, int64_t)> run);

}  // namespace normd::internal

#endif  // KERNELS_CPU_THREAD_POOL_H_
