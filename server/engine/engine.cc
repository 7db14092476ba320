#include "server/engine/engine.h"

#include <algorithm>

#include "normd/kernels/status.h"

namespace normd::engine {
namespace {

// What a job costs besides its bytes, so that tiny ones count too.
constexpr size_t kJobOverhead = size_t{16} << 10;

size_t QueuedBytes(const Job& job) { return job.payload_bytes() + kJobOverhead; }
size_t Load(const Job& job) { return job.sizes().total() + kJobOverhead; }

absl::Status Cancelled() { return absl::CancelledError("the call was cancelled"); }

}  // namespace

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(
    std::vector<std::unique_ptr<device::Device>> devices, Options options) {
  if (devices.empty() || options.small_streams < 1 || options.large_streams < 1 ||
      options.max_batch_size < 1) {
    return Invalid(
        "the engine needs a device, a stream of each size and a batch size of at least 1");
  }
  std::unique_ptr<Engine> engine(new Engine(std::move(options)));
  for (auto& device : devices) {
    NORMD_ASSIGN_OR_RETURN(auto scheduler,
                           Scheduler::Create(std::move(device), engine->options_, *engine));
    engine->schedulers_.push_back(std::move(scheduler));
  }
  return engine;
}

Engine::~Engine() {
  for (const auto& scheduler : schedulers_) scheduler->Stop();
  Close(absl::UnavailableError("the server is stopping"));
  Tick();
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
  job->scheduler->Enqueue(job);
  return job;
}

absl::StatusOr<JobPtr> Engine::Admit(Request request) {
  if (closed_) return closed_reason_;
  if (request.sync) NORMD_RETURN_IF_ERROR(SyncGroups::Validate(*request.sync));
  NORMD_ASSIGN_OR_RETURN(JobPtr job, Job::Create(std::move(request)));
  NORMD_RETURN_IF_ERROR(CheckSizes(*job));
  Scheduler& scheduler =
      **std::min_element(schedulers_.begin(), schedulers_.end(),
                         [](const auto& a, const auto& b) { return a->load < b->load; });
  NORMD_RETURN_IF_ERROR(job->Plan(scheduler.device()));
  NORMD_RETURN_IF_ERROR(scheduler.CheckFits(*job));
  const size_t bytes = QueuedBytes(*job);
  if (const size_t before = queued_bytes_.fetch_add(bytes);
      before + bytes > options_.max_queued_bytes) {
    queued_bytes_ -= bytes;
    return absl::ResourceExhaustedError(
        absl::StrCat("the call's ", bytes, " bytes and the ", before,
                     " already queued pass --max-queued-bytes, ", options_.max_queued_bytes,
                     before > 0 ? "; try again shortly" : ""));
  }
  scheduler.load += Load(*job);
  job->scheduler = &scheduler;
  job->timing.device = scheduler.device().name;
  return job;
}

// Broadcast inputs and spread-out strides let a short request ask for a lot.
absl::Status Engine::CheckSizes(const Job& job) const {
  const Problem& problem = job.problem();
  size_t bytes = 0;
  for (int i = kNumInputs; i < kNumOperands; ++i) {
    if (!problem.has(static_cast<Operand>(i))) continue;
    const TensorSpec& spec = problem.spec(static_cast<Operand>(i));
    bytes += spec.Bytes() / SizeOf(spec.dtype) *
             std::max(job.request().encoded_element_bytes, SizeOf(spec.dtype));
  }
  if (bytes > options_.max_message_bytes) {
    return absl::ResourceExhaustedError(absl::StrCat("the outputs would take ", bytes,
                                                     " bytes; --max-message-bytes is ",
                                                     options_.max_message_bytes));
  }
  if (static_cast<size_t>(problem.elements()) > options_.max_message_bytes) {
    return absl::ResourceExhaustedError(
        absl::StrCat("x has ", problem.elements(), " elements, more than a message of ",
                     "--max-message-bytes, ", options_.max_message_bytes, ", could hold"));
  }
  return absl::OkStatus();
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
  for (const auto& scheduler : schedulers_) {
    if (scheduler->StuckSince(now - options_.hang_timeout)) {
      Fault(absl::InternalError(
          absl::StrCat(scheduler->device().name, " has run one batch past --hang-timeout")));
    }
    scheduler->Purge();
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
  }
  closed_.wait(false);
  return first;
}

void Engine::Finish(const JobPtr& job, absl::StatusOr<Reply> result) {
  if (!result.ok() && job->group) Settle(groups_.Abandon(*job, result.status()));
  job->memory = {};
  job->scheduler->load -= Load(*job);
  queued_bytes_ -= QueuedBytes(*job);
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
