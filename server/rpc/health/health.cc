#include "server/rpc/health/health.h"

#include "grpc/health/v1/health.pb.h"
#include "wire/codec.h"

namespace normd::rpc {

using Request = grpc::health::v1::HealthCheckRequest;
using Response = grpc::health::v1::HealthCheckResponse;

namespace {

Response::ServingStatus ToStatus(std::optional<bool> serving) {
  if (!serving) return Response::SERVICE_UNKNOWN;
  return *serving ? Response::SERVING : Response::NOT_SERVING;
}

}  // namespace

// Check, or Watch. Neither needs a token.
class Health::Query : public Reactor {
 public:
  Query(Health& health, bool watch) : health_(health), watch_(watch) {}

  // Writes the status if it has changed, or else ends if it is time to.
  void Step() {
    Response response;
    bool changed = false;
    {
      const MutexLock lock(mutex_);
      if (busy_) return;
      response.set_status(ToStatus(name_ ? health_.Serving(*name_) : std::nullopt));
      changed = name_ && !gone_ && response.status() != sent_;
      const MutexLock outer(health_.mutex_);
      // A probe is still answered while the server drains.
      if (!changed && !gone_ && !(health_.ending_ && watch_ && name_)) return;
      busy_ = true;
      sent_ = response.status();
    }
    if (!changed) return Finish({grpc::StatusCode::UNAVAILABLE, "the server is stopping"});
    if (watch_) return StartWrite(wire::Serialize(response, {}));
    if (response.status() != Response::SERVICE_UNKNOWN)
      return StartWriteAndFinish(wire::Serialize(response, {}));
    Finish({grpc::StatusCode::NOT_FOUND, "expected liveness, readiness or normd.v1.NormService"});
  }

 private:
  void OnStart() override {
    Linger();
    StartRead(&message_);
    {
      const MutexLock lock(health_.mutex_);
      health_.queries_.insert(Self(this));
    }
    Change([] {});
  }

  void OnReadDone(bool ok) override {
    Request request;
    const bool valid = ok && message_.Length() <= 1024 && wire::ParseWhole(message_, request).ok();
    message_.Clear();
    Change([&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { name_ = valid ? request.service() : "?"; });
  }

  void OnWriteDone(bool ok) override {
    Change([&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      busy_ = false;
      gone_ |= !ok;
    });
  }

  void OnCancel() override {
    Change([&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { gone_ = true; });
  }

  void OnDone() override {
    const MutexLock lock(health_.mutex_);
    health_.queries_.erase(Self(this));
  }

  template <typename Edit>
  void Change(Edit edit) {
    {
      const MutexLock lock(mutex_);
      edit();
    }
    Step();
  }

  Health& health_;
  const bool watch_;
  grpc::ByteBuffer message_;
  Mutex mutex_;
  std::optional<std::string> name_ ABSL_GUARDED_BY(mutex_);
  Response::ServingStatus sent_ ABSL_GUARDED_BY(mutex_) = Response::UNKNOWN;
  bool busy_ ABSL_GUARDED_BY(mutex_) = false;  // Writing, or finished.
  bool gone_ ABSL_GUARDED_BY(mutex_) = false;
};

std::unique_ptr<RawService> Health::MakeService() {
  auto service = std::make_unique<RawService>("grpc.health.v1.Health");
  service->Add("Check", [this] { return std::make_shared<Query>(*this, false); });
  service->Add("Watch", [this] { return std::make_shared<Query>(*this, true); });
  return service;
}

std::optional<bool> Health::Serving(const std::string& name) const {
  const MutexLock lock(mutex_);
  if (name == "liveness") return live_;
  for (const char* known :
       {"", "readiness", "normd.v1.NormService", "inference.GRPCInferenceService"}) {
    if (name == known) return live_ && ready_;
  }
  return std::nullopt;
}

void Health::SetReady(bool ready) {
  {
    const MutexLock lock(mutex_);
    ready_ = ready;
  }
  Notify();
}

void Health::Fail() {
  {
    const MutexLock lock(mutex_);
    live_ = false;
  }
  Notify();
}

void Health::EndWatches() {
  {
    const MutexLock lock(mutex_);
    ending_ = true;
  }
  Notify();
}

void Health::Notify() {
  std::set<std::shared_ptr<Query>> queries;
  {
    const MutexLock lock(mutex_);
    queries = queries_;
  }
  for (const auto& query : queries) query->Step();
}

}  // namespace normd::rpc
