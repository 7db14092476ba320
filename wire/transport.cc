#include "wire/transport.h"

#include <grpc/grpc.h>
#include <malloc.h>

#include "absl/synchronization/mutex.h"

// Null unless tcmalloc is linked.
extern "C" [[gnu::weak]] void MallocExtension_ReleaseFreeMemory();

namespace normd::wire {

std::vector<std::pair<const char*, int>> TransportArguments(int window_bytes) {
  // A window that grows by itself was no faster, and would let each waiting call hold more.
  return {{GRPC_ARG_HTTP2_MAX_FRAME_SIZE, 4 << 20},
          {GRPC_ARG_HTTP2_BDP_PROBE, 0},
          {GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, window_bytes},
          {GRPC_ARG_ENABLE_CHANNELZ, 0}};
}

void TuneProcess() {
  // Debian builds Abseil with this on, which slows every lock inside gRPC.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
#ifdef __GLIBC__
  // NOLINTBEGIN(concurrency-mt-unsafe): before any thread starts.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
  mallopt(M_TOP_PAD, 64 << 20);
  // NOLINTEND(concurrency-mt-unsafe)
#endif
}

void ReleaseFreeMemory() {
  if (MallocExtension_ReleaseFreeMemory != nullptr) return MallocExtension_ReleaseFreeMemory();
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace normd::wire
