#include "kernels/cuda/launch.h"

#include <algorithm>
#include <array>

#include "kernels/cuda/bind.h"
#include "kernels/cuda/families.h"
#include "kernels/cuda/general/kernels.h"
#include "kernels/general/formulas.h"

namespace normd::internal {
namespace {

class Launcher {
 public:
  Launcher(const Schedule& schedule, const Buffers& buffers, void* workspace, cudaStream_t stream)
      : schedule_(schedule),
        program_(schedule.program),
        buffers_(buffers),
        workspace_(static_cast<char*>(workspace)),
        stream_(stream) {
    Bind(Redirect(buffers, schedule.copies, workspace), workspace_ + schedule.program_offset,
         program_);
  }

  absl::Status operator()(const WalkLaunch& launch) const {
    const Tiling& tiling = launch.tiling;
    const Shape shape{tiling.grid.blocks, tiling.grid.threads, tiling.grid.shared_bytes,
                      launch.exchange == Exchange::kCluster ? tiling.team() : 1,
                      launch.exchange == Exchange::kGrid};
    const auto enqueue = [&](const void* kernel, void* args) { return Start(kernel, shape, args); };
    BoundLaunch bound{program_.form,
                      launch,
                      BindOperation(program_, launch, ParameterSums()),
                      FamilyMemory(),
                      static_cast<const int64_t*>(program_.data[kLengths]),
                      enqueue};
    return std::visit([&](const auto& family) { return Enqueue(family, bound); }, tiling.family);
  }

  absl::Status operator()(const ColumnSumLaunch& launch) const {
    const RowsTiling& rows = *launch.walk.tiling.As<RowsTiling>();
    const Shape shape{CeilDiv<int64_t>(rows.rows.width, kWarp), kMaxThreads};
    const auto enqueue = [&](const void* kernel, void* args) { return Start(kernel, shape, args); };
    BoundLaunch bound{program_.form, launch.walk, BindOperation(program_, launch.walk, nullptr),
                      nullptr,       nullptr,     enqueue};
    return EnqueueColumnSum(rows, bound);
  }

  absl::Status operator()(const SumLaunch& launch) const {
    const int sharers = launch.sum.shape.sharers();
    const int threads = sharers > 1 ? sharers * SumArgs::kSharedOutputs : 4 * kWarp;
    SumArgs args = BindSum(launch.sum, threads);
    SumArgs beside = launch.beside ? BindSum(*launch.beside, threads) : SumArgs{};
    return Start(SumKernel(launch.sum.term, launch.beside.has_value()),
                 {args.blocks + beside.blocks, threads}, &args, &beside);
  }

  absl::Status operator()(const RepackLaunch& launch) const {
    void* own = buffers_[launch.operand];
    void* packed = workspace_ + launch.offset;
    const bool aligned =
        reinterpret_cast<uintptr_t>(own) % (kRepackVector * launch.element_bytes) == 0;
    const bool input = IsInput(launch.operand);
    RepackArgs args{input ? own : packed, input ? packed : own, launch.runs_beside,
                    aligned ? launch.shape : launch.scalar_shape};
    const void* kernel = RepackKernel(launch.element_bytes, launch.reads_vectors && aligned,
                                      launch.writes_vectors && aligned);
    return Start(kernel, {std::min(launch.blocks, args.shape.tiles), kRepackThreads}, &args);
  }

  absl::Status operator()(StepLaunch launch) {
    constexpr int kThreads = 128;
    constexpr int64_t kMostBlocks = 1 << 16;
    program_.statistics.chunks = launch.chunks;
    const int64_t threads = program_.items(launch.step) * program_.lanes(launch.step);
    if (threads == 0) return absl::OkStatus();
    const int64_t blocks = std::min(CeilDiv<int64_t>(threads, kThreads), kMostBlocks);
    return Start(StepKernel(), {blocks, kThreads}, &program_, &launch.step);
  }

  absl::Status operator()(const SmallLaunch& /*launch*/) {
    return Start(SmallKernel(), {.threads = kSmallThreads}, &program_);
  }

 private:
  struct Shape {
    int64_t blocks = 1;
    int threads = 0;
    int shared_bytes = 0;
    int cluster = 1;
    bool cooperative = false;
  };

  void* ParameterSums() const {
    return workspace_ + schedule_.program_offset + schedule_.parameter_sums;
  }

  char* FamilyMemory() const {
    return workspace_ + schedule_.program_offset + schedule_.family_memory;
  }

  SumArgs BindSum(const Summation& sum, int threads) const {
    const auto output = [&](std::optional<Operand> operand) -> float* {
      if (!operand) return nullptr;
      return static_cast<float*>(sum.repacked ? buffers_[*operand] : program_.data[*operand]);
    };
    const bool shares = sum.shape.sharers() > 1;
    return {.terms = (sum.repacked ? workspace_ : FamilyMemory()) + sum.offset,
            .firsts = output(sum.firsts),
            .seconds = output(sum.seconds),
            .shares = shares,
            .blocks = CeilDiv(sum.shape.outputs, shares ? SumArgs::kSharedOutputs : threads),
            .shape = sum.shape};
  }

  absl::Status Start(const void* kernel, const Shape& shape, void* first,
                     void* second = nullptr) const {
    if (kernel == nullptr)
      return absl::UnimplementedError("this build lacks the call's kernel; see NORMD_FEW_KERNELS");
    std::array<cudaLaunchAttribute, 2> attributes{};
    unsigned count = 0;
    if (shape.cluster > 1) {
      attributes[count].id = cudaLaunchAttributeClusterDimension;
      attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
    } else if (shape.cooperative) {
      attributes[count].id = cudaLaunchAttributeCooperative;
      attributes[count++].val.cooperative = 1;
    }
    if (schedule_.dependent_launch) {
      attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    const cudaLaunchConfig_t config{dim3(static_cast<unsigned>(shape.blocks)),
                                    dim3(shape.threads),
                                    static_cast<size_t>(shape.shared_bytes),
                                    stream_,
                                    attributes.data(),
                                    count};
    std::array<void*, 2> arguments = {first, second};
    return cuda::ToStatus(cudaLaunchKernelExC(&config, kernel, arguments.data()), "kernel launch");
  }

  const Schedule& schedule_;
  Program program_;
  const Buffers& buffers_;
  char* workspace_;
  cudaStream_t stream_;
};

}  // namespace

absl::Status Enqueue(const Schedule& schedule, const Buffers& buffers, void* workspace,
                     cudaStream_t stream) {
  const Buffers renamed = schedule.program.form.Rename(buffers);
  Launcher launcher(schedule, renamed, workspace, stream);
  for (const Launch& launch : schedule.launches)
    NORMD_RETURN_IF_ERROR(std::visit(launcher, launch));
  return absl::OkStatus();
}

}  // namespace normd::internal
