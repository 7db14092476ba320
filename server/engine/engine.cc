#include "server/engine/engine.h"

#include <algorithm>

#include "normd/kernels/status.h"
#include "server/engine/chunk_receiver.h"

namespace normd::engine {
namespace {

void FillDefaults(const std::vector<std::unique_ptr<device::Device>>& devices, Options& options) {
  size_t pool = devices[0]->host_pool->capacity();
  size_t memory = devices[0]->total_bytes;
  for (const auto& device : devices) {
    pool = std::min({pool, device->host_pool->capacity(),
                     (device->device_pool ? device->device_pool : device->host_pool)->capacity()});
    memory = std::min(memory, device->total_bytes);
  }
  // Each small stream sets a batch's memory aside.
  if (options.small_streams == 0)
    options.small_streams = pool >= 64 * options.max_batch_bytes ? 4 : 2;
  if (options.max_parked_bytes == 0) options.max_parked_bytes = pool / 4 * 3;
  if (options.store.max_resident_bytes == 0) options.store.max_resident_bytes = memory / 4;
  if (options.store.max_region_bytes == 0) options.store.max_region_bytes = memory / 4;
}

absl::Status Cancelled() { return absl::CancelledError("the call was cancelled"); }

}  // namespace

Engine::Engine(std::vector<std::unique_ptr<device::Device>> devices, Options options)
    : devices_(std::move(devices)),
      options_(std::move(options)),
      groups_(options_),
      queued_("--max-queued-bytes", options_.max_queued_bytes, options_.identity_share,
              options_.reclaim),
      inflight_("--max-inflight-bytes", options_.max_inflight_bytes, options_.identity_share,
                options_.reclaim) {}

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(
    std::vector<std::unique_ptr<device::Device>> devices, Options options) {
  if (devices.empty() || options.small_streams < 0 || options.large_streams < 1 ||
      options.max_batch_size < 1) {
    return Invalid(
        "the engine needs a device, a stream of each size and a batch size of at least 1");
  }
  FillDefaults(devices, options);
  std::unique_ptr<Engine> engine(new Engine(std::move(devices), std::move(options)));
  std::vector<device::Device*> lent;
  for (const auto& device : engine->devices_) lent.push_back(device.get());
  NORMD_ASSIGN_OR_RETURN(
      engine->storage_,
      Storage::Create(lent, engine->options_,
                      [raw = engine.get()](const absl::Status& cause) { raw->Fault(cause); }));
  Executor::Sink& sink = *engine;
  for (device::Device* device : lent) {
    engine->executors_.push_back(
        std::make_unique<Executor>(*device, engine->options_, engine->storage_->residents(), sink));
    NORMD_RETURN_IF_ERROR(engine->executors_.back()->Start());
  }
  return engine;
}

Engine::~Engine() {
  for (const auto& executor : executors_) executor->scheduler().Stop();
  Close(absl::UnavailableError("the server is stopping"));
  planner_.Stop();
  if (!storage_) return;
  storage_->Stop();
  Tick();
}

std::vector<const device::Device*> Engine::devices() const {
  std::vector<const device::Device*> devices;
  devices.reserve(devices_.size());
  for (const auto& device : devices_) devices.push_back(device.get());
  return devices;
}

AmountByIdentity Engine::pool_bytes() const {
  AmountByIdentity amounts;
  for (const auto& executor : executors_) executor->memory().AddHolders(amounts);
  return amounts;
}

Engine::Ticket Engine::Submit(Request request, Done done) {
  const auto job = std::make_shared<Job>(std::move(request), std::move(done));
  if (const absl::Status status = ChooseDevice(*job); !status.ok()) {
    Reject(*job, status);
    return {};
  }
  const Request& own = job->request();
  const std::string key = PlanCache::KeyOf(own.spec, own.sync.has_value());
  // The key is as long as the spec's lists, which the job holds too.
  const size_t bytes =
      std::max(job->payload_bytes() + kCallOverhead, own.leased_bytes + 2 * key.size());
  // An update must not pass an earlier one that is still being planned.
  const bool in_line = planning_ > 0 && !job->attachments.Updated().empty();
  if (PlanPtr plan = in_line ? nullptr : job->executor->plans().Find(key, own.spec.norm.momentum)) {
    Admit(job, std::move(plan), bytes);
  } else {
    PlanLater(job, bytes);
  }
  return job;
}

absl::Status Engine::ChooseDevice(Job& job) {
  if (closed_) return closed_reason_;
  if (const auto& rank = job.request().sync) NORMD_RETURN_IF_ERROR(SyncGroups::Validate(*rank));
  NORMD_RETURN_IF_ERROR(job.Resolve(*storage_));
  const device::Device* home = job.attachments.home();
  for (const auto& candidate : executors_) {
    if (home != nullptr && home->name != candidate->device().name) continue;
    if (job.executor == nullptr || candidate->load < job.executor->load)
      job.executor = candidate.get();
  }
  return absl::OkStatus();
}

void Engine::PlanLater(const JobPtr& job, size_t request_bytes) {
  absl::StatusOr<Charge> charge = queued_.Take(job->caller.identity, request_bytes);
  if (!charge.ok()) return Reject(*job, charge.status());
  job->queued = *std::move(charge);
  ++planning_;
  planner_.Post(job->caller, 1, [this, job, request_bytes] {
    const Request& request = job->request();
    const absl::Status veto = Veto(*job);
    Admit(job,
          veto.ok() ? job->executor->plans().FindOrMake(request.spec, request.sync.has_value())
                    : veto,
          request_bytes);
    --planning_;
  });
}

void Engine::Admit(const JobPtr& job, absl::StatusOr<PlanPtr> plan, size_t request_bytes) {
  absl::Status status = plan.ok() ? job->SetPlan(*std::move(plan)) : plan.status();
  if (status.ok()) status = TakeLimits(*job, request_bytes);
  if (!status.ok()) return Reject(*job, status);
  job->executor->load += job->work;
  job->timing.device = job->executor->device().name;
  job->timing.admitted = job->waiting_since = options_.clock();
  if (job->request().sync) {
    SyncGroups::Outcome outcome;
    status = groups_.Join(job, job->waiting_since, outcome);
    Settle(outcome);
    if (!status.ok()) return Finish(job, status);
  }
  const auto ready = update_locks_.Enter(job);
  if (!ready.ok()) return Finish(job, ready.status());
  for (const JobPtr& next : *ready) Start(next);
}

void Engine::Reject(Job& job, const absl::Status& cause) {
  if (const auto& rank = job.request().sync) Refuse(*rank, job.request().spec.pass, cause);
  job.End(cause);
}

void Engine::Start(const JobPtr& job) {
  job->attachments.Refresh(storage_->residents());
  job->executor->scheduler().Enqueue(job);
}

absl::Status Engine::TakeLimits(Job& job, size_t request_bytes) {
  NORMD_ASSIGN_OR_RETURN(const size_t reply_bytes, CheckSizes(job));
  NORMD_RETURN_IF_ERROR(job.executor->memory().Measure(job));
  const std::string& identity = job.caller.identity;
  for (const Operand operand : InputOperands()) {
    if (job.ArrivesInChunks(operand)) request_bytes += job.request().spec.inputs[operand]->Bytes();
  }
  // Large calls leave a little of each budget, so that small ones still get in.
  const auto take = [&](Budget& budget, size_t amount) {
    return budget.Take(identity, amount, job.small ? 0 : budget.limit() / 16);
  };
  job.queued = {};
  NORMD_ASSIGN_OR_RETURN(job.queued, take(queued_, request_bytes));
  NORMD_ASSIGN_OR_RETURN(job.inflight, take(inflight_, request_bytes + reply_bytes));
  if (job.request().sync) {
    NORMD_ASSIGN_OR_RETURN(job.parked, job.executor->parked().Take(identity, job.sizes().total()));
  }
  return job.attachments.Reserve(identity, job.problem(), storage_->residents());
}

// Broadcast inputs and spread-out strides let a short request ask for a lot.
absl::StatusOr<size_t> Engine::CheckSizes(const Job& job) const {
  const Problem& problem = job.problem();
  size_t bytes = 0;
  for (const Operand operand : OutputOperands()) {
    if (!problem.has(operand) || job.attachments.Find(operand) != nullptr) continue;
    const TensorSpec& spec = problem.spec(operand);
    bytes += spec.Bytes() / SizeOf(spec.dtype) *
             std::max(job.request().encoded_element_bytes, SizeOf(spec.dtype));
  }
  const bool own = options_.max_output_bytes > 0 &&
                   (job.chunked() || options_.max_output_bytes < options_.max_message_bytes);
  const size_t limit = own ? options_.max_output_bytes : options_.max_message_bytes;
  if (bytes > limit && (own || !job.chunked())) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the outputs would take ", bytes, " bytes; ",
                     own ? "--max-output-bytes" : "--max-message-bytes", " is ", limit));
  }
  if (static_cast<size_t>(problem.elements()) >
      std::max<size_t>(options_.max_message_bytes, problem.spec(kX).Bytes())) {
    return absl::ResourceExhaustedError(
        absl::StrCat("x has ", problem.elements(), " elements, more than a message of ",
                     "--max-message-bytes, ", options_.max_message_bytes, ", could hold"));
  }
  return bytes;
}

