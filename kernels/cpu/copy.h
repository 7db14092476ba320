#ifndef KERNELS_CPU_COPY_H_
#define KERNELS_CPU_COPY_H_

#include "kernels/cpu/threads.h"
#include "kernels/problem/repacking.h"

namespace normd::internal {

// Makes one of a repacking's copies on the host.
void RunCopy(const Copy& copy, const void* from, void* to, Threads threads);

}  // namespace normd::internal

#endif  // KERNELS_CPU_COPY_H_
