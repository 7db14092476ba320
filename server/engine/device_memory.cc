#include "server/engine/device_memory.h"

#include <algorithm>

#include "normd/kernels/status.h"

namespace normd::engine {
namespace {

using device::Block;
using device::Pool;

size_t RoomForLargeJobs(const Pool& pool, const Options& options) {
  const size_t set_aside = options.small_streams * Pool::Padded(options.max_batch_bytes);
  return pool.capacity() - std::min(set_aside, pool.capacity());
}

Block WithCharge(Block block, Charge charge) {
  // The charge is dropped first, so that the lane which the block wakes finds both free.
  struct Charged {
    Block block;
    Charge charge;
  };
  char* start = block.get();
  return {std::make_shared<Charged>(Charged{std::move(block), std::move(charge)}), start};
}

}  // namespace

DeviceMemory::DeviceMemory(const device::Device& device, const Options& options)
    : device_(device),
      options_(options),
      host_("--host-memory", RoomForLargeJobs(*device.host_pool, options), options.identity_share) {
  if (device.device_pool)
    gpu_.emplace("--device-memory", RoomForLargeJobs(*device.device_pool, options),
                 options.identity_share);
}

absl::Status DeviceMemory::SetAsideForSmallLanes() {
  for (int i = 0; i < options_.small_streams; ++i) {
    Job::Memory& memory = lanes_.emplace_back();
    memory.host_in = device_.host_pool->TryAllocate(options_.max_batch_bytes);
    if (gpu_) memory.device = device_.device_pool->TryAllocate(options_.max_batch_bytes);
    if (!memory.host_in || (gpu_ && !memory.device)) {
      return Invalid(
          "--host-memory and --device-memory must each hold --max-batch-bytes for every small "
          "stream");
    }
  }
  return absl::OkStatus();
}

size_t DeviceMemory::HostInputBytes(const Job::Sizes& sizes) const {
  return sizes.in + (gpu_ ? 0 : sizes.workspace);
}

absl::Status DeviceMemory::Measure(Job& job) const {
  const Job::Sizes& sizes = job.sizes();
  // Handles and broadcast inputs can make much work out of a few bytes in the message.
  const auto elements = static_cast<size_t>(job.problem().elements());
  job.work = std::max<size_t>(job.problem().bytes(), elements * sizeof(float)) + kCallOverhead;
  job.batch_bytes = sizes.total() + Pool::Padded(job.table_bytes());
  job.batch_work = elements * 2;
  job.small = job.phases() == 1 && !job.chunked() &&
              std::max(job.batch_bytes, elements) <= options_.max_batch_bytes / 8;
  if (job.small) return absl::OkStatus();
  const auto check = [&](const Budget& budget, size_t bytes, const char* flag) {
    // Reserve gives even an empty region a place.
    bytes += 2 * Pool::kAlignment;
    if (bytes <= budget.limit()) return budget.CheckFits(bytes);
    return absl::ResourceExhaustedError(absl::StrCat("the call needs ", bytes, " bytes of memory; ",
                                                     flag, " leaves ", budget.limit(),
                                                     " for large calls"));
  };
  if (gpu_) NORMD_RETURN_IF_ERROR(check(*gpu_, sizes.total(), "--device-memory"));
  return check(host_, HostInputBytes(sizes) + sizes.out, "--host-memory");
}

Room DeviceMemory::Reserve(Job& job) {
  const Job::Sizes& sizes = job.sizes();
  const std::string& identity = job.caller.identity;
  const size_t host_in = HostInputBytes(sizes);
  if (host_.PassesShare(identity, host_in + sizes.out) ||
      (gpu_ && gpu_->PassesShare(identity, sizes.total())))
    return Room::kShareIsFull;
  if (gpu_ && !device_.device_pool->HasRoom(sizes.total())) return Room::kPoolIsFull;
  auto in = host_.Take(identity, host_in);
  auto out = host_.Take(identity, sizes.out);
  auto on_gpu = gpu_ ? gpu_->Take(identity, sizes.total()) : Charge();
  if (!in.ok() || !out.ok() || !on_gpu.ok()) return Room::kPoolIsFull;
  std::vector<Block> blocks = device_.host_pool->TryAllocate({host_in, sizes.out});
  if (blocks.empty()) return Room::kPoolIsFull;
  Job::Memory& memory = job.memory;
  memory.host_in = WithCharge(std::move(blocks[0]), *std::move(in));
  memory.host_out = WithCharge(std::move(blocks[1]), *std::move(out));
  if (gpu_)
    memory.device = WithCharge(device_.device_pool->TryAllocate(sizes.total()), *std::move(on_gpu));
  char* start = gpu_ ? memory.device.get() : memory.host_in.get();
  job.place = {{memory.host_in.get(), start, sizes.in},
               {memory.host_out.get(), gpu_ ? start + sizes.in : memory.host_out.get(), sizes.out},
               start + sizes.in + (gpu_ ? sizes.out : 0)};
  return Room::kReserved;
}

void DeviceMemory::Place(int lane, const std::vector<JobPtr>& jobs, device::Batch& batch) const {
  const Job::Memory& memory = lanes_[lane];
  const device::Mirror block{memory.host_in.get(),
                             gpu_ ? memory.device.get() : memory.host_in.get()};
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
  for (const JobPtr& job : jobs) job->place.workspace = take(job->sizes().workspace).device;
}

void DeviceMemory::AddHolders(AmountByIdentity& amounts) const {
  host_.AddHolders(amounts);
  if (gpu_) gpu_->AddHolders(amounts);
}

}  // namespace normd::engine
