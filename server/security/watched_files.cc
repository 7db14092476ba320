#include "server/security/watched_files.h"

#include <fstream>
#include <sstream>
#include <thread>

#include "normd/kernels/status.h"
#include "server/telemetry/log.h"

namespace normd::security {

WatchedFiles::Contents WatchedFiles::Read() const {
  Contents contents;
  for (const std::string& path : paths_) {
    const std::ifstream file(path, std::ios::binary);
    std::ostringstream text;
    text << file.rdbuf();
    contents.push_back(file ? std::optional(text.str()) : std::nullopt);
  }
  return contents;
}

absl::Status WatchedFiles::Offer(Contents contents) {
  seen_ = std::move(contents);
  std::vector<std::string> texts;
  for (size_t i = 0; i < paths_.size(); ++i) {
    if (!seen_[i]) return Invalid("cannot read ", paths_[i]);
    texts.push_back(*seen_[i]);
  }
  return accept_(texts);
}

void WatchedFiles::Reload() {
  Contents contents = Read();
  if (contents == seen_) return;
  // A file that is being rewritten is empty or cut short for a moment.
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  if (contents != Read()) return;
  const absl::Status status = Offer(std::move(contents));
  stale_ = !status.ok();
  if (status.ok()) return log::Info("reloaded " + what_);
  if (on_refusal_) on_refusal_(seen_);
  log::Warn("keeping the last good " + what_ + (on_refusal_ ? " that the file still has" : ""),
            {{"error", std::string(status.message())}});
}

}  // namespace normd::security
