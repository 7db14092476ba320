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
        backward_(backend().metrics.ForMethod("Backward")) {
    may_idle_ = true;
  }

 private:
  struct Result {
    std::vector<grpc::Slice> slices;
    size_t bytes = 0;
    std::shared_ptr<const void> lease;
  };

  enum class State : uint8_t {
    kNew,
    kPaused,     // It reads again once few enough calls are unanswered.
    kReading,    // A message is arriving, or its calls are being submitted.
    kClosing,    // It reads no more, and ends with last_status_ once every call is answered.
    kCancelled,  // Likewise, but the answers are dropped.
    kEnded,
  };

  void OnStart() override {
    if (const absl::Status status = TakeStream(); !status.ok()) return End(status);
    {
      const MutexLock lock(mutex_);
      state_ = State::kPaused;
    }
    Advance();
  }

  void OnDrain() override { Advance(); }

  void OnReadDone(bool ok) override {
    {
      const MutexLock lock(mutex_);
      if (state_ != State::kReading) return;
      // The message counts as a call, so that the stream cannot end while it is being submitted.
      ++unanswered_;
      if (!ok) Close(absl::OkStatus());
    }
    if (!ok) return AfterMessage(absl::OkStatus());
    Receive([this] { AfterMessage(Contained([this] { return SubmitAll(); })); });
  }

  void AfterMessage(const absl::Status& status) {
    {
      const MutexLock lock(mutex_);
      --unanswered_;
      if (!status.ok()) Close(status);
      if (state_ == State::kReading) state_ = State::kPaused;
    }
    Advance();
  }

  absl::Status SubmitAll() {
    v1::CallStreamRequest request;
    NORMD_RETURN_IF_ERROR(TakeMessage(request));
    if (const int most = backend().options.max_stream_calls; request.calls_size() > most) {
      return absl::ResourceExhaustedError(absl::StrCat("the message has ", request.calls_size(),
                                                       " calls; --max-stream-calls is ", most));
    }
    for (const v1::StreamCall& call : request.calls()) SubmitOne(call);
    return absl::OkStatus();
  }

  void SubmitOne(const v1::StreamCall& call) {
    {
      const MutexLock lock(mutex_);
      ++unanswered_;
    }
    const Time now = Now();
    const double timeout = call.timeout_seconds();
    const bool timed = timeout > 0 && timeout < 1e8;
    const Time due = timed ? std::min(deadline(), now + FromSeconds(timeout)) : deadline();
    // A rank's time depends on the other ranks, and not on the load.
    const bool is_rank = call.forward().has_sync() || call.backward().has_sync();
    const auto load =
        backend().shedder.Admit(identity(), now, timed && !is_rank ? due : Time::max());
    Metrics::Method& method = call.has_backward() ? backward_ : forward_;
    submitter_.Submit(
        Self(this), method, now, due,
        [&](Decoded& decoded) { return load.ok() ? Decode(call, decoded) : load.status(); },
        [self = Self(this), id = call.id(), backward = call.has_backward(), &method,
         ticket = load.value_or(LoadShedder::Ticket())](std::optional<Kind> kind,
                                                        absl::StatusOr<Encoded> reply) {
          const absl::StatusCode code =
              self->Report(method, kind, reply.status(), std::to_string(id));
          self->backend().shedder.Finish(ticket, code, Now());
          self->Post(id, backward, std::move(reply));
        });
  }

  void Post(uint64_t id, bool backward, absl::StatusOr<Encoded> reply) {
    v1::StreamResult head;
    head.set_id(id);
    Result result;
    if (reply.ok()) {
      result.lease = std::move(reply->lease);
    } else {
      head.set_code(static_cast<int>(reply.status().code()));
      head.set_message(ShortMessage(reply.status()));
      head.set_retry_after_seconds(Seconds(RetryAfter(reply.status()).value_or(Duration::zero())));
    }
    result.bytes = wire::AppendNested(
        v1::CallStreamResponse::kResultsFieldNumber, head,
        backward ? v1::StreamResult::kBackwardFieldNumber : v1::StreamResult::kForwardFieldNumber,
        reply.ok() ? &reply->message : nullptr, result.slices);
    {
      const MutexLock lock(mutex_);
      ready_.push_back(std::move(result));
    }
    Advance();
  }

  void OnWritten(bool ok) override {
    {
      const MutexLock lock(mutex_);
      unanswered_ -= std::exchange(writing_, 0);
    }
    ok ? Advance() : OnCancel();
  }

  void OnCancel() override {
    {
      const MutexLock lock(mutex_);
      if (state_ == State::kNew || state_ == State::kEnded) return;
      state_ = State::kCancelled;
      last_status_ = absl::CancelledError("the stream was cancelled");
    }
    submitter_.Cancel();
    Advance();
  }

  void Close(const absl::Status& status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (state_ != State::kPaused && state_ != State::kReading) return;
    state_ = State::kClosing;
    last_status_ = status;
  }

  // Takes whatever step the state allows. A read starts under the lock, so that it cannot follow
  // the end. A write need not, because its results are unanswered until it is done.
  void Advance() ABSL_LOCKS_EXCLUDED(mutex_) {
    const auto self = Self(this);
    std::shared_ptr<std::vector<Result>> results;
    std::optional<absl::Status> end;
    {
      const MutexLock lock(mutex_);
      if (backend().draining) Close(absl::UnavailableError("the server is stopping"));
      if (state_ == State::kCancelled) {
        unanswered_ -= std::ssize(ready_);
        ready_.clear();
      }
      if (state_ == State::kPaused && unanswered_ < backend().options.max_stream_calls) {
        state_ = State::kReading;
        StartRead(backend().options.max_stream_message_bytes, "--max-stream-message-bytes");
      }
      if (writing_ == 0 && !ready_.empty()) results = TakeResults();
      if ((state_ == State::kClosing || state_ == State::kCancelled) && unanswered_ == 0) {
        state_ = State::kEnded;
        end = last_status_;
      }
    }
    if (end) End(*end);
    if (!results) return;
    std::vector<grpc::Slice> slices;
    for (Result& result : *results)
      std::move(result.slices.begin(), result.slices.end(), std::back_inserter(slices));
    Write({slices.data(), slices.size()}, results);
  }

  std::shared_ptr<std::vector<Result>> TakeResults() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    auto results = std::make_shared<std::vector<Result>>();
    for (size_t bytes = 0;
         !ready_.empty() && (bytes == 0 || bytes + ready_.front().bytes <= kMessageBytes);
         ready_.pop_front())
      bytes += results->emplace_back(std::move(ready_.front())).bytes;
    writing_ = std::ssize(*results);
    return results;
  }

  Metrics::Method& forward_;
  Metrics::Method& backward_;
  Submitter submitter_{backend().engine};

  Mutex mutex_;
  std::deque<Result> ready_ ABSL_GUARDED_BY(mutex_);
  // Calls from their reading until their result is written, and those being written.
  int64_t unanswered_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t writing_ ABSL_GUARDED_BY(mutex_) = 0;
  State state_ ABSL_GUARDED_BY(mutex_) = State::kNew;
  absl::Status last_status_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::shared_ptr<Call> NewCallStream(const Call::Setting& setting) {
  return std::make_shared<CallStream>(setting);
}

}  // namespace normd::rpc
