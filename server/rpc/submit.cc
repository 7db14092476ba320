#include "server/rpc/submit.h"

namespace normd::rpc {

engine::Engine::Ticket Submit(const Call& call, Time started, Time deadline,
                              absl::FunctionRef<absl::Status(Decoded&)> decode, Deliver deliver) {
  const Time arrived = Now();
  Backend& backend = call.backend();
  Decoded decoded;
  const absl::Status status = Contained([&] { return decode(decoded); });
  engine::Request& request = decoded.request;
  request.deadline = deadline;
  request.identity = call.identity();
  if (request.sync) request.sync->identity = call.identity();

  auto done = [&metrics = backend.metrics, started, arrived, kind = decoded.kind,
               encode = std::move(decoded.encode),
               deliver = std::move(deliver)](absl::StatusOr<engine::Reply> reply) {
    const Time ran = Now();
    auto encoded = Contained([&]() -> absl::StatusOr<Encoded> {
      if (!reply.ok()) return reply.status();
      return Encoded{encode(*reply, reply->timing.admitted - arrived), std::move(reply->lease)};
    });
    const Time ended = Now();
    if (encoded.ok()) {
      const engine::Timing& timing = reply->timing;
      metrics.ObserveStages({arrived - started, timing.admitted - arrived, timing.queue,
                             timing.gather, timing.run, ended - ran});
    }
    metrics.ObserveCall(ended - started);
    deliver(kind, std::move(encoded));
  };
  if (status.ok()) return backend.engine.Submit(std::move(request), std::move(done));
  if (request.sync) backend.engine.Refuse(*request.sync, request.spec.pass, status);
  done(status);
  return {};
}

}  // namespace normd::rpc
