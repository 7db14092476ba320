#ifndef SERVER_RPC_TRANSPORT_POLLER_H_
#define SERVER_RPC_TRANSPORT_POLLER_H_

#include <grpcpp/alarm.h>
#include <grpcpp/completion_queue.h>

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "server/base/clock.h"
#include "server/base/heartbeat.h"
#include "server/base/mutex.h"

namespace normd::rpc {

// The threads that do a gRPC server's network work and run its calls' steps.
//
// Waking a thread, with its cold caches, costs more than all of a small call, and
// gRPC hands the socket from one waiting thread to the next. So one thread works
// alone while it can, and stays awake for a moment after each event. The others
// join it only while calls overlap or steps are long, and as many again only while
// large messages move: more threads copy bytes faster, but small calls slower.
class Poller {
 public:
  struct Options {
    int threads = 1;
    Duration spin{};
    // Polls only now and then. gRPC has one poll set for the whole process, which
    // a waiting thread would take from the main server's.
    bool lazy = false;
  };

  // What a completion queue's tag points to.
  class Event {
   public:
    virtual ~Event() = default;
    virtual void Happen(bool ok) = 0;
  };

  Poller(std::unique_ptr<grpc::ServerCompletionQueue> queue, const Options& options);
  ~Poller() { Stop(); }

  void Start();
  // Once the server has shut down, and while it still exists: the last events use it.
  // Waits for calls that a device still has.
  void Stop();
  // Says that a message of this size has come or is about to go. Thread-safe.
  void Moves(size_t bytes);
  // As Heartbeat::Check. Any step counts as a beat, so overload is no stall. An idle poller is
  // given a step to take. One thread at a time may call this, and not after Stop.
  int CheckHeartbeat();
  grpc::ServerCompletionQueue* queue() const { return queue_.get(); }

  // Short calls that have begun and are not yet answered.
  std::atomic<int> open_calls = 0;
  // All that have begun and may yet use the queue.
  std::atomic<int> live_calls = 0;

 private:
  // Threads that sleep until they are woken, and then work for a while.
  struct ThreadGroup {
    const Duration stay;
    std::atomic<Time> until{};
    std::condition_variable woken;
  };

  void Lead();
  void Help(ThreadGroup* group);
  void PollLazily();
  // Waits for at most `patience`, or if that is negative, for an event.
  grpc::CompletionQueue::NextStatus Poll(Duration patience);
  void Wake(ThreadGroup& group, Time now);

  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  const Options options_;
  ThreadGroup helpers_{std::chrono::milliseconds(20)};
  ThreadGroup bulk_helpers_{std::chrono::milliseconds(100)};
  Heartbeat heartbeat_;
  grpc::Alarm ping_;
  std::atomic<bool> pinging_ = false;
  Mutex mutex_;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> threads_;
};

}  // namespace normd::rpc

#endif  // SERVER_RPC_TRANSPORT_POLLER_H_