void Engine::Refuse(const Rank& rank, Pass pass, const absl::Status& cause) {
  Settle(groups_.Refuse(rank, pass, cause, options_.clock()));
}

void Engine::Cancel(const Ticket& ticket) {
  const JobPtr job = ticket.lock();
  if (job == nullptr) return;
  job->cancelled = true;
  job->stop = true;
  if (job->request().sync) Settle(groups_.Abandon(*job, Cancelled()));
}

void Engine::Tick() {
  const Time now = options_.clock();
  Settle(groups_.Expire(now, closed_ ? closed_reason_ : absl::OkStatus()));
  for (const auto& [job, veto] : update_locks_.Purge([&](const Job& job) { return Veto(job); }))
    Finish(job, veto);
  for (const auto& executor : executors_) executor->scheduler().Tick();
  storage_->Expire();
}

void Engine::Watch() {
  const Time limit = options_.clock() - options_.hang_timeout;
  for (const auto& executor : executors_) {
    if (executor->StuckSince(limit) || storage_->StuckSince(executor->device(), limit)) {
      Fault(absl::InternalError(
          absl::StrCat(executor->device().name, " has run one batch past --hang-timeout")));
    }
  }
}

void Engine::Settle(const SyncGroups::Outcome& outcome) {
  for (const JobPtr& job : outcome.resumed) job->executor->scheduler().Resume(job);
  for (const auto& [job, status] : outcome.failed) Finish(job, status);
}

