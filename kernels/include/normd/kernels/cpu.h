// Runs problems on the host. Thread-safe.

#ifndef NORMD_KERNELS_CPU_H_
#define NORMD_KERNELS_CPU_H_

#include <cstddef>

#include "absl/status/status.h"
#include "normd/kernels/problem.h"

namespace normd::cpu {

size_t WorkspaceBytes(const Problem& problem);

// `workspace` is 16-byte aligned and need not be initialized. The results do
// not depend on the number of threads.
absl::Status Run(const Problem& problem, const Buffers& buffers, void* workspace, int threads = 1);

}  // namespace normd::cpu

#endif  // NORMD_KERNELS_CPU_H_
