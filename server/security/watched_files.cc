#include "server/security/watched_files.h"

#include <fstream>
#include <sstream>

#include "normd/kernels/status.h"
#include "server/log.h"

namespace normd::security {
namespace {

std::optional<std::string> ReadFile(const std::string& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) return std::nullopt;
  std::ostringstream text;
  text << file.rdbuf();
  return text.str();
}

}  // namespace

absl::Status WatchedFiles::Load() {
  seen_.clear();
  for (const std::string& path : paths_) seen_.push_back(ReadFile(path));
  std::vector<std::string> contents;
  for (size_t i = 0; i < paths_.size(); ++i) {
    if (!seen_[i]) return Invalid("cannot read ", paths_[i]);
    contents.push_back(*seen_[i]);
  }
  return accept_(contents);
}

void WatchedFiles::Reload() {
  bool changed = false;
  for (size_t i = 0; i < paths_.size(); ++i) changed |= ReadFile(paths_[i]) != seen_[i];
  if (!changed) return;
  const absl::Status status = Load();
  if (status.ok()) return log::Info("reloaded " + what_);
  log::Warn("keeping the last good " + what_, {{"error", std::string(status.message())}});
}

}  // namespace normd::security
