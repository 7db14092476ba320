#ifndef SERVER_DEVICE_POOL_H_
#define SERVER_DEVICE_POOL_H_

#include <cstddef>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <vector>

#include "server/base/mutex.h"

namespace normd::device {

// Memory that goes back to its pool when the last copy of this is dropped.
using Block = std::shared_ptr<char>;

// Shares out one allocation that is made at start-up, so that no request pays
// for cudaMalloc or for pinning. It never touches the memory. Thread-safe, and
// kept alive by its blocks.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  // A multiple of every packet and cache line.
  static constexpr size_t kAlignment = 256;
  static constexpr size_t Padded(size_t bytes) {
    return (bytes + kAlignment - 1) / kAlignment * kAlignment;
  }

  Pool(Block memory, size_t bytes);

  // Null if no free stretch is long enough just now.
  Block TryAllocate(size_t bytes);
  // All of the blocks, or none.
  std::vector<Block> TryAllocate(std::initializer_list<size_t> sizes);
  bool HasRoom(size_t bytes) const;

  // `notify` is called, with no lock held, each time a block comes back. Set it
  // before the first allocation.
  void OnRelease(std::function<void()> notify) { notify_ = std::move(notify); }

  bool Holds(const char* address) const {
    return address >= memory_.get() && address < memory_.get() + capacity_;
  }
  size_t capacity() const { return capacity_; }
  size_t used() const;

 private:
  void Release(size_t offset, size_t bytes);

  const Block memory_;
  const size_t capacity_;
  std::function<void()> notify_;
  mutable Mutex mutex_;
  std::map<size_t, size_t> free_ ABSL_GUARDED_BY(mutex_);  // Lengths by offset.
  size_t used_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace normd::device

#endif  // SERVER_DEVICE_POOL_H_
