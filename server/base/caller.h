#ifndef SERVER_BASE_CALLER_H_
#define SERVER_BASE_CALLER_H_

#include <cstdint>
#include <string>

namespace normd {

// Who asks for something. Shares are fair among identities, and then among each one's connections.
struct Caller {
  std::string identity;
  uint64_t connection = 0;
};

}  // namespace normd

#endif  // SERVER_BASE_CALLER_H_
