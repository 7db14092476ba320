#ifndef SERVER_STORE_LATE_RELEASE_H_
#define SERVER_STORE_LATE_RELEASE_H_

#include <memory>
#include <vector>

#include "server/base/mutex.h"

namespace normd::store {

// Freeing or unpinning memory can wait for the device, and the last user of that memory may be a
// network thread. This puts the release off until a thread that may wait calls Run. Thread-safe.
class LateRelease {
 public:
  template <typename T>
  std::shared_ptr<T> Wrap(std::shared_ptr<T> object) const {
    T* pointer = object.get();
    return {pointer, [list = list_, object = std::move(object)](T*) mutable {
              const MutexLock lock(list->mutex);
              list->unused.push_back(std::move(object));
            }};
  }

  void Run() const {
    std::vector<std::shared_ptr<const void>> unused;
    const MutexLock lock(list_->mutex);
    unused.swap(list_->unused);
  }

 private:
  struct List {
    Mutex mutex;
    std::vector<std::shared_ptr<const void>> unused ABSL_GUARDED_BY(mutex);
  };

  const std::shared_ptr<List> list_ = std::make_shared<List>();
};

}  // namespace normd::store

#endif  // SERVER_STORE_LATE_RELEASE_H_
