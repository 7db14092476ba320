#include "server/rpc/submit.h"

namespace normd::rpc {

engine::Engine::Ticket Submit(const std::shared_ptr<const Call>& call, Metrics::Method& method,
                              Time started, Time deadline,
                              absl::FunctionRef<absl::Status(Decoded&)> decode, Deliver deliver) {
  const Time arrived = Now();
  Backend& backend = call->backend();
  Decoded decoded;
  const absl::Status status = Contained([&] { return decode(decoded); });
  engine::Request& request = decoded.request;
  request.deadline = deadline;
  request.caller = call->caller();
  if (request.sync) request.sync->identity = call->identity();

  auto done = [call, &method, started, arrived, kind = decoded.kind,
               encode = std::move(decoded.encode),
               deliver = std::move(deliver)](absl::StatusOr<engine::Reply> reply) {
    const Time ran = Now();
    auto encoded = Contained([&]() -> absl::StatusOr<Encoded> {
      if (!reply.ok()) return reply.status();
      return Encoded{encode(*reply, reply->timing.admitted - arrived), std::move(reply->lease),
                     std::move(reply->outputs)};
    });
    const Time ended = Now();
    Metrics& metrics = call->backend().metrics;
    if (encoded.ok()) {
      const engine::Timing& timing = reply->timing;
      const Metrics::Stages stages = {arrived - started + timing.receiver,
                                      timing.admitted - arrived,
                                      timing.queue,
                                      timing.gather,
                                      timing.run,
                                      ended - ran};
      const Problem& problem = reply->plan->phases.back();
      metrics.ObserveStages(stages);
      method.Observe(problem.kind(), problem.spec(kX).Bytes(), ended - started);
      call->ReportIfSlow(method, *reply, stages);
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
