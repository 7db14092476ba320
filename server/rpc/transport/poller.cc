#include "server/rpc/transport/poller.h"

#include <utility>

namespace normd::rpc {
namespace {

using Queue = grpc::CompletionQueue;
using std::chrono::microseconds;
using std::chrono::milliseconds;

// A step this long would be felt by another caller.
constexpr auto kLongStep = microseconds(250);
constexpr size_t kLargeMessage = size_t{1} << 20;
constexpr auto kLazyNap = milliseconds(50);
// With more open, events come faster than a thread would sleep, and spinning only contends.
constexpr int kMostCallsToSpin = 4;
constexpr Duration kForever(-1);

}  // namespace

Poller::Poller(std::unique_ptr<grpc::ServerCompletionQueue> queue, const Options& options)
    : queue_(std::move(queue)), options_(options) {}

void Poller::Start() {
  threads_.emplace_back(options_.lazy ? &Poller::PollLazily : &Poller::Lead, this);
  for (int i = 1; i < options_.threads; ++i) threads_.emplace_back(&Poller::Help, this, &helpers_);
  for (int i = 0; i < options_.threads && !options_.lazy; ++i)
    threads_.emplace_back(&Poller::Help, this, &bulk_helpers_);
}

void Poller::Stop() {
  while (live_calls > 0) std::this_thread::sleep_for(milliseconds(1));
  {
    const MutexLock lock(mutex_);
    if (std::exchange(stopping_, true)) return;
  }
  queue_->Shutdown();
  helpers_.woken.notify_all();
  bulk_helpers_.woken.notify_all();
  for (std::thread& thread : threads_) thread.join();
  while (Poll(kForever) != Queue::SHUTDOWN) {
  }
}

Queue::NextStatus Poller::Poll(Duration patience) {
  gpr_timespec deadline = patience < Duration::zero() ? gpr_inf_future(GPR_CLOCK_MONOTONIC)
                                                      : gpr_inf_past(GPR_CLOCK_MONOTONIC);
  if (patience > Duration::zero())
    deadline = gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                            gpr_time_from_micros(patience / microseconds(1), GPR_TIMESPAN));
  void* tag = nullptr;
  bool ok = false;
  Time began = Now();
  const Queue::NextStatus status = queue_->AsyncNext(&tag, &ok, deadline);
  // A poll that did not wait spent its time on the sockets.
  if (patience != Duration::zero()) began = Now();
  if (status == Queue::GOT_EVENT) heartbeat_.Beat();
  if (tag == &ping_) {
    pinging_ = false;
    // A ping is no reason to spin.
    return Queue::TIMEOUT;
  }
  if (status == Queue::GOT_EVENT) static_cast<Event*>(tag)->Happen(ok);
  const Time now = Now();
  if (now - began > kLongStep || (status == Queue::GOT_EVENT && open_calls > 1))
    Wake(helpers_, now);
  return status;
}

int Poller::CheckHeartbeat() {
  const int missed = heartbeat_.Check();
  if (missed > 0 && !pinging_.exchange(true))
    ping_.Set(queue_.get(), gpr_now(GPR_CLOCK_MONOTONIC), &ping_);
  return missed;
}

void Poller::Moves(size_t bytes) {
  if (bytes >= kLargeMessage) Wake(bulk_helpers_, Now());
}

void Poller::Wake(ThreadGroup& group, Time now) {
  if (group.until.load() > now + group.stay / 2 || group.until.exchange(now + group.stay) > now)
    return;
  const MutexLock lock(mutex_);
  group.woken.notify_all();
}

void Poller::Lead() {
  for (Time last_event;;) {
    const Time now = Now();
    // A call that is with the device is worth a longer wait.
    const bool spins = now - last_event < options_.spin * (open_calls > 0 ? 10 : 1) &&
                       open_calls <= kMostCallsToSpin;
    const Queue::NextStatus status = Poll(spins ? Duration::zero() : kForever);
    if (status == Queue::SHUTDOWN) return;
    if (status == Queue::GOT_EVENT) last_event = Now();
  }
}

void Poller::Help(ThreadGroup* group) {
  while (true) {
    {
      const MutexLock lock(mutex_);
      while (!stopping_ && Now() >= group->until.load()) mutex_.Wait(group->woken);
      if (stopping_) return;
    }
    while (Now() < group->until.load()) {
      if (Poll(group->stay) == Queue::SHUTDOWN) return;
    }
  }
}

void Poller::PollLazily() {
  for (auto status = Queue::TIMEOUT; status != Queue::SHUTDOWN;) {
    status = Poll(status == Queue::GOT_EVENT ? milliseconds(1) : Duration::zero());
    if (status == Queue::TIMEOUT) std::this_thread::sleep_for(kLazyNap);
  }
}

}  // namespace normd::rpc
