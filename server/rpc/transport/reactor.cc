#include "server/rpc/transport/reactor.h"

#include <grpc/grpc.h>

#include "absl/strings/str_cat.h"
#include "server/base/quote.h"
#include "wire/codec.h"

namespace normd::rpc {
namespace {

class UnknownMethod : public Reactor {
  void OnStart() override {
    Finish(absl::UnimplementedError("this port has no method " + Quote(context().method())));
  }
};

}  // namespace

// Owns itself until a call comes. Then the reactor owns it, and it keeps the
// reactor alive until the call's last event.
class GrpcCall {
 public:
  static void Await(Router& router, Poller& poller, Connections& connections) {
    auto* call = new GrpcCall(router, poller, connections);
    call->context_.AsyncNotifyWhenDone(&call->closed_);
    router.generic_.RequestCall(&call->context_, &call->stream_, poller.queue(), poller.queue(),
                                &call->began_);
  }

 private:
  friend class Reactor;

  struct Step final : Poller::Event {
    Step(GrpcCall& owner, void (GrpcCall::*handler)(bool)) : call(owner), handle(handler) {}
    void Happen(bool ok) override { (call.*handle)(ok); }

    GrpcCall& call;
    void (GrpcCall::*handle)(bool);
  };

  GrpcCall(Router& router, Poller& poller, Connections& connections)
      : router_(router), poller_(poller), connections_(connections) {}

  void Began(bool ok) {
    std::unique_ptr<GrpcCall> self(this);
    if (!ok) return;
    ++poller_.live_calls;
    Await(router_, poller_, connections_);
    ++poller_.open_calls;
    reactor_ = router_.Make(context_.method());
    reactor_->call_ = std::move(self);
    reactor_->peer_ = context_.peer();
    absl::Status status = reactor_->Authenticate();
    // A caller without a token may be sending at any time, whether we read or not.
    if (!reactor_->authenticated_) {
      reactor_->read_flag_ = Reactor::kAnonymousLimit;
      reactor_->read_since_ = Now();
      reactor_->read_limit_ = Connections::kAnonymousMessageBytes;
    }
    status.Update(connections_.Open(reactor_, reactor_->peer_));
    started_ = status.ok();
    started_ ? reactor_->OnStart() : reactor_->OnRefusedAtStart(status);
    Meet();
  }

  void Closed(bool /*ok*/) {
    if (context_.IsCancelled()) cancelled_ = true;
    Meet();
  }

  // Began and Closed may come in either order.
  void Meet() {
    if (!met_.exchange(true)) return;
    if (cancelled_ && started_) reactor_->OnCancel();
    Release(true);
  }

  void Read(bool ok) {
    if (ok) poller_.Moves(reactor_->message_.Length());
    // A read ends in the same way for a caller that has sent all and for one that has gone.
    if (!ok && grpc_call_failed_before_recv_message(context_.c_call()) != 0) cancelled_ = true;
    Connections::CountRead(*reactor_, ok ? reactor_->message_.Length() : 0);
    if (!ok || reactor_->authenticated_) reactor_->read_limit_ = 0;
    reactor_->OnReadDone(ok);
    Release(ok);
  }

  void BeginWrite(size_t bytes) {
    reactor_->write_since_ = Now();
    poller_.Moves(bytes);
    Connections::CountWrite(*reactor_, bytes);
  }

  void Wrote(bool ok) {
    reactor_->write_since_ = Time::max();
    reactor_->OnWriteDone(ok);
    Release(ok);
  }

  void Release(bool /*ok*/) {
    if (--holds_ > 0) return;
    reactor_->over_ = true;
    reactor_->OnDone();
    connections_.Close(*reactor_);
    --poller_.live_calls;
    const auto last = std::move(reactor_);
  }

  void Uncount() {
    if (counted_.exchange(false)) --poller_.open_calls;
  }

