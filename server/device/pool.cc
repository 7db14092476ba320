#include "server/device/pool.h"

#include <algorithm>
#include <optional>

namespace normd::device {
namespace {

// The first fit keeps reusing the same pages, and the far end whole.
std::optional<size_t> Take(std::map<size_t, size_t>& free, size_t bytes) {
  const auto stretch = std::find_if(free.begin(), free.end(),
                                    [&](const auto& entry) { return entry.second >= bytes; });
  if (stretch == free.end()) return std::nullopt;
  const size_t offset = stretch->first;
  if (stretch->second > bytes) free.emplace(offset + bytes, stretch->second - bytes);
  free.erase(stretch);
  return offset;
}

}  // namespace

Pool::Pool(Block memory, size_t bytes)
    : memory_(std::move(memory)), capacity_(bytes - bytes % kAlignment), free_{{0, capacity_}} {}

Block Pool::TryAllocate(size_t bytes) {
  const std::vector<Block> blocks = TryAllocate({bytes});
  return blocks.empty() ? nullptr : blocks[0];
}

std::vector<Block> Pool::TryAllocate(std::initializer_list<size_t> sizes) {
  const MutexLock lock(mutex_);
  std::map<size_t, size_t> left = free_;
  std::vector<std::pair<size_t, size_t>> taken;
  for (const size_t size : sizes) {
    const size_t bytes = Padded(std::max<size_t>(size, 1));
    const std::optional<size_t> offset = Take(left, bytes);
    if (!offset) return {};
    taken.emplace_back(*offset, bytes);
  }
  free_.swap(left);
  std::vector<Block> blocks;
  for (const auto& stretch : taken) {
    used_ += stretch.second;
    blocks.emplace_back(memory_.get() + stretch.first, [pool = shared_from_this(), stretch](char*) {
      pool->Release(stretch.first, stretch.second);
    });
  }
  return blocks;
}

bool Pool::HasRoom(size_t bytes) const {
  const MutexLock lock(mutex_);
  return std::any_of(free_.begin(), free_.end(), [&](const auto& stretch) {
    return stretch.second >= Padded(std::max<size_t>(bytes, 1));
  });
}

void Pool::Release(size_t offset, size_t bytes) {
  {
    const MutexLock lock(mutex_);
    used_ -= bytes;
    if (const auto next = free_.find(offset + bytes); next != free_.end()) {
      bytes += next->second;
      free_.erase(next);
    }
    const auto stretch = free_.emplace(offset, bytes).first;
    if (stretch != free_.begin() &&
        std::prev(stretch)->first + std::prev(stretch)->second == offset) {
      std::prev(stretch)->second += bytes;
      free_.erase(stretch);
    }
  }
  if (notify_) notify_();
}

size_t Pool::used() const {
  const MutexLock lock(mutex_);
  return used_;
}

}  // namespace normd::device
