#ifndef SERVER_BASE_RANDOM_ID_H_
#define SERVER_BASE_RANDOM_ID_H_

#include <random>
#include <string>

#include "absl/strings/str_format.h"

namespace normd {

// 128 bits of the system's randomness, so none is guessed or comes again after a restart.
inline std::string RandomId() {
  thread_local std::random_device random;
  return absl::StrFormat("%08x%08x%08x%08x", random(), random(), random(), random());
}

}  // namespace normd

#endif  // SERVER_BASE_RANDOM_ID_H_
