#include <deque>

#include "normd/kernels/status.h"
#include "normd/v1/service.pb.h"
#include "server/rpc/norm/streaming_calls.h"
#include "server/rpc/submit.h"
#include "wire/codec.h"

namespace normd::rpc {
namespace {

// Results share a message up to here, well under gRPC's default receive limit.
constexpr size_t kMessageBytes = size_t{1} << 20;

// Results that are ready while a write is under way all go in the next one.
class CallStream : public Call {
 public:
  explicit CallStream(const Setting& setting)
      : Call(setting),
        forward_(backend().metrics.ForMethod("Forward")),
        backward_(backend().metrics.ForMethod("Backward")) {}

 private:
  struct Result {
    std::vector<grpc::Slice> slices;
    size_t bytes = 0;
    std::shared_ptr<const void> lease;
  };

  void Begin() override {
    absl::Status status = TakeStream();
    if (!status.ok()) return End(status);
    Update([this]() ABSL_NO_THREAD_SAFETY_ANALYSIS { begun_ = true; });
  }

  void OnDrain() override {
    Update([] {});
  }

  void OnReadDone(bool ok) override {
    bool wanted = false;
    Update([&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { wanted = submitting_ = ok && !ended_; });
    const absl::Status status =
        wanted ? Contained([this] { return SubmitAll(); }) : absl::OkStatus();
    message_.Clear();
    Update([&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      reading_ = submitting_ = false;
      if ((!ok || !status.ok()) && !last_status_) last_status_ = status;
    });
  }

  absl::Status SubmitAll() {
    const Options& options = backend().options;
    if (message_.Length() > options.max_stream_message_bytes) {
      return absl::ResourceExhaustedError(absl::StrCat("the message has ", message_.Length(),
                                                       " bytes; --max-stream-message-bytes is ",
                                                       options.max_stream_message_bytes));
    }
    const auto request = std::make_shared<v1::CallStreamRequest>();
    NORMD_RETURN_IF_ERROR(wire::ParseWhole(message_, *request));
    if (request->calls_size() > options.max_stream_calls) {
      return absl::ResourceExhaustedError(absl::StrCat("the message has ", request->calls_size(),
                                                       " calls; --max-stream-calls is ",
                                                       options.max_stream_calls));
    }
    std::vector<engine::Engine::Ticket> tickets;
    for (const v1::StreamCall& call : request->calls())
      tickets.push_back(SubmitOne(call, request, message_.Length() / request->calls_size()));
    {
      const MutexLock lock(mutex_);
      std::erase_if(tickets_, [](const auto& ticket) { return ticket.expired(); });
      tickets_.insert(tickets_.end(), tickets.begin(), tickets.end());
      if (!cancelled_) return absl::OkStatus();
    }
    OnCancel();
    return absl::OkStatus();
  }

  engine::Engine::Ticket SubmitOne(const v1::StreamCall& call,
                                   const std::shared_ptr<const void>& lease, size_t share) {
    {
      const MutexLock lock(mutex_);
      ++unanswered_;
    }
    const Time now = Now();
    const double timeout = call.timeout_seconds();
    const bool timed = timeout > 0 && timeout < 1e8;
    const auto decode = [&](Decoded& decoded) {
      decoded.request.leased_bytes = share;
      if (!(timeout >= 0)) return Invalid("timeout_seconds is ", timeout, "; expected at least 0");
      if (call.has_forward()) return Decode(call.forward(), lease, decoded);
      if (call.has_backward()) return Decode(call.backward(), lease, decoded);
      return Invalid("the call has no request; expected forward or backward");
    };
    return Submit(*this, now, timed ? std::min(deadline(), now + FromSeconds(timeout)) : deadline(),
                  decode,
                  [self = Self(this), id = call.id(), backward = call.has_backward()](
                      std::optional<Kind> kind, absl::StatusOr<Encoded> reply) {
                    self->Post(id, backward, kind, std::move(reply));
                  });
  }

  void Post(uint64_t id, bool backward, std::optional<Kind> kind, absl::StatusOr<Encoded> reply) {
    Report(backward ? backward_ : forward_, kind, reply.status(), std::to_string(id));
    v1::StreamResult head;
    head.set_id(id);
    Result result;
    if (reply.ok()) {
      result.lease = std::move(reply->lease);
    } else {
      head.set_code(static_cast<int>(reply.status().code()));
      head.set_message(ToGrpc(reply.status()).error_message());
      head.set_retry_after_seconds(Seconds(RetryAfter(reply.status()).value_or(Duration::zero())));
    }
    result.bytes = wire::AppendNested(
        v1::CallStreamResponse::kResultsFieldNumber, head,
        backward ? v1::StreamResult::kBackwardFieldNumber : v1::StreamResult::kForwardFieldNumber,
        reply.ok() ? &reply->message : nullptr, result.slices);
    Update([&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { ready_.push_back(std::move(result)); });
  }

  void OnWritten(bool ok) override {
    Update([&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      unanswered_ -= std::exchange(writing_, 0);
      broken_ |= !ok;
    });
  }

  void OnCancel() override {
    std::vector<engine::Engine::Ticket> tickets;
    Update([&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      cancelled_ = broken_ = true;
      tickets.swap(tickets_);
    });
    for (const auto& ticket : tickets) backend().engine.Cancel(ticket);
  }

  // Makes a change under the lock, and then whatever steps follow from it. One
  // thread at a time takes steps, with no lock held, and finishing is the last.
  void Update(absl::FunctionRef<void()> change) {
    const auto self = Self(this);
    mutex_.Lock();
    change();
    if (!std::exchange(stepping_, true)) {
      while (const std::function<void()> step = NextStep()) {
        mutex_.Unlock();
        step();
        mutex_.Lock();
      }
      stepping_ = false;
    }
    mutex_.Unlock();
  }

  std::function<void()> NextStep() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!begun_ || ended_) return nullptr;
    if (broken_) {
      last_status_ = absl::CancelledError("the stream was cancelled");
      unanswered_ -= std::ssize(ready_);
      if (!ready_.empty()) return [dropped = std::exchange(ready_, {})] {};
    }
    if (backend().draining && !last_status_)
      last_status_ = absl::UnavailableError("the server is stopping");
    if (!reading_ && !last_status_ && unanswered_ < backend().options.max_stream_calls) {
      reading_ = true;
      return [this] { StartRead(&message_); };
    }
    if (writing_ == 0 && !ready_.empty()) return TakeResults();
    if (!last_status_ || unanswered_ > 0 || submitting_) return nullptr;
    ended_ = true;
    return [this, status = *last_status_] { End(status); };
  }

