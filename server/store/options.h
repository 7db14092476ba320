#ifndef SERVER_STORE_OPTIONS_H_
#define SERVER_STORE_OPTIONS_H_

#include <string>

#include "server/base/budget.h"

namespace normd::store {

// Limits are described where they are set: server/flags.cc.
struct Options {
  int max_handles = 65536;
  size_t max_resident_bytes = 0;  // 0 is a quarter of a device's memory.
  Duration handle_ttl = std::chrono::hours(1);
  int max_regions = 256;
  size_t max_region_bytes = 0;  // Likewise.
  Duration region_ttl = std::chrono::hours(1);
  std::string shared_memory_prefix;  // Empty turns shared memory off.
  bool allow_cuda_ipc = false;
  // For the limits on handles and on their bytes.
  Budget::Reclaim reclaim;
};

}  // namespace normd::store

#endif  // SERVER_STORE_OPTIONS_H_
