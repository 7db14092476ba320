#ifndef SERVER_BASE_CLOCK_H_
#define SERVER_BASE_CLOCK_H_

#include <chrono>
#include <functional>

namespace normd {

using Time = std::chrono::steady_clock::time_point;
using Duration = std::chrono::steady_clock::duration;
using Clock = std::function<Time()>;

inline Time Now() { return std::chrono::steady_clock::now(); }

inline double Seconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

// `seconds` must be finite, and under a century.
inline Duration FromSeconds(double seconds) {
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(seconds));
}

}  // namespace normd

#endif  // SERVER_BASE_CLOCK_H_
