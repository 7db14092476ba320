// Runs problems on the host. Thread-safe.

#ifndef NORMD_KERNELS_CPU_H_
#define NORMD_KERNELS_CPU_H_

#include <atomic>
#include <cstddef>

#include "absl/status/status.h"
#include "normd/kernels/problem.h"

namespace normd::cpu {

size_t WorkspaceBytes(const Problem& problem);

// `workspace` is 16-byte aligned and need not be initialized. The results do
// not depend on the number of threads.
absl::Status Run(const Problem& problem, const Buffers& buffers, void* workspace, int threads = 1);

// As Run, but another thread may set `stop`. The run then ends soon with kCancelled, and leaves
// the outputs undefined.
absl::Status RunUnlessStopped(const Problem& problem, const Buffers& buffers, void* workspace,
                              int most_threads, const std::atomic<bool>& stop);

}  // namespace normd::cpu

#endif  // NORMD_KERNELS_CPU_H_
