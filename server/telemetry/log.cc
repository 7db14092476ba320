#include "server/telemetry/log.h"

#include <spdlog/async.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"

namespace normd::log {
namespace {

constexpr int64_t kLinesPerSecond = 20;
constexpr size_t kQueuedLines = 256;

bool as_json = false;

// In ASCII, so that no byte can move a terminal's cursor or end the line.
std::string Quoted(std::string_view text) {
  return nlohmann::json(text.substr(0, 1024))
      .dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
}

}  // namespace

void Configure(bool json, Level level) {
  as_json = json;
  spdlog::init_thread_pool(kQueuedLines, 1);
  spdlog::set_default_logger(std::make_shared<spdlog::async_logger>(
      "normd", std::make_shared<spdlog::sinks::stderr_sink_mt>(), spdlog::thread_pool(),
      spdlog::async_overflow_policy::overrun_oldest));
  if (json)
    spdlog::set_pattern(R"({"time":"%Y-%m-%dT%H:%M:%S.%eZ","level":"%l",%v})",
                        spdlog::pattern_time_type::utc);
  spdlog::set_level(level);
}

void Flush() {
  const auto queue = spdlog::thread_pool();
  if (queue == nullptr) return;
  // This is queued behind the last line, so the queue is empty only once that has been written.
  spdlog::default_logger()->flush();
  const Time limit = Now() + std::chrono::milliseconds(200);
  while (queue->queue_size() > 0 && Now() < limit)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

size_t DroppedLines() {
  const auto queue = spdlog::thread_pool();
  return queue ? queue->overrun_counter() : 0;
}

bool Enabled(Level level) { return spdlog::should_log(level); }

void Write(Level level, std::string_view message, Fields fields, Fields more) {
  std::string line = as_json ? "\"message\":" + Quoted(message) : std::string(message);
  for (const Fields& list : {fields, more}) {
    for (const auto& [key, value] : list) {
      if (value.empty()) continue;
      absl::StrAppend(&line, as_json ? "," + Quoted(key) + ":" : " " + std::string(key) + "=",
                      Quoted(value));
    }
  }
  spdlog::log(level, spdlog::string_view_t(line));
}

bool RateLimit::Allow(Time now) {
  int64_t left_out = 0;
  {
    const MutexLock lock(mutex_);
    if (now < window_end_) return ++lines_ <= kLinesPerSecond;
    left_out = std::exchange(lines_, 1) - kLinesPerSecond;
    window_end_ = now + std::chrono::seconds(1);
  }
  if (left_out > 0) Warn("too many lines", {{"left_out", std::to_string(left_out)}});
  return true;
}

}  // namespace normd::log
