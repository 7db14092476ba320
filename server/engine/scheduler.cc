#include "server/engine/scheduler.h"

#include <algorithm>
#include <cstring>

#include "normd/kernels/status.h"

namespace normd::engine {
namespace {

using device::Mirror;
using device::Pool;

// A job that has waited this long for memory is behind a parked rank or an
// unread reply, and those that fit may pass it.
constexpr auto kRightOfWay = std::chrono::seconds(1);

size_t BatchedBytes(const Job& job) {
  return job.sizes().total() + Pool::Padded(job.table_bytes());
}

// Lays a batch out as [table][all inputs][all outputs][all workspaces], so that
// it takes one copy each way.
void PlaceBatch(const Job::Memory& memory, const std::vector<JobPtr>& jobs, device::Batch& batch) {
  const Mirror block{memory.host_in.get(),
                     memory.device ? memory.device.get() : memory.host_in.get()};
  size_t next = 0;
  const auto take = [&](size_t bytes) {
    return block.Part(std::exchange(next, next + bytes), bytes);
  };
  size_t table = 0;
  for (const JobPtr& job : jobs) table += job->table_bytes();
  // A lone launch carries its own arguments.
  batch.table = take(jobs.size() > 1 ? Pool::Padded(table) : 0);
  for (const JobPtr& job : jobs) job->place.in = take(job->sizes().in);
  const size_t in_bytes = next;
  batch.in = {block.Part(0, in_bytes)};
  for (const JobPtr& job : jobs) job->place.out = take(job->sizes().out);
  batch.out = {block.Part(in_bytes, next - in_bytes)};
  for (const JobPtr& job : jobs) {
    job->place.workspace = take(job->sizes().workspace).device;
    job->Stage(batch, Job::Route::kBatched);
  }
}

// The lane's memory serves the next batch, so a small reply takes a copy.
Reply CopyReply(const Job& job) {
  const auto bytes = std::make_shared<const std::string>(job.place.out.host, job.place.out.bytes);
  return job.MakeReply(bytes->data(), bytes);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Scheduler>> Scheduler::Create(std::unique_ptr<device::Device> device,
                                                             const Options& options, Sink& sink) {
  std::unique_ptr<Scheduler> scheduler(new Scheduler(std::move(device), options, sink));
  for (const auto& pool : {scheduler->device_->host_pool, scheduler->device_->device_pool}) {
    if (pool == nullptr) continue;
    pool->OnRelease([weak = std::weak_ptr(scheduler->large_)] {
      if (const auto queue = weak.lock()) queue->Notify();
    });
  }
  scheduler->small_.enough = 2;
  scheduler->small_.backlog = std::min(16, options.max_batch_size);
  for (int i = 0; i < options.small_streams + options.large_streams; ++i) {
    NORMD_RETURN_IF_ERROR(scheduler->AddLane(i < options.small_streams));
  }
  return scheduler;
}

absl::Status Scheduler::AddLane(bool small) {
  Lane& lane = lanes_.emplace_back();
  lane.small = small;
  NORMD_ASSIGN_OR_RETURN(lane.stream, device_->NewStream(small));
  if (small) {
    lane.memory.host_in = device_->host_pool->TryAllocate(options_.max_batch_bytes);
    if (device_->device_pool)
      lane.memory.device = device_->device_pool->TryAllocate(options_.max_batch_bytes);
    if (!lane.memory.host_in || (device_->device_pool && !lane.memory.device)) {
      return Invalid(
          "--host-memory and --device-memory must each hold --max-batch-bytes for every small "
          "stream");
    }
    set_aside_ += Pool::Padded(options_.max_batch_bytes);
  }
  lane.thread = std::thread([this, &lane] { Serve(lane); });
  return absl::OkStatus();
}

Scheduler::~Scheduler() { Stop(); }

void Scheduler::Stop() {
  for (Queue* queue : {&small_, large_.get()}) {
    const MutexLock lock(queue->mutex);
    queue->stopping = true;
    queue->ready.notify_all();
  }
  for (Lane& lane : lanes_) {
    if (lane.thread.joinable()) lane.thread.join();
  }
}

bool Scheduler::IsSmall(const Job& job) const {
  // Broadcast inputs can make much work out of few bytes.
  const size_t most = options_.max_batch_bytes / 8;
  return job.phases() == 1 && BatchedBytes(job) <= most &&
         static_cast<size_t>(job.problem().elements()) <= most;
}

absl::Status Scheduler::CheckFits(const Job& job) const {
  if (IsSmall(job)) return absl::OkStatus();
  const auto check = [&](const Pool& pool, size_t bytes, const char* flag) {
    // Reserve gives even an empty region a place.
    bytes += 2 * Pool::kAlignment;
    if (bytes <= pool.capacity() - set_aside_) return absl::OkStatus();
    return absl::ResourceExhaustedError(absl::StrCat("the call needs ", bytes, " bytes of memory; ",
                                                     flag, " leaves ", pool.capacity() - set_aside_,
                                                     " for large calls"));
  };
  const Job::Sizes& sizes = job.sizes();
  if (device_->device_pool)
    NORMD_RETURN_IF_ERROR(check(*device_->device_pool, sizes.total(), "--device-memory"));
  return check(*device_->host_pool, device_->device_pool ? sizes.in + sizes.out : sizes.total(),
               "--host-memory");
}

void Scheduler::Queue::Notify() {
  bool wake = false;
  {
    const MutexLock lock(mutex);
    if (jobs.empty()) return;
    wake = !watched && (running < enough || jobs.size() >= backlog);
  }
  ++changes;
  if (wake) ready.notify_one();
}

void Scheduler::Enqueue(JobPtr job) {
  Queue& queue = IsSmall(*job) ? small_ : *large_;
  {
    const MutexLock lock(queue.mutex);
    // One that holds memory goes first: those that wait for memory need it done.
    const bool holds = job->memory.host_in != nullptr;
    queue.jobs.insert(holds ? queue.jobs.begin() : queue.jobs.end(), std::move(job));
  }
  queue.Notify();
}

void Scheduler::Purge() {
  std::vector<std::pair<JobPtr, absl::Status>> ended;
  for (Queue* queue : {&small_, large_.get()}) {
    const MutexLock lock(queue->mutex);
    std::erase_if(queue->jobs, [&](const JobPtr& job) {
      absl::Status veto = sink_.Veto(*job);
      return !veto.ok() && ended.emplace_back(job, std::move(veto)).first;
    });
  }
  for (const auto& [job, status] : ended) sink_.Finish(job, status);
  large_->Notify();
}

bool Scheduler::StuckSince(Time limit) const {
  return std::any_of(lanes_.begin(), lanes_.end(),
                     [&](const Lane& lane) { return lane.busy_since.load() < limit; });
}

std::vector<JobPtr> Scheduler::PickSmall(std::deque<JobPtr>& queue) const {
  std::vector<JobPtr> jobs;
  for (size_t bytes = 0; !queue.empty() && std::ssize(jobs) < options_.max_batch_size;) {
    bytes += BatchedBytes(*queue.front());
    if (bytes > options_.max_batch_bytes) break;
    jobs.push_back(std::move(queue.front()));
    queue.pop_front();
  }
  return jobs;
}

// All or nothing, so that two jobs never each hold half of what they need. The
// queue's lock keeps other allocations out between the check and the taking.
bool Scheduler::Reserve(Job& job) const {
  const Job::Sizes& sizes = job.sizes();
  Pool& host = *device_->host_pool;
  const bool apart = device_->device_pool != nullptr;
  const size_t host_in = sizes.in + (apart ? 0 : sizes.workspace);
  if (apart && !device_->device_pool->HasRoom(sizes.total())) return false;
  std::vector<device::Block> blocks = host.TryAllocate({host_in, sizes.out});
  if (blocks.empty()) return false;
  Job::Memory memory{std::move(blocks[0]), std::move(blocks[1]),
                     apart ? device_->device_pool->TryAllocate(sizes.total()) : nullptr};
  char* in = apart ? memory.device.get() : memory.host_in.get();
  job.place = {{memory.host_in.get(), in, sizes.in},
               {memory.host_out.get(), apart ? in + sizes.in : memory.host_out.get(), sizes.out},
               in + sizes.in + (apart ? sizes.out : 0)};
  job.memory = std::move(memory);
  return true;
}

// In order, or a stream of smaller jobs could starve a larger one.
std::vector<JobPtr> Scheduler::PickLarge(std::deque<JobPtr>& queue) const {
  for (auto job = queue.begin(); job != queue.end(); ++job) {
    if ((*job)->memory.host_in || Reserve(**job)) {
      std::vector<JobPtr> jobs = {std::move(*job)};
      queue.erase(job);
      return jobs;
    }
    const Time now = options_.clock();
    if ((*job)->blocked_since == Time::max()) (*job)->blocked_since = now;
    if (now - (*job)->blocked_since < kRightOfWay) break;
  }
  return {};
}

std::vector<JobPtr> Scheduler::Take(bool small, bool first) {
  Queue& queue = small ? small_ : *large_;
  // Waking a thread takes longer than a small call does on a GPU, so one lane
  // stays awake for a moment. On the CPU it would only be in the kernels' way.
  const Time bedtime =
      std::chrono::steady_clock::now() + (device_->device_pool ? options_.spin : Duration::zero());
  std::vector<JobPtr> jobs;
  queue.mutex.Lock();
  if (!first) --queue.running;
  while (!queue.stopping) {
    jobs = small ? PickSmall(queue.jobs) : PickLarge(queue.jobs);
    if (!jobs.empty()) break;
    if (queue.watched || queue.running >= queue.enough ||
        std::chrono::steady_clock::now() >= bedtime) {
      queue.mutex.Wait(queue.ready);
      continue;
    }
    queue.watched = true;
    const uint64_t seen = queue.changes;
    queue.mutex.Unlock();
    while (queue.changes == seen && std::chrono::steady_clock::now() < bedtime) Relax();
    queue.mutex.Lock();
    queue.watched = false;
  }
  ++queue.running;
  const bool more = !queue.jobs.empty();
  queue.mutex.Unlock();
  if (more) queue.Notify();
  return jobs;
}

void Scheduler::Serve(Lane& lane) {
  for (bool first = true;; first = false) {
    std::vector<JobPtr> jobs = Take(lane.small, first);
    if (jobs.empty()) return;
    std::erase_if(jobs, [&](const JobPtr& job) {
      const absl::Status veto = sink_.Veto(*job);
      if (!veto.ok()) sink_.Finish(job, veto);
      return !veto.ok();
    });
    if (!jobs.empty()) Run(lane, jobs);
  }
}

void Scheduler::Run(Lane& lane, const std::vector<JobPtr>& jobs) {
  const Time taken = options_.clock();
  device::Batch batch;
  if (lane.small) {
    PlaceBatch(lane.memory, jobs, batch);
  } else {
    jobs[0]->Stage(batch, device_->device_pool ? Job::Route::kDirect : Job::Route::kStaged);
  }
  const Time gathered = options_.clock();
  // Only a separate device can hang; the CPU is just slow.
  if (device_->device_pool) lane.busy_since = gathered;
  const absl::Status status = batch.launches.empty() ? absl::OkStatus() : lane.stream->Run(batch);
  lane.busy_since = Time::max();
  const Time ran = options_.clock();
  options_.on_batch(static_cast<int>(jobs.size()));
  // Once this is latched nothing runs, so the batch's memory is not used again.
  if (!status.ok())
    sink_.Fault(absl::InternalError(absl::StrCat(device_->name, " failed: ", status.message())));

  for (const JobPtr& job : jobs) {
    job->timing.batch_size = static_cast<int>(jobs.size());
    job->timing.queue += taken - job->waiting_since;
    job->timing.gather += gathered - taken;
    job->timing.run += ran - gathered;
    if (!status.ok()) {
      sink_.Finish(job, sink_.Veto(*job));
    } else if (const absl::Status own = job->Collect(); !own.ok()) {
      sink_.Finish(job, own);
    } else if (!job->in_last_phase()) {
      job->waiting_since = ran;
      sink_.Park(job);
    } else {
      sink_.Finish(job, lane.small ? CopyReply(*job)
                                   : job->MakeReply(job->place.out.host, job->memory.host_out));
    }
  }
}

}  // namespace normd::engine
