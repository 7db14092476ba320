#ifndef SERVER_BASE_WORKERS_H_
#define SERVER_BASE_WORKERS_H_

#include <functional>
#include <thread>
#include <vector>

#include "server/base/fair_queue.h"
#include "server/base/mutex.h"

namespace normd {

// Threads for work that would hold up a network thread. They serve callers fairly. Thread-safe.
class Workers {
 public:
  explicit Workers(int threads);
  ~Workers() { Stop(); }

  void Post(const Caller& caller, uint64_t work, std::function<void()> task);
  // Runs what has been posted, and ends the threads.
  void Stop();

 private:
  void Serve();

  Mutex mutex_;
  std::condition_variable posted_;
  FairQueue<std::function<void()>> tasks_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_;
};

}  // namespace normd

#endif  // SERVER_BASE_WORKERS_H_
