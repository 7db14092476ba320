#include "client/cli/progress.h"

#include <unistd.h>

#include "absl/strings/str_format.h"

namespace normd::cli {

ProgressLine::~ProgressLine() {
  if (shown_) absl::FPrintF(stderr, "\r\033[K");
}

void ProgressLine::Show(const client::Progress& progress) {
  if (Clock::now() < next_ || isatty(STDERR_FILENO) == 0) return;
  next_ = Clock::now() + std::chrono::milliseconds(100);
  shown_ = true;
  absl::FPrintF(stderr, "\r%s %d of %d MiB\033[K", progress.sending ? "sent" : "received",
                progress.done_bytes >> 20, progress.total_bytes >> 20);
}

}  // namespace normd::cli
