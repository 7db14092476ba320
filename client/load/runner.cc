#include "client/load/runner.h"

#include <sys/prctl.h>

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <random>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "normd/kernels/status.h"

namespace normd::load {
namespace {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;

double Seconds(Clock::duration duration) { return std::chrono::duration<double>(duration).count(); }
Time After(Time time, double seconds) {
  return time + std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

// When calls are meant to start. In an open loop that does not depend on the
// answers, so a stall shows in the latency of every call that it holds up.
struct Schedule {
  Schedule(const Settings& settings, Time now)
      : rate(settings.rate),
        begin(now),
        counted(After(begin, settings.warmup_seconds)),
        end(After(counted, settings.seconds)) {}

  // Waits until the next call is due.
  std::optional<Time> Next() {
    const Time now = Clock::now();
    if (now >= end) return std::nullopt;
    if (rate == 0) return now;
    const double due = static_cast<double>(taken++) / rate;
    if (due >= Seconds(end - begin)) return std::nullopt;
    std::this_thread::sleep_until(After(begin, due));
    return After(begin, due);
  }

  bool HasOverdue() const {
    return static_cast<double>(taken) / rate <= Seconds(Clock::now() - begin);
  }

  const double rate;
  const Time begin;
  const Time counted;  // The end of the warm-up.
  const Time end;
  std::atomic<int64_t> taken = 0;
  std::atomic<int64_t> ended = 0;
};

class Caller {
 public:
  Caller(client::Client client, std::vector<std::unique_ptr<Sender>> senders,
         const Settings& settings, unsigned seed)
      : tallies(senders.size()),
        client_(std::move(client)),
        senders_(std::move(senders)),
        settings_(settings),
        random_(seed) {
    std::vector<double> weights;
    weights.reserve(senders_.size());
    for (const auto& sender : senders_) weights.push_back(sender->prepared().item->weight);
    pick_ = {weights.begin(), weights.end()};
  }

  // Makes the connection, and finds a workload that cannot work.
  absl::Status Try(bool everything) {
    for (const auto& sender : senders_) {
      const Outcome outcome = sender->Judge(sender->Call());
      if (outcome.wrong) return absl::DataLossError("--verify: a reply is wrong");
      if (outcome.status.code() != sender->prepared().item->expected)
        NORMD_RETURN_IF_ERROR(outcome.status);
      if (!everything) break;
    }
    return absl::OkStatus();
  }

  void Run(Schedule& schedule) {
    // Or each sleep of an open loop would run 50 us over.
    prctl(PR_SET_TIMERSLACK, 1);
    schedule_ = &schedule;
    if (senders_[0]->prepared().item->transport == Transport::kStream) {
      while (Clock::now() < schedule.end) RunStream();
      return;
    }
    while (const std::optional<Time> start = schedule.Next()) {
      const size_t item = pick_(random_);
      const auto reply = senders_[item]->Call();
      const Time answered = Clock::now();
      Count({item, *start}, answered, senders_[item]->Judge(reply));
    }
  }

  std::vector<Tally> tallies;

 private:
  struct Sent {
    size_t item;
    Time start;  // When it was due, which in an open loop may be well before it was sent.
    Time sent = Clock::now();
  };

  void Count(const Sent& sent, Time answered, const Outcome& outcome) {
    ++schedule_->ended;
    Tally& tally = tallies[sent.item];
    const Prepared& prepared = senders_[sent.item]->prepared();
    const bool as_expected = outcome.status.code() == prepared.item->expected;
    if (outcome.wrong || (outcome.status.ok() && !as_expected)) {
      ++tally.wrong;
    } else if (!as_expected) {
      const bool reset = absl::IsResourceExhausted(outcome.status) &&
                         !absl::StrContains(outcome.status.message(), "--") &&
                         !absl::StrContains(outcome.status.message(), "; try again in");
      Tally::Failure& failure =
          tally.failures[reset ? "RESET" : absl::StatusCodeToString(outcome.status.code())];
      if (failure.count++ == 0) failure.example = std::string(outcome.status.message());
    } else if (answered >= schedule_->counted) {
      tally.latency.Add(Seconds(answered - sent.start));
      if (!outcome.status.ok()) return;
      const v1::Timing& timing = outcome.timing;
      tally.Merge({.bytes = prepared.x_bytes,
                   .answered = 1,
                   .stage_seconds = {timing.decode_seconds(), timing.queue_seconds(),
                                     timing.gather_seconds(), timing.device_seconds()},
                   .batch_sizes = static_cast<double>(timing.batch_size())});
    }
  }

  // Up to `count` calls in one message. False once there is no more to send.
  bool Send(client::Stream& stream, int count) {
    std::vector<client::StreamCall> calls;
    std::optional<Time> start;
    for (int64_t bytes = 0; count > 0; --count) {
      if (!calls.empty() && settings_.rate > 0 && !schedule_->HasOverdue()) break;
      if (bytes > 1 << 20 && !stream.Send(std::exchange(calls, {}))) return false;
      if (calls.empty()) bytes = 0;
      start = schedule_->Next();
      if (!start) break;
      const size_t item = pick_(random_);
      bytes += 2 * senders_[item]->prepared().x_bytes;
      calls.push_back({++last_id_, senders_[item]->request(), settings_.timeout_seconds});
      const std::lock_guard lock(mutex_);
      sent_[last_id_] = {item, *start};
    }
    if (!stream.Send(calls)) return false;
    if (!start) stream.CloseSend();
    return start.has_value();
  }

  // Cancels the stream if the server lets a time limit pass without a word. A server that is
  // running reports a late call itself, within the grace.
  void Watch(const std::stop_token& stop, client::Stream& stream) {
    constexpr auto kGrace = std::chrono::milliseconds(500);
    std::unique_lock lock(mutex_);
    for (std::condition_variable_any never;
         !never.wait_for(lock, stop, kGrace / 2, [&] { return stop.stop_requested(); });) {
      Time since = schedule_->end;
      for (const auto& [id, sent] : sent_) since = std::min(since, sent.sent);
      overdue_ = Clock::now() > After(since + kGrace, settings_.timeout_seconds);
      if (overdue_) return stream.Cancel();
    }
  }

  void RunStream() {
    client::Stream stream = client_.OpenStream();
    std::jthread watchdog;
    if (settings_.timeout_seconds > 0)
      watchdog = std::jthread([&](const std::stop_token& stop) { Watch(stop, stream); });
    bool refills = settings_.rate == 0 && Send(stream, settings_.depth);
    std::thread sender([&] {
      while (settings_.rate > 0 && Send(stream, settings_.depth)) {
      }
    });
    absl::StatusOr<v1::CallStreamResponse> response;
    while ((response = stream.Receive()).ok() && response->results_size() > 0) {
      const Time answered = Clock::now();
      for (const v1::StreamResult& result : response->results()) {
        std::unique_lock lock(mutex_);
        const auto sent = sent_.extract(result.id());
        lock.unlock();
        if (sent.empty()) ++tallies[0].wrong;
        if (!sent.empty())
          Count(sent.mapped(), answered, senders_[sent.mapped().item]->Judge(result));
      }
      refills = refills && Send(stream, response->results_size());
    }
    sender.join();
    watchdog = {};
    if (absl::IsCancelled(response.status()) && std::exchange(overdue_, false))
      response = absl::DeadlineExceededError("the server did not answer within --timeout");
    const absl::Status cause = response.ok()
                                   ? absl::DataLossError("the stream ended without an answer")
                                   : response.status();
    for (const auto& [id, sent] : std::exchange(sent_, {})) Count(sent, Clock::now(), {cause});
    // Before opening another, or until an open loop's last call would have been due.
    std::this_thread::sleep_until(std::min(schedule_->end, After(Clock::now(), 0.05)));
  }

  const client::Client client_;
  const std::vector<std::unique_ptr<Sender>> senders_;
  const Settings& settings_;
  Schedule* schedule_ = nullptr;
  std::mt19937 random_;
  std::discrete_distribution<size_t> pick_;
  uint64_t last_id_ = 0;
  bool overdue_ = false;
  std::mutex mutex_;
  std::unordered_map<uint64_t, Sent> sent_;
};

void ShowProgress(const std::stop_token& stop, const Schedule& schedule) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any never;
  for (int64_t before = 0; !never.wait_for(lock, stop, std::chrono::seconds(1),
                                           [&] { return stop.stop_requested(); });) {
    const int64_t ended = schedule.ended;
    absl::FPrintF(stderr, "\r%.0f of %.0f s, %d calls/s\033[K",
                  Seconds(Clock::now() - schedule.begin), Seconds(schedule.end - schedule.begin),
                  ended - std::exchange(before, ended));
  }
  absl::FPrintF(stderr, "\r\033[K");
}

}  // namespace

void Tally::Merge(const Tally& other) {
  latency.Merge(other.latency);
  bytes += other.bytes;
  answered += other.answered;
  for (size_t i = 0; i < stage_seconds.size(); ++i) stage_seconds[i] += other.stage_seconds[i];
  batch_sizes += other.batch_sizes;
  wrong += other.wrong;
  for (const auto& [code, failure] : other.failures)
    failures[code] = {failures[code].count + failure.count, failure.example};
}

int64_t Tally::failed() const {
  int64_t count = 0;
  for (const auto& [code, failure] : failures) count += failure.count;
  return count;
}

absl::StatusOr<Runner> Runner::Create(const std::vector<Item>& items, Connect connect,
                                      bool verify) {
  Runner runner;
  runner.connect_ = std::move(connect);
  for (const Item& item : items) {
    if ((item.transport == Transport::kStream) != (items[0].transport == Transport::kStream))
      return Invalid(
          "the workload mixes stream with other transports; run two normctl side by side");
    std::vector<Prepared>& variants = runner.prepared_.emplace_back();
    do {
      NORMD_ASSIGN_OR_RETURN(Prepared prepared,
                             Prepared::Create(item, static_cast<int>(variants.size()), verify));
      variants.push_back(std::move(prepared));
    } while (verify && variants.size() < (variants[0].x_bytes < 1 << 20 ? 8U : 2U));
  }
  return runner;
}

absl::StatusOr<Result> Runner::Run(const Settings& settings) const {
  std::vector<client::Client> connections;
  std::vector<std::unique_ptr<Caller>> callers;
  for (int i = 0; i < settings.callers; ++i) {
    const bool fresh = settings.connections == 0 || i < settings.connections;
    if (fresh) connections.push_back(connect_());
    const client::Client& client = connections[i % connections.size()];
    std::vector<std::unique_ptr<Sender>> senders;
    for (const auto& variants : prepared_) {
      NORMD_ASSIGN_OR_RETURN(auto sender, Sender::Create(client, variants[i % variants.size()],
                                                         settings.shared_memory_prefix));
      senders.push_back(std::move(sender));
    }
    callers.push_back(std::make_unique<Caller>(client, std::move(senders), settings,
                                               settings.seed * settings.callers + i + 1));
    if (fresh && !settings.allow_errors) NORMD_RETURN_IF_ERROR(callers.back()->Try(i == 0));
  }
  Schedule schedule(settings, Clock::now());
  {
    std::jthread progress;
    if (settings.progress) progress = std::jthread(ShowProgress, std::cref(schedule));
    std::vector<std::jthread> threads;
    threads.reserve(callers.size());
    for (const auto& caller : callers) threads.emplace_back([&] { caller->Run(schedule); });
  }
  Result result{settings,
                std::max({settings.seconds, Seconds(Clock::now() - schedule.counted), 1e-9})};
  const auto due = static_cast<int64_t>(settings.rate * Seconds(schedule.end - schedule.begin));
  result.unsent = std::max<int64_t>(due - schedule.ended, 0);
  for (size_t item = 0; item < prepared_.size(); ++item) {
    Tally& tally = result.items.emplace_back(prepared_[item][0].item->name, Tally()).second;
    for (const auto& caller : callers) tally.Merge(caller->tallies[item]);
    result.total.Merge(tally);
  }
  return result;
}

}  // namespace normd::load
