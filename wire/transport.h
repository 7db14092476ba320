// What makes gRPC move large messages quickly, for the server and its clients alike.

#ifndef WIRE_TRANSPORT_H_
#define WIRE_TRANSPORT_H_

#include <utility>
#include <vector>

namespace normd::wire {

// What one end may send ahead on a call before the other asks for it.
inline constexpr int kWindowBytes = 1 << 20;

// Channel arguments for either end.
std::vector<std::pair<const char*, int>> TransportArguments(int window_bytes = kWindowBytes);

// Has malloc keep large blocks, so that each message does not fault its pages in
// again. It changes the whole process, so only a program's main should call it.
void TuneProcess();
// Gives those blocks back to the system.
void ReleaseFreeMemory();

}  // namespace normd::wire

#endif  // WIRE_TRANSPORT_H_
