#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/cuda/context.h"
#include "kernels/cuda/families.h"
#include "kernels/cuda/general/kernels.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/rows/args.h"
#include "kernels/problem/checks.h"
#include "normd/kernels/cuda.h"
#include "normd/kernels/status.h"

namespace normd::cuda {
namespace {

using internal::CheckWorkspace;
using internal::RegisterCache;
using internal::Types;

// The kernels that take dynamic shared memory.
std::vector<const void*> WalkKernels() {
  using namespace internal;  // NOLINT(google-build-using-namespace)
  std::vector<const void*> kernels;
  for (const auto list :
       {TileForwardKernels, TileBackwardKernels, TileFrozenKernels, SlabKernels, DirectKernels,
        RowsForwardKernels, RowsBackwardKernels, ColumnsForwardKernels, ColumnsBackwardKernels}) {
    for (const Kernel& kernel : list()) kernels.push_back(kernel.entry);
  }
  return kernels;
}

std::vector<const void*> OtherKernels() {
  std::vector<const void*> kernels = {internal::StepKernel(), internal::SmallKernel(),
                                      internal::SmallTableKernel()};
  for (const Types types : internal::kAllTypes) kernels.push_back(internal::ColumnSumKernel(types));
  for (const internal::SumTerm term : internal::kSumTerms)
    kernels.insert(kernels.end(),
                   {internal::SumKernel(term, false), internal::SumKernel(term, true)});
  for (const DType dtype : kDTypes) {
    for (const bool reads_vectors : {false, true}) {
      for (const bool writes_vectors : {false, true})
        kernels.push_back(internal::RepackKernel(SizeOf(dtype), reads_vectors, writes_vectors));
    }
  }
  std::erase(kernels, nullptr);
  return kernels;
}

// Some devices that report cooperative launches refuse them, depending on how they are shared.
absl::StatusOr<bool> AcceptsCooperativeLaunch() {
  cudaStream_t created = nullptr;
  NORMD_CUDA(cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking));
  const std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> stream(created,
                                                                          cudaStreamDestroy);
  internal::Program no_steps{};
  void* argument = &no_steps;
  const cudaError_t error = cudaLaunchCooperativeKernel(
      internal::SmallKernel(), dim3(1), dim3(internal::kWarp), &argument, 0, stream.get());
  // The caller's own next check must not find this error.
  if (error != cudaSuccess) cudaGetLastError();
  return error == cudaSuccess;
}

}  // namespace

absl::StatusOr<DeviceInfo> Initialize() {
  int device = 0;
  NORMD_CUDA(cudaGetDevice(&device));
  cudaDeviceProp properties{};
  NORMD_CUDA(cudaGetDeviceProperties(&properties, device));
  DeviceInfo info{
      .multiprocessors = properties.multiProcessorCount,
      .shared_bytes_per_multiprocessor = static_cast<int>(properties.sharedMemPerMultiprocessor),
      .shared_bytes_per_block = static_cast<int>(properties.sharedMemPerBlockOptin),
      .threads_per_multiprocessor = properties.maxThreadsPerMultiProcessor,
      .l2_bytes = properties.l2CacheSize,
      .cooperative_launch = properties.cooperativeLaunch != 0,
  };
  int kilohertz = 0;
  NORMD_CUDA(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, device));
  // The memory moves data on both edges of its clock.
  info.memory_bytes_per_second = int64_t{2000} * kilohertz * properties.memoryBusWidth / 8;
  // Asking about a kernel loads it, so no launch has to.
  cudaFuncAttributes attributes{};
  for (const void* kernel : OtherKernels()) NORMD_CUDA(cudaFuncGetAttributes(&attributes, kernel));
  if (info.cooperative_launch) {
    NORMD_ASSIGN_OR_RETURN(info.cooperative_launch, AcceptsCooperativeLaunch());
  }
  // What counts is the architecture that the code was built for.
  info.dependent_launch = attributes.ptxVersion >= 90;
  const bool clusters = attributes.ptxVersion >= 90 && properties.clusterLaunch != 0;
  if (clusters) info.max_cluster_blocks = 16;
  for (const void* kernel : WalkKernels()) {
    NORMD_CUDA(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    info.shared_bytes_per_block));
    if (!clusters) continue;
    NORMD_CUDA(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
    // Its shared memory fills a multiprocessor, however many threads a block has.
    const cudaLaunchConfig_t largest{dim3(info.max_cluster_blocks),
                                     dim3(MostThreads(RegisterCache::kNarrowBlock)),
                                     static_cast<size_t>(info.shared_bytes_per_block)};
    int blocks = 0;
    NORMD_CUDA(cudaOccupancyMaxPotentialClusterSize(&blocks, kernel, &largest));
    info.max_cluster_blocks = std::max(1, std::min(info.max_cluster_blocks, blocks));
  }
  return info;
}