  std::function<void()> TakeResults() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const auto results = std::make_shared<std::vector<Result>>();
    for (size_t bytes = 0;
         !ready_.empty() && (bytes == 0 || bytes + ready_.front().bytes <= kMessageBytes);
         ready_.pop_front())
      bytes += results->emplace_back(std::move(ready_.front())).bytes;
    writing_ = std::ssize(*results);
    return [this, results] {
      std::vector<grpc::Slice> slices;
      for (Result& result : *results)
        std::move(result.slices.begin(), result.slices.end(), std::back_inserter(slices));
      Write({slices.data(), slices.size()}, results);
    };
  }

  Metrics::Method& forward_;
  Metrics::Method& backward_;
  grpc::ByteBuffer message_;

  Mutex mutex_;
  std::deque<Result> ready_ ABSL_GUARDED_BY(mutex_);
  std::vector<engine::Engine::Ticket> tickets_ ABSL_GUARDED_BY(mutex_);
  // Calls from their reading until their result is written, and those being written.
  int64_t unanswered_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t writing_ ABSL_GUARDED_BY(mutex_) = 0;
  // Set once nothing more will be read.
  std::optional<absl::Status> last_status_ ABSL_GUARDED_BY(mutex_);
  bool begun_ ABSL_GUARDED_BY(mutex_) = false;
  bool stepping_ ABSL_GUARDED_BY(mutex_) = false;
  bool reading_ ABSL_GUARDED_BY(mutex_) = false;
  bool submitting_ ABSL_GUARDED_BY(mutex_) = false;
  bool broken_ ABSL_GUARDED_BY(mutex_) = false;
  bool cancelled_ ABSL_GUARDED_BY(mutex_) = false;
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace

std::shared_ptr<Call> NewCallStream(const Call::Setting& setting) {
  return std::make_shared<CallStream>(setting);
}

}  // namespace normd::rpc
