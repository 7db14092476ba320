#ifndef SERVER_ENGINE_OPTIONS_H_
#define SERVER_ENGINE_OPTIONS_H_

#include <chrono>
#include <functional>

#include "server/engine/request.h"
#include "server/store/options.h"

namespace normd::engine {

// What a call counts for in the byte limits besides its tensors, so that tiny calls count too.
inline constexpr size_t kCallOverhead = size_t{16} << 10;

// Limits are described where they are set: server/flags.cc.
struct Options {
  size_t max_message_bytes = size_t{520} << 20;
  size_t max_queued_bytes = size_t{4} << 30;
  size_t max_batch_bytes = size_t{4} << 20;
  int max_batch_size = 256;
  int small_streams = 0;  // 0 is four, or two if the pools are small.
  int large_streams = 2;
  Duration sync_timeout = std::chrono::seconds(60);
  Duration hang_timeout = std::chrono::seconds(120);
  size_t max_inflight_bytes = size_t{8} << 30;
  size_t max_output_bytes = 0;  // 0 leaves only the limit on a message.
  size_t max_parked_bytes = 0;  // 0 is three quarters of a pool.
  int max_sync_groups = 4096;
  Duration spin = std::chrono::microseconds(500);
  double identity_share = 1;
  store::Options store;

  Clock clock = std::chrono::steady_clock::now;
  // For the pools, and for the limits on queued and in-flight bytes.
  Budget::Reclaim reclaim = [](const std::string*) { return false; };
  // Told how long each call that has failed had spent in the queue.
  std::function<void(Duration)> on_failed_wait = [](Duration) {};
  // Told the size of every batch that runs.
  std::function<void(int)> on_batch = [](int) {};
  // Told each identity's part of the time that a batch took on its device.
  std::function<void(const std::string&, Duration)> on_device_time = [](const auto&, Duration) {};
  // Told once, when a device has failed or hung. Every later call fails.
  std::function<void(const absl::Status&)> on_fault = [](const absl::Status&) {};
};

}  // namespace normd::engine

#endif  // SERVER_ENGINE_OPTIONS_H_
