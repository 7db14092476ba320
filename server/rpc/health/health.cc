#include "server/rpc/health/health.h"

#include <algorithm>
#include <array>

#include "grpc/health/v1/health.pb.h"
#include "wire/codec.h"

namespace normd::rpc {

using Request = grpc::health::v1::HealthCheckRequest;
using Response = grpc::health::v1::HealthCheckResponse;

namespace {

constexpr std::array kNames = {"liveness", "", "readiness", "normd.v1.NormService",
                               "inference.GRPCInferenceService"};

Response::ServingStatus ToStatus(std::optional<bool> serving) {
  if (!serving) return Response::SERVICE_UNKNOWN;
  return *serving ? Response::SERVING : Response::NOT_SERVING;
}

}  // namespace

// Check, or List.
class Health::Query : public Reactor {
 public:
  Query(const Health& health, bool list) : health_(health), list_(list) {}

 private:
  void OnReadDone(bool ok) override {
    Request request;
    const absl::Status status =
        ok ? TakeMessage(request) : absl::CancelledError("the call has no request");
    if (!status.ok()) return Finish(status);
    if (list_) {
      grpc::health::v1::HealthListResponse all;
      for (const char* name : kNames)
        (*all.mutable_statuses())[name].set_status(ToStatus(health_.Serving(name)));
      return StartWriteAndFinish(wire::Serialize(all, {}));
    }
    Response response;
    response.set_status(ToStatus(health_.Serving(request.service())));
    if (response.status() != Response::SERVICE_UNKNOWN)
      return StartWriteAndFinish(wire::Serialize(response, {}));
    Finish(absl::NotFoundError("expected liveness, readiness or normd.v1.NormService"));
  }

  const Health& health_;
  const bool list_;
};

class Health::Watch : public Reactor {
 public:
  explicit Watch(Health& health) : health_(health) {}

  // Writes the status if it has changed, or else ends if it is time to.
  void Step() {
    const MutexLock lock(mutex_);
    if (busy_) return;
    Response response;
    response.set_status(ToStatus(name_ ? health_.Serving(*name_) : std::nullopt));
    if (name_ && end_.ok() && std::exchange(sent_, response.status()) != response.status()) {
      busy_ = true;
      return StartWrite(wire::Serialize(response, {}));
    }
    if (health_.ending_ && name_) end_.Update(absl::UnavailableError("the server is stopping"));
    busy_ = !end_.ok();
    if (busy_) Finish(end_);
  }

 private:
  void OnStart() override {
    {
      const MutexLock lock(health_.mutex_);
      health_.watches_.insert(Self(this));
    }
    Reactor::OnStart();
  }

  void OnReadDone(bool ok) override {
    {
      const MutexLock lock(mutex_);
      Request request;
      if (ok == name_.has_value())
        end_.Update(absl::InvalidArgumentError("expected exactly one request"));
      if (ok && end_.ok()) end_ = TakeMessage(request);
      if (ok && end_.ok()) {
        name_ = request.service();
        // This read finds the end of the caller's side, after which the call has no time limit.
        StartRead();
      }
    }
    Step();
  }

  void OnWriteDone(bool ok) override {
    {
      const MutexLock lock(mutex_);
      busy_ = false;
      if (!ok) end_.Update(absl::CancelledError());
    }
    Step();
  }

  void OnCancel() override {
    {
      const MutexLock lock(mutex_);
      end_.Update(absl::CancelledError());
    }
    Step();
  }

  void OnDone() override {
    const MutexLock lock(health_.mutex_);
    health_.watches_.erase(Self(this));
  }

  Health& health_;
  Mutex mutex_;
  std::optional<std::string> name_ ABSL_GUARDED_BY(mutex_);
  Response::ServingStatus sent_ ABSL_GUARDED_BY(mutex_) = Response::UNKNOWN;
  bool busy_ ABSL_GUARDED_BY(mutex_) = false;  // The call is writing, or has finished.
  absl::Status end_ ABSL_GUARDED_BY(mutex_);   // A watch only ever ends with an error.
};

void Health::AddTo(Router& router) {
  constexpr const char* kService = "grpc.health.v1.Health";
  router.Add(kService, "Check", [this] { return std::make_shared<Query>(*this, false); });
  router.Add(kService, "List", [this] { return std::make_shared<Query>(*this, true); });
  router.Add(kService, "Watch", [this] { return std::make_shared<Watch>(*this); });
}

std::optional<bool> Health::Serving(const std::string& name) const {
  if (std::ranges::find(kNames, name) == kNames.end()) return std::nullopt;
  return live_ && (ready_ || name == "liveness");
}

void Health::Set(std::atomic<bool>& state, bool value) {
  state = value;
  std::set<std::shared_ptr<Watch>> watches;
  {
    const MutexLock lock(mutex_);
    watches = watches_;
  }
  for (const auto& watch : watches) watch->Step();
}

}  // namespace normd::rpc
