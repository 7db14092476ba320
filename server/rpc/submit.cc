#include "server/rpc/submit.h"

namespace normd::rpc {

void Submitter::Submit(const std::shared_ptr<const Call>& call, Metrics::Method& method,
                       Time started, Time deadline,
                       absl::FunctionRef<absl::Status(Decoded&)> decode, Deliver deliver) {
  const Time arrived = Now();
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
      const Metrics::Stages stages = {arrived - started + timing.chunks,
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
  if (!status.ok() && request.sync) engine_.Refuse(*request.sync, request.spec.pass, status);
  if (!status.ok()) return done(status);
  const engine::Engine::Ticket ticket = engine_.Submit(std::move(request), std::move(done));
  {
    const MutexLock lock(mutex_);
    if (tickets_.size() == tickets_.capacity()) {
      std::erase_if(tickets_, [](const auto& one) { return one.expired(); });
      tickets_.reserve(2 * tickets_.size());
    }
    if (!cancelled_) return tickets_.push_back(ticket);
  }
  engine_.Cancel(ticket);
}

void Submitter::Cancel() {
  std::vector<engine::Engine::Ticket> tickets;
  {
    const MutexLock lock(mutex_);
    cancelled_ = true;
    tickets.swap(tickets_);
  }
  for (const auto& ticket : tickets) engine_.Cancel(ticket);
}

}  // namespace normd::rpc
