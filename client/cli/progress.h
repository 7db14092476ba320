#ifndef CLIENT_CLI_PROGRESS_H_
#define CLIENT_CLI_PROGRESS_H_

#include <chrono>

#include "normd/client/client.h"

namespace normd::cli {

// Shows on standard error how far a transfer has come, if that is a terminal and the transfer is
// long. The line is erased at the end.
class ProgressLine {
 public:
  ProgressLine() = default;
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine();

  void Show(const client::Progress& progress);

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point next_ = Clock::now() + std::chrono::milliseconds(500);
  bool shown_ = false;
};

}  // namespace normd::cli

#endif  // CLIENT_CLI_PROGRESS_H_
