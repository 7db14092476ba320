#include "server/rpc/transport/reactor.h"

#include <grpcpp/impl/rpc_service_method.h>
#include <grpcpp/support/async_stream.h>

namespace normd::rpc {

// Owns itself until a call comes. Then the reactor owns it, and it keeps the
// reactor alive until the call's last event.
class GrpcCall {
 public:
  static void Await(RawService& service, int method, Poller& poller) {
    auto* wire = new GrpcCall(service, method, poller);
    wire->context_.AsyncNotifyWhenDone(&wire->closed_);
    service.RequestAsyncBidiStreaming(method, &wire->context_, &wire->stream_, poller.queue(),
                                      poller.queue(), &wire->began_);
  }

 private:
  friend class Reactor;

  struct Step final : Poller::Event {
    Step(GrpcCall& owner, void (GrpcCall::*handler)(bool)) : wire(owner), handle(handler) {}
    void Happen(bool ok) override { (wire.*handle)(ok); }

    GrpcCall& wire;
    void (GrpcCall::*handle)(bool);
  };

  GrpcCall(RawService& service, int method, Poller& poller)
      : service_(service), method_(method), poller_(poller) {}

  void Began(bool ok) {
    std::unique_ptr<GrpcCall> self(this);
    if (!ok) return;
    ++poller_.live_calls;
    Await(service_, method_, poller_);
    ++poller_.open_calls;
    reactor_ = service_.methods_[method_].second();
    reactor_->call_ = std::move(self);
    reactor_->OnStart();
    Meet();
  }

  void Closed(bool /*ok*/) {
    cancelled_ = context_.IsCancelled();
    Meet();
  }

  // Began and Closed may come in either order.
  void Meet() {
    if (!met_.exchange(true)) return;
    if (cancelled_) reactor_->OnCancel();
    Release(true);
  }

  void Read(bool ok) {
    if (ok) poller_.Moves(reading_->Length());
    reactor_->OnReadDone(ok);
    Release(ok);
  }

  void Wrote(bool ok) {
    reactor_->OnWriteDone(ok);
    Release(ok);
  }

  void Release(bool /*ok*/) {
    if (--holds_ > 0) return;
    reactor_->OnDone();
    --poller_.live_calls;
    const auto last = std::move(reactor_);
  }

  void Uncount() {
    if (counted_.exchange(false)) --poller_.open_calls;
  }

  RawService& service_;
  const int method_;
  Poller& poller_;
  grpc::ServerContext context_;
  grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer> stream_{&context_};
  Step began_{*this, &GrpcCall::Began};
  Step closed_{*this, &GrpcCall::Closed};
  Step read_{*this, &GrpcCall::Read};
  Step wrote_{*this, &GrpcCall::Wrote};
  Step finished_{*this, &GrpcCall::Release};
  std::shared_ptr<Reactor> reactor_;
  const grpc::ByteBuffer* reading_ = nullptr;
  // One for Meet, one for the finish, and one for each read or write under way.
  std::atomic<int> holds_ = 2;
  std::atomic<bool> met_ = false;
  std::atomic<bool> cancelled_ = false;
  std::atomic<bool> counted_ = true;
};

Reactor::Reactor() = default;
Reactor::~Reactor() = default;

// Each of these holds the call: its event may end it on another thread before gRPC returns.
void Reactor::StartRead(grpc::ByteBuffer* message) {
  const auto self = shared_from_this();
  ++call_->holds_;
  call_->reading_ = message;
  call_->stream_.Read(message, &call_->read_);
}

void Reactor::StartWrite(const grpc::ByteBuffer& message) {
  const auto self = shared_from_this();
  ++call_->holds_;
  call_->poller_.Moves(message.Length());
  call_->stream_.Write(message, &call_->wrote_);
}

void Reactor::StartWriteAndFinish(const grpc::ByteBuffer& message) {
  const auto self = shared_from_this();
  call_->Uncount();
  call_->poller_.Moves(message.Length());
  call_->stream_.WriteAndFinish(message, {}, grpc::Status::OK, &call_->finished_);
}

void Reactor::Finish(const grpc::Status& status) {
  const auto self = shared_from_this();
  call_->Uncount();
  call_->stream_.Finish(status, &call_->finished_);
}

void Reactor::Linger() { call_->Uncount(); }

grpc::ServerContext& Reactor::context() const { return call_->context_; }

bool Reactor::cancelled() const { return call_->cancelled_; }

void RawService::Add(const std::string& method, Factory factory) {
  const std::string& path =
      methods_.emplace_back("/" + name_ + "/" + method, std::move(factory)).first;
  AddMethod(new grpc::internal::RpcServiceMethod(
      path.c_str(), grpc::internal::RpcMethod::BIDI_STREAMING, nullptr));
  MarkMethodRaw(static_cast<int>(methods_.size()) - 1);
}

void RawService::Accept(Poller& poller) {
  // More than one, so that a burst of calls does not wait for each to be taken in turn.
  constexpr int kReady = 16;
  for (int i = 0; i < kReady * std::ssize(methods_); ++i)
    GrpcCall::Await(*this, i / kReady, poller);
}

}  // namespace normd::rpc