bool Engine::Close(const absl::Status& reason) {
  const bool first = !closing_.exchange(true);
  if (first) {
    closed_reason_ = reason;
    closed_ = true;
    closed_.notify_all();
    if (storage_) storage_->Close(reason);
  }
  closed_.wait(false);
  return first;
}

void Engine::Finish(const JobPtr& job, absl::StatusOr<Reply> result) {
  if (!result.ok() && job->group) Settle(groups_.Abandon(*job, result.status()));
  if (result.ok()) {
    // A caller that has gone would never learn of new handles.
    job->attachments.Commit(job->caller.identity, !job->cancelled, storage_->residents(), *result);
    result->lease = Together(std::move(result->lease), std::move(job->inflight));
  } else {
    options_.on_failed_wait(job->timing.queue + (options_.clock() - job->waiting_since));
  }
  for (const JobPtr& next : update_locks_.Leave(*job)) Start(next);
  job->executor->load -= job->work;
  job->End(std::move(result));
}

bool Engine::AwaitChunks(const JobPtr& job) {
  const auto on_room = job->TakeOnRoom();
  if (!on_room) return false;
  const Time began = options_.clock();
  job->timing.queue += began - job->waiting_since;
  on_room(std::make_shared<ChunkReceiver>(job, *storage_,
                                          [this, job, began](const absl::Status& status) {
                                            job->waiting_since = options_.clock();
                                            if (!status.ok()) return Finish(job, status);
                                            job->timing.chunks = job->waiting_since - began;
                                            job->executor->scheduler().Resume(job);
                                          }));
  return true;
}

void Engine::Park(const JobPtr& job) { Settle(groups_.Park(job)); }

void Engine::Fault(const absl::Status& cause) {
  if (Close(absl::UnavailableError(cause.message()))) options_.on_fault(cause);
}

absl::Status Engine::Veto(const Job& job) const {
  if (closed_) return closed_reason_;
  if (job.cancelled) return Cancelled();
  if (job.group) NORMD_RETURN_IF_ERROR(groups_.Failure(*job.group));
  if (job.request().deadline != Time::max() && options_.clock() >= job.request().deadline) {
    return absl::DeadlineExceededError("the deadline passed before the call had run");
  }
  return absl::OkStatus();
}

}  // namespace normd::engine
