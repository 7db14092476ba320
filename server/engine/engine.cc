#include "server/engine/engine.h"

#include <algorithm>

#include "normd/kernels/status.h"

namespace normd::engine {
namespace {

// What a job costs besides its bytes, so that tiny ones count too.
constexpr size_t kJobOverhead = size_t{16} << 10;

size_t Load(const Job& job) { return job.sizes().total() + kJobOverhead; }

void FillDefaults(const std::vector<std::unique_ptr<device::Device>>& devices, Options& options) {
  size_t pools = 0;
  size_t memory = devices[0]->total_bytes;
  for (const auto& device : devices) {
    pools += std::min(device->host_pool->capacity(),
                      (device->device_pool ? device->device_pool : device->host_pool)->capacity());
    memory = std::min(memory, device->total_bytes);
  }
  // Each sets a batch's memory aside.
  if (options.small_streams == 0)
    options.small_streams = pools / devices.size() >= 64 * options.max_batch_bytes ? 4 : 2;
  if (options.max_parked_bytes == 0) options.max_parked_bytes = pools / 4 * 3;
  if (options.store.max_resident_bytes == 0) options.store.max_resident_bytes = memory / 4;
  if (options.store.max_region_bytes == 0) options.store.max_region_bytes = memory / 4;
  if (options.max_output_bytes == 0 || options.max_output_bytes > options.max_message_bytes)
    options.max_output_bytes = options.max_message_bytes;
}

absl::Status Cancelled() { return absl::CancelledError("the call was cancelled"); }

}  // namespace

Engine::Engine(Options options)
    : options_(std::move(options)),
      groups_(options_.sync_timeout, options_.max_sync_groups),
      queued_("--max-queued-bytes", options_.max_queued_bytes),
      inflight_("--max-inflight-bytes", options_.max_inflight_bytes),
      parked_("--max-parked-bytes", options_.max_parked_bytes) {}

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(
    std::vector<std::unique_ptr<device::Device>> devices, Options options) {
  if (devices.empty() || options.small_streams < 0 || options.large_streams < 1 ||
      options.max_batch_size < 1) {
    return Invalid(
        "the engine needs a device, a stream of each size and a batch size of at least 1");
  }
  FillDefaults(devices, options);
  std::unique_ptr<Engine> engine(new Engine(std::move(options)));
  std::vector<device::Device*> lent;
  for (auto& device : devices) {
    lent.push_back(device.get());
    NORMD_ASSIGN_OR_RETURN(auto scheduler,
                           Scheduler::Create(std::move(device), engine->options_, *engine));
    engine->schedulers_.push_back(std::move(scheduler));
  }
  NORMD_ASSIGN_OR_RETURN(
      engine->storage_,
      Storage::Create(lent, engine->options_.store, engine->options_.clock,
                      [raw = engine.get()](const absl::Status& cause) { raw->Fault(cause); }));
  return engine;
}

Engine::~Engine() {
  for (const auto& scheduler : schedulers_) scheduler->Stop();
  Close(absl::UnavailableError("the server is stopping"));
  if (storage_) Tick();
}

std::vector<const device::Device*> Engine::devices() const {
  std::vector<const device::Device*> devices;
  devices.reserve(schedulers_.size());
  for (const auto& scheduler : schedulers_) devices.push_back(&scheduler->device());
  return devices;
}

Engine::Ticket Engine::Submit(Request request, Done done) {
  const std::optional<Rank> rank = request.sync;
  const Pass pass = request.spec.pass;
  const absl::StatusOr<JobPtr> admitted = Admit(std::move(request));
  if (!admitted.ok()) {
    if (rank) Refuse(*rank, pass, admitted.status());
    done(admitted.status());
    return {};
  }
  const JobPtr& job = *admitted;
  job->done = std::move(done);
  job->timing.admitted = job->waiting_since = options_.clock();
  if (rank) {
    SyncGroups::Outcome outcome;
    const absl::Status joined = groups_.Join(job, job->waiting_since, outcome);
    Settle(outcome);
    if (!joined.ok()) {
      Finish(job, joined);
      return {};
    }
  }
  if (update_locks_.Enter(job)) Start(job);
  return job;
}

void Engine::Start(const JobPtr& job) {
  job->attachments.Refresh(storage_->residents());
  job->scheduler->Enqueue(job);
}

absl::StatusOr<JobPtr> Engine::Admit(Request request) {
  if (closed_) return closed_reason_;
  if (request.sync) NORMD_RETURN_IF_ERROR(SyncGroups::Validate(*request.sync));
  NORMD_ASSIGN_OR_RETURN(Attachments attachments, Attachments::Resolve(request, *storage_));
  Scheduler* scheduler = nullptr;
  for (const auto& candidate : schedulers_) {
    const device::Device* home = attachments.home();
    if (home != nullptr && home->name != candidate->device().name) continue;
    if (scheduler == nullptr || candidate->load < scheduler->load) scheduler = candidate.get();
  }
  NORMD_ASSIGN_OR_RETURN(auto plan,
                         scheduler->plans().Find(request.spec, request.sync.has_value()));
  NORMD_ASSIGN_OR_RETURN(JobPtr job,
                         Job::Create(std::move(request), std::move(attachments), std::move(plan)));
  NORMD_ASSIGN_OR_RETURN(const size_t reply_bytes, CheckSizes(*job));
  NORMD_RETURN_IF_ERROR(scheduler->CheckFits(*job));
  NORMD_RETURN_IF_ERROR(TakeBudgets(*job, reply_bytes, scheduler->IsSmall(*job)));
  NORMD_RETURN_IF_ERROR(job->attachments.Allocate(job->problem(), storage_->residents()));
  scheduler->load += Load(*job);
  job->scheduler = scheduler;
  job->timing.device = scheduler->device().name;
  return job;
}

absl::Status Engine::TakeBudgets(Job& job, size_t reply_bytes, bool small) {
  const size_t bytes = std::max(job.payload_bytes() + kJobOverhead, job.request().leased_bytes);
  // Large calls leave a little of each budget, so that small ones still get in.
  const auto take = [&](Budget& budget, size_t amount) {
    return budget.Take(amount, small ? 0 : budget.limit() / 16);
  };
  NORMD_ASSIGN_OR_RETURN(job.queued, take(queued_, bytes));
  NORMD_ASSIGN_OR_RETURN(job.inflight, take(inflight_, bytes + reply_bytes));
  if (job.request().sync) {
    NORMD_ASSIGN_OR_RETURN(job.parked, parked_.Take(job.sizes().total()));
  }
  return absl::OkStatus();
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
  if (bytes > options_.max_output_bytes) {
    const bool own = options_.max_output_bytes < options_.max_message_bytes;
    return absl::ResourceExhaustedError(absl::StrCat(
        "the outputs would take ", bytes, " bytes; ",
        own ? "--max-output-bytes" : "--max-message-bytes", " is ", options_.max_output_bytes));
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
  if (job->group) Settle(groups_.Abandon(*job, Cancelled()));
}

void Engine::Tick() {
  const Time now = options_.clock();
  Settle(groups_.Expire(now, closed_ ? closed_reason_ : absl::OkStatus()));
  for (const auto& [job, veto] : update_locks_.Purge([&](const Job& job) { return Veto(job); }))
    Finish(job, veto);
  for (const auto& scheduler : schedulers_) scheduler->Purge();
  storage_->Expire();
}

void Engine::Watch() {
  const Time limit = options_.clock() - options_.hang_timeout;
  for (const auto& scheduler : schedulers_) {
    if (scheduler->StuckSince(limit) || storage_->StuckSince(scheduler->device(), limit)) {
      Fault(absl::InternalError(
          absl::StrCat(scheduler->device().name, " has run one batch past --hang-timeout")));
    }
  }
}

void Engine::Settle(const SyncGroups::Outcome& outcome) {
  for (const JobPtr& job : outcome.resumed) job->scheduler->Enqueue(job);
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
    job->attachments.Commit(job->request().identity, !job->cancelled, storage_->residents(),
                            *result);
    result->lease = Together(std::move(result->lease), std::move(job->inflight));
  }
  for (const JobPtr& next : update_locks_.Leave(*job)) Start(next);
  job->attachments = {};
  job->memory = {};
  job->queued = {};
  job->inflight = {};
  job->parked = {};
  job->scheduler->load -= Load(*job);
  std::exchange(job->done, {})(std::move(result));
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
    return absl::DeadlineExceededError("the deadline passed while the call was queued");
  }
  return absl::OkStatus();
}

}  // namespace normd::engine