  Router& router_;
  Poller& poller_;
  Connections& connections_;
  grpc::GenericServerContext context_;
  grpc::GenericServerAsyncReaderWriter stream_{&context_};
  Step began_{*this, &GrpcCall::Began};
  Step closed_{*this, &GrpcCall::Closed};
  Step read_{*this, &GrpcCall::Read};
  Step wrote_{*this, &GrpcCall::Wrote};
  Step finished_{*this, &GrpcCall::Release};
  std::shared_ptr<Reactor> reactor_;
  bool started_ = false;
  // One for Meet, one for the finish, and one for each read or write under way.
  std::atomic<int> holds_ = 2;
  std::atomic<bool> met_ = false;
  std::atomic<bool> cancelled_ = false;
  std::atomic<bool> counted_ = true;
};

Reactor::Reactor() = default;
Reactor::~Reactor() = default;

void Reactor::OnStart() {
  Linger();
  StartRead();
}

// Each of these holds the call: its event may end it on another thread before gRPC returns.
void Reactor::StartRead(size_t limit, const char* flag) {
  const auto self = shared_from_this();
  read_flag_ = flag;
  read_since_ = Now();
  read_limit_ = message_limit_ = limit;
  ++call_->holds_;
  call_->stream_.Read(&message_, &call_->read_);
}

void Reactor::StartWrite(const grpc::ByteBuffer& message) {
  const auto self = shared_from_this();
  ++call_->holds_;
  call_->BeginWrite(message.Length());
  call_->stream_.Write(message, &call_->wrote_);
}

void Reactor::StartWriteAndFinish(const grpc::ByteBuffer& message) {
  const auto self = shared_from_this();
  call_->Uncount();
  call_->BeginWrite(message.Length());
  call_->stream_.WriteAndFinish(message, {}, grpc::Status::OK, &call_->finished_);
}

void Reactor::Finish(const absl::Status& status) {
  const auto self = shared_from_this();
  // A negative time tells a client's retry policy that no retry could succeed.
  if (absl::IsResourceExhausted(status)) {
    const std::optional<Duration> wait = RetryAfter(status);
    context().AddTrailingMetadata("grpc-retry-pushback-ms",
                                  std::to_string(wait ? *wait / std::chrono::milliseconds(1) : -1));
  }
  call_->Uncount();
  call_->BeginWrite(0);
  call_->stream_.Finish({static_cast<grpc::StatusCode>(status.code()), ShortMessage(status)},
                        &call_->finished_);
}

void Reactor::Abort(const absl::Status& cause) {
  if (over_.exchange(true)) return;
  aborted_at_ = Now();
  OnAbort(cause);
  grpc_call_cancel_with_status(context().c_call(), static_cast<grpc_status_code>(cause.code()),
                               ShortMessage(cause).c_str(), nullptr);
}

absl::Status Reactor::CheckSize(size_t limit, const char* flag) const {
  if (message_.Length() <= limit) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("the message has ", message_.Length(), " bytes; ", flag, " is ", limit));
}

absl::Status Reactor::TakeMessage(google::protobuf::Message& parsed) {
  absl::Status status = CheckSize(message_limit_, read_flag_);
  if (status.ok()) status = wire::ParseWhole(message_, parsed);
  message_.Clear();
  return status;
}

void Reactor::Linger() { call_->Uncount(); }

grpc::GenericServerContext& Reactor::context() const { return call_->context_; }

bool Reactor::cancelled() const { return call_->cancelled_; }

void Router::Add(const std::string& service, const std::string& method, Factory factory) {
  services_.insert(service);
  by_path_[absl::StrCat("/", service, "/", method)] = std::move(factory);
}

std::shared_ptr<Reactor> Router::Make(const std::string& path) const {
  const auto found = by_path_.find(path);
  return found == by_path_.end() ? std::make_shared<UnknownMethod>() : found->second();
}

void Router::Accept(Poller& poller, Connections& connections) {
  // More than one, so that a burst of calls does not wait for each to be taken in turn.
  constexpr int kReady = 32;
  for (int i = 0; i < kReady; ++i) GrpcCall::Await(*this, poller, connections);
}

}  // namespace normd::rpc
