#include "server/engine/executor.h"

#include <algorithm>

#include "normd/kernels/status.h"

namespace normd::engine {
namespace {

// A job that has hardly waited keeps no other waiting either, and is tried in any case.
absl::Status CheckTimeLeft(const Job& job, Time now) {
  const Duration needed = *job.plan().run_time;
  if (now - job.waiting_since < needed || now + needed <= job.request().deadline)
    return absl::OkStatus();
  return absl::DeadlineExceededError("the call's turn came too late to meet its deadline");
}

// One slow run must not have later calls refused, so the estimate rises only by degrees.
void RecordRunTime(const Plan& plan, Duration time) {
  const Duration before = *plan.run_time;
  *plan.run_time = before == Duration::zero() ? time : std::min(time, before + before / 4);
}

}  // namespace

// Waking a thread takes longer than a small call does on a GPU, so a lane stays awake for a
// moment. On the CPU it would only be in the kernels' way.
Executor::Executor(device::Device& device, const Options& options, store::Residents& residents,
                   Sink& sink)
    : device_(device),
      options_(options),
      residents_(residents),
      sink_(sink),
      scheduler_(options, device.device_pool ? options.spin : Duration::zero(), *this) {}

absl::Status Executor::Start() {
  device_.host_pool->OnRelease(scheduler_.MemoryListener());
  if (device_.device_pool) device_.device_pool->OnRelease(scheduler_.MemoryListener());
  NORMD_RETURN_IF_ERROR(memory_.SetAsideForSmallLanes());
  for (int i = 0; i < options_.small_streams + options_.large_streams; ++i) {
    NORMD_ASSIGN_OR_RETURN(auto stream, device_.NewStream(i < options_.small_streams));
    lanes_.emplace_back().stream = std::move(stream);
  }
  scheduler_.Start();
  return absl::OkStatus();
}

bool Executor::StuckSince(Time limit) const {
  return std::ranges::any_of(lanes_,
                             [&](const Lane& lane) { return lane.busy_since.load() < limit; });
}

Room Executor::Reserve(Task& large) { return memory_.Reserve(static_cast<Job&>(large)); }

absl::Status Executor::Veto(const Task& task) const {
  return sink_.Veto(static_cast<const Job&>(task));
}

void Executor::Drop(const TaskPtr& task, const absl::Status& veto) {
  sink_.Finish(std::static_pointer_cast<Job>(task), veto);
}

std::vector<JobPtr> Executor::Prepare(const std::vector<TaskPtr>& tasks, Time now) {
  std::vector<JobPtr> jobs;
  jobs.reserve(tasks.size());
  for (const TaskPtr& task : tasks) {
    JobPtr job = std::static_pointer_cast<Job>(task);
    absl::Status status = sink_.Veto(*job);
    if (status.ok()) status = CheckTimeLeft(*job, now);
    if (status.ok()) status = job->attachments.Allocate(residents_);
    if (!status.ok()) {
      sink_.Finish(job, status);
    } else if (!sink_.AwaitChunks(job)) {
      jobs.push_back(std::move(job));
    }
  }
  return jobs;
}

void Executor::Run(int lane, const std::vector<TaskPtr>& tasks) {
  const Time taken = options_.clock();
  // Only a separate device can hang; the CPU is just slow.
  if (device_.device_pool) lanes_[lane].busy_since = taken;
  const std::vector<JobPtr> jobs = Prepare(tasks, taken);
  device::Batch batch;
  Job::Route route = device_.device_pool ? Job::Route::kDirect : Job::Route::kStaged;
  if (lane < options_.small_streams) {
    memory_.Place(lane, jobs, batch);
    route = Job::Route::kBatched;
  }
  for (const JobPtr& job : jobs) job->Stage(batch, route);
  const Time gathered = options_.clock();
  const absl::Status status =
      batch.launches.empty() ? absl::OkStatus() : lanes_[lane].stream->Run(batch);
  lanes_[lane].busy_since = Time::max();
  if (jobs.empty()) return;
  const Time ran = options_.clock();
  options_.on_batch(static_cast<int>(jobs.size()));
  ReportDeviceTime(jobs, ran - gathered);
  // Once this is latched nothing runs, so the batch's memory is not used again.
  if (!status.ok())
    sink_.Fault(absl::InternalError(absl::StrCat(device_.name, " failed: ", status.message())));

  for (const JobPtr& job : jobs) {
    job->timing.batch_size = static_cast<int>(jobs.size());
    job->timing.queue += taken - job->waiting_since;
    job->timing.gather += gathered - taken;
    job->timing.run += ran - gathered;
    job->waiting_since = ran;
    if (status.ok() && !job->stop) {
      if (!job->small) RecordRunTime(job->plan(), ran - taken);
      Deliver(job);
    } else {
      sink_.Finish(job, sink_.Veto(*job));
    }
  }
}

// A batch's time is divided in proportion to the work of its jobs.
void Executor::ReportDeviceTime(const std::vector<JobPtr>& jobs, Duration time) const {
  AmountByIdentity work;
  double total = 0;
  for (const JobPtr& job : jobs) {
    work[job->caller.identity] += job->work;
    total += static_cast<double>(job->work);
  }
  for (const auto& [identity, own] : work)
    options_.on_device_time(identity,
                            FromSeconds(Seconds(time) * static_cast<double>(own) / total));
}

void Executor::Deliver(const JobPtr& job) {
  if (const absl::Status status = job->Collect(); !status.ok()) return sink_.Finish(job, status);
  if (!job->in_last_phase()) return sink_.Park(job);
  const device::Mirror& out = job->place.out;
  if (!job->small) return sink_.Finish(job, job->MakeReply(out.host, job->memory.host_out));
  // The lane's memory serves the next batch, so a small reply takes a copy.
  const auto bytes = std::make_shared<const std::string>(out.host, out.bytes);
  sink_.Finish(job, job->MakeReply(bytes->data(), bytes));
}

}  // namespace normd::engine
