#include "kernels/cpu/thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>

namespace normd::internal {
namespace {

struct Job {
  absl::FunctionRef<void(int64_t, int64_t)> run;
  int64_t items;
  int64_t share;
  int helpers_wanted;  // The pool's mutex guards this.
  std::atomic<int> helpers = 0;
  std::atomic<int64_t> next = 0;

  void Work() {
    for (int64_t begin = next.fetch_add(share); begin < items; begin = next.fetch_add(share))
      run(begin, std::min(begin + share, items));
  }
};

// A problem is several jobs in quick succession, so a thread waits briefly before it sleeps.
template <typename Done>
void SpinUntil(const Done& done) {
  const auto limit = std::chrono::steady_clock::now() + std::chrono::microseconds(50);
  while (!done() && std::chrono::steady_clock::now() < limit) std::this_thread::yield();
}

class ThreadPool {
 public:
  void Run(Job& job) {
    std::unique_lock lock(mutex_);
    const int wanted = job.helpers_wanted;
    Grow(wanted);
    jobs_.push_back(&job);
    has_jobs_ = true;
    lock.unlock();
    for (int i = 0; i < wanted; ++i) job_added_.notify_one();
    job.Work();
    lock.lock();
    Withdraw(job);
    lock.unlock();
    const auto alone = [&] { return job.helpers == 0; };
    SpinUntil(alone);
    lock.lock();
    helper_left_.wait(lock, alone);
  }

 private:
  void Grow(int threads) {
    try {
      for (; threads_ < threads; ++threads_) std::thread([this] { Help(); }).detach();
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
      // The caller does all the work that no helper takes, so fewer threads are only slower.
    }
  }

  void Withdraw(Job& job) {
    std::erase(jobs_, &job);
    has_jobs_ = !jobs_.empty();
  }

  void Help() {
    for (;;) {
      SpinUntil([&] { return has_jobs_.load(); });
      std::unique_lock lock(mutex_);
      job_added_.wait(lock, [&] { return !jobs_.empty(); });
      Job& job = *jobs_.front();
      ++job.helpers;
      if (--job.helpers_wanted == 0) Withdraw(job);
      lock.unlock();
      job.Work();
      lock.lock();
      Withdraw(job);
      if (--job.helpers == 0) helper_left_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable job_added_;
  std::condition_variable helper_left_;
  std::deque<Job*> jobs_;
  std::atomic<bool> has_jobs_ = false;
  int threads_ = 0;
};

// The pool is never destroyed. The child of a fork has none of its threads, and starts a new one.
ThreadPool& Pool() {
  static ThreadPool* pool = [] {
    pthread_atfork(nullptr, nullptr, [] { pool = new ThreadPool(); });
    return new ThreadPool();
  }();
  return *pool;
}

}  // namespace

void ShareOut(int threads, int64_t items, absl::FunctionRef<void(int64_t, int64_t)> run) {
  // There are several shares for each thread, in case some cores are busy elsewhere.
  Job job{run, items, std::max<int64_t>(1, items / (int64_t{threads} * 8)),
          static_cast<int>(std::min<int64_t>(threads, items)) - 1};
  if (job.helpers_wanted <= 0) return run(0, items);
  Pool().Run(job);
}

}  // namespace normd::internal
