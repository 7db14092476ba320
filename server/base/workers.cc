#include "server/base/workers.h"

namespace normd {

Workers::Workers(int threads) {
  for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { Serve(); });
}

void Workers::Post(const Caller& caller, uint64_t work, std::function<void()> task) {
  const MutexLock lock(mutex_);
  tasks_.Push(caller, work, std::move(task));
  posted_.notify_one();
}

void Workers::Stop() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  posted_.notify_all();
  threads_.clear();
}

void Workers::Serve() {
  while (true) {
    std::optional<std::function<void()>> task;
    {
      const MutexLock lock(mutex_);
      while (tasks_.empty() && !stopping_) mutex_.Wait(posted_);
      task = tasks_.Pop();
    }
    if (!task) return;
    (*task)();
  }
}

}  // namespace normd