struct Plan::State {
  Problem problem;
  internal::Schedule schedule;
  int multiprocessors;
  // A grid or a cluster may not fit a green context, which has only a part of the device.
  std::optional<internal::Schedule> for_a_part;
};

absl::StatusOr<Plan> Plan::Create(const Problem& problem, const DeviceInfo& device,
                                  std::optional<Tier> tier, PlanOptions options) {
  if (device.multiprocessors < 1)
    return Invalid("the device has no multiprocessors; expected the result of Initialize");
  const auto schedule = internal::MakeSchedule(problem.form(), device, tier, options);
  if (!schedule) {
    return absl::FailedPreconditionError(
        absl::StrCat("the ", Name(tier.value_or(Tier::kGeneral)),
                     " tier cannot run this problem on this device"));
  }
  State state{problem, *schedule, device.multiprocessors};
  if (schedule->tier == Tier::kGrid || schedule->tier == Tier::kCluster) {
    DeviceInfo part = device;
    part.max_cluster_blocks = 1;
    part.cooperative_launch = false;
    state.for_a_part = internal::MakeSchedule(problem.form(), part, std::nullopt, options);
  }
  return Plan(std::make_shared<const State>(std::move(state)));
}

Plan Plan::WithMomentum(double momentum) const {
  const auto state = std::make_shared<State>(*state_);
  state->problem = state_->problem.WithMomentum(momentum);
  state->schedule.program.form.settings.momentum = momentum;
  if (state->for_a_part) state->for_a_part->program.form.settings.momentum = momentum;
  return Plan(state);
}

Tier Plan::tier() const { return state_->schedule.tier; }

size_t Plan::workspace_bytes() const {
  const auto& part = state_->for_a_part;
  return std::max(state_->schedule.workspace_bytes, part ? part->workspace_bytes : 0);
}

std::string Plan::Describe() const { return internal::Describe(state_->schedule); }

absl::Status Plan::Launch(const Buffers& buffers, void* workspace, Stream stream) const {
  NORMD_RETURN_IF_ERROR(state_->problem.CheckBuffers(buffers));
  NORMD_RETURN_IF_ERROR(CheckWorkspace(workspace, workspace_bytes()));
  const int all = state_->multiprocessors;
  if (state_->for_a_part && internal::GreenContextSize(stream).value_or(all) < all)
    return internal::Enqueue(*state_->for_a_part, buffers, workspace, stream);
  return internal::Enqueue(state_->schedule, buffers, workspace, stream);
}

size_t Plan::table_entry_bytes() { return sizeof(internal::Program); }

absl::Status Plan::WriteTableEntry(const Buffers& buffers, void* workspace, void* entry) const {
  if (tier() != Tier::kSmall)
    return Invalid("the plan's tier is ", Name(tier()), "; a table takes only small plans");
  NORMD_RETURN_IF_ERROR(state_->problem.CheckBuffers(buffers));
  NORMD_RETURN_IF_ERROR(CheckWorkspace(workspace, workspace_bytes()));
  internal::Program program = state_->schedule.program;
  internal::Bind(program.form.Rename(buffers), workspace, program);
  std::memcpy(entry, &program, sizeof(program));
  return absl::OkStatus();
}

absl::Status Plan::LaunchTable(const void* device_table, int entries, Stream stream) {
  if (entries == 0) return absl::OkStatus();
  void* argument = static_cast<void*>(&device_table);
  return cuda::ToStatus(cudaLaunchKernel(internal::SmallTableKernel(), dim3(entries),
                                         dim3(internal::kSmallThreads), &argument, 0, stream),
                        "kernel launch");
}

}  // namespace normd::cuda
