// gRPC and protobuf write lines of their own for a bad handshake or a bad string,
// so a caller could flood the log, or break its format, through them.

#include "server/telemetry/log.h"

// Releases that have Abseil's logging use it.
#if __has_include(<absl/log/log_sink_registry.h>)
#include <absl/log/globals.h>
#include <absl/log/initialize.h>
#include <absl/log/log_sink_registry.h>
#else
#include <google/protobuf/stubs/logging.h>
#include <grpc/support/log.h>
#endif

namespace normd::log {
namespace {

void Relay(std::string_view text, bool fatal) {
  static auto& limit = *new RateLimit();
  if (fatal || limit.Allow(Now()))
    Write(fatal ? Level::critical : Level::warn, "from gRPC or protobuf", {{"text", text}});
  if (fatal) Flush();
}

}  // namespace

#if __has_include(<absl/log/log_sink_registry.h>)
void CaptureLibraries() {
  static struct : absl::LogSink {
    void Send(const absl::LogEntry& entry) override {
      Relay(entry.text_message(), entry.log_severity() == absl::LogSeverity::kFatal);
    }
  } sink;
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfinity);
  absl::AddLogSink(&sink);
}
#else
void CaptureLibraries() {
  gpr_set_log_function([](gpr_log_func_args* line) {
    Relay(line->message, std::string_view(line->message).starts_with("assertion failed"));
  });
  google::protobuf::SetLogHandler(
      [](google::protobuf::LogLevel level, const char*, int, const std::string& text) {
        Relay(text, level == google::protobuf::LOGLEVEL_FATAL);
      });
}
#endif

}  // namespace normd::log
