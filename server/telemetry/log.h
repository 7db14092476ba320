// The server's log: a message of ours, and fields that may hold anything.

#ifndef SERVER_TELEMETRY_LOG_H_
#define SERVER_TELEMETRY_LOG_H_

#include <spdlog/common.h>

#include <initializer_list>
#include <string>
#include <string_view>

#include "server/base/clock.h"
#include "server/base/mutex.h"

namespace normd::log {

using Level = spdlog::level::level_enum;
using Fields = std::initializer_list<std::pair<std::string_view, std::string_view>>;

// Starts the thread that writes to standard error. Call it while nothing else logs.
void Configure(bool json, Level level);
// Sends the lines of gRPC and protobuf here too. Call it once.
void CaptureLibraries();
// Waits a moment for the lines so far to be written, and no longer if nobody is reading them.
void Flush();
// The lines that were dropped because standard error did not take them in time.
size_t DroppedLines();
bool Enabled(Level level);
// One line, whatever the fields hold. This never waits for standard error.
void Write(Level level, std::string_view message, Fields fields = {}, Fields more = {});

inline void Info(std::string_view message, Fields fields = {}) {
  Write(Level::info, message, fields);
}
inline void Warn(std::string_view message, Fields fields = {}) {
  Write(Level::warn, message, fields);
}

// Keeps callers from flooding the log. Thread-safe.
class RateLimit {
 public:
  // Whether to write a line now. Also logs how many were left out before it.
  bool Allow(Time now);

 private:
  Mutex mutex_;
  Time window_end_ ABSL_GUARDED_BY(mutex_);
  int64_t lines_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace normd::log

#endif  // SERVER_TELEMETRY_LOG_H_
