#ifndef SERVER_BASE_HEARTBEAT_H_
#define SERVER_BASE_HEARTBEAT_H_

#include <atomic>

namespace normd {

// Shows a watchdog that a thread still makes progress.
class Heartbeat {
 public:
  // Thread-safe.
  void Beat() {
    if (!beaten_.load(std::memory_order_relaxed)) beaten_ = true;
  }
  // Gives the number of checks in a row, with this one, that found no beat. Checks are counted
  // rather than time, so that a process that was suspended as a whole does not seem stalled.
  int Check() { return missed_ = beaten_.exchange(false) ? 0 : missed_ + 1; }

 private:
  std::atomic<bool> beaten_ = true;
  int missed_ = 0;
};

}  // namespace normd

#endif  // SERVER_BASE_HEARTBEAT_H_
