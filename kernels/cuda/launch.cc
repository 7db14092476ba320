#include "kernels/cuda/launch.h"

#include <algorithm>
#include <array>
#include <bit>

#include "kernels/cuda/make_args.h"
#include "kernels/general/formulas.h"
#include "normd/kernels/status.h"

namespace normd::internal {
namespace {

using cuda::Tier;

// Whether every row's parameters can be read in whole packets.
bool IsPacked(const SmallOperand& operand) {
  if (operand.data == nullptr) return true;
  const auto aligned = [&](int64_t stride) { return stride * operand.element_bytes % 16 == 0; };
  return operand.depth_stride == 1 && operand.dtype != DType::kFloat64 &&
         reinterpret_cast<uintptr_t>(operand.data) % 16 == 0 &&
         std::all_of(std::begin(operand.kept_stride), std::end(operand.kept_stride), aligned);
}

class Launcher {
 public:
  Launcher(const Schedule& schedule, const Buffers& buffers, void* workspace, cudaStream_t stream)
      : schedule_(schedule),
        tiling_(schedule.tiling),
        program_(schedule.program),
        form_(program_.form),
        workspace_(static_cast<char*>(workspace)),
        stream_(stream) {
    Bind(buffers, workspace, program_);
  }

  absl::Status Run() {
    if (schedule_.tuned()) return form_.backward() ? Backward() : Forward();
    if (schedule_.tier == Tier::kSmall)
      return Enqueue(SmallKernel(), {.threads = kSmallThreads}, &program_);
    for (int i = 0; i < program_.step_count; ++i) NORMD_RETURN_IF_ERROR(RunStep(program_.steps[i]));
    return absl::OkStatus();
  }

 private:
  struct Shape {
    int64_t blocks = 1;
    int threads = 0;
    int shared_bytes = 0;
    int cluster = 1;
    bool cooperative = false;
  };

  absl::Status Forward() {
    const bool averages = form_.settings.averages_running;
    const bool fused = schedule_.reduces && schedule_.applies && tiling_.tier != Tier::kSplit;
    const bool rows = tiling_.walk == Walk::kRows;
    WalkArgs args = Arguments(tiling_);
    args.reduces = fused || rows;
    if (args.reduces || form_.settings.source == Source::kRunning) {
      args.mean_out = Small(kSavedMeanOut);
      args.inv_variance_out = Small(kSavedInvVarianceOut);
    } else {
      NORMD_RETURN_IF_ERROR(CombineStatistics(schedule_.reduces ? &tiling_ : nullptr));
      UseCombinedStatistics(program_, args);
      if (!schedule_.applies) return absl::OkStatus();
    }
    if (fused && averages) {
      args.partials = program_.partials;
    } else if (fused) {
      args.mean = Small(kRunningMean);
      args.spread = Small(kRunningVariance);
      args.running_mean_out = Small(kRunningMeanOut);
      args.running_variance_out = Small(kRunningVarianceOut);
    }
    NORMD_RETURN_IF_ERROR(RunWalk(args, false));
    return fused && averages ? CombineStatistics(nullptr) : absl::OkStatus();
  }

  absl::Status Backward() {
    WalkArgs args = Arguments(tiling_);
    if (schedule_.statistics || form_.settings.source == Source::kGlobal) {
      NORMD_RETURN_IF_ERROR(
          CombineStatistics(schedule_.statistics ? &*schedule_.statistics : nullptr));
      UseCombinedStatistics(program_, args);
    }
    args.dy = program_.data[kDy];
    args.dresidual = Address(kDresidual);
    args.given_sums = static_cast<const Partial*>(Address(kGlobalSums));
    args.reduces = schedule_.reduces || tiling_.walk == Walk::kRows;
    if (schedule_.sums_parameters) {
      args.parameter_sums = workspace_ + schedule_.parameter_sums;
    } else {
      args.dscale = Small(kDscale);
      args.dbias = Small(kDbias);
    }
    if (tiling_.tier == Tier::kSplit && args.reduces) {
      NORMD_RETURN_IF_ERROR(Reduce(args, true));
      if (form_.sums_gradients()) {
        NORMD_RETURN_IF_ERROR(RunStep(Step::kCombineGradients));
        args.given_sums = program_.totals;
      }
      args.reduces = false;
    }
    if (args.reduces || args.applies) NORMD_RETURN_IF_ERROR(RunWalk(args, true));
    if (tiling_.rereads) {
      return Enqueue(ColumnSumKernel(form_.dtype[kX]), {CeilDiv(tiling_.width, kWarp), kMaxThreads},
                     &args);
    }
    return schedule_.sums_parameters ? SumParameters() : absl::OkStatus();
  }

  // Everything that both passes read.
  WalkArgs Arguments(const Tiling& tiling) const {
    WalkArgs args = MakeWalkArgs(program_, tiling);
    args.applies = schedule_.applies;
    if (tiling.streams > (form_.backward() ? 2 : 1)) args.residual = program_.data[kResidual];
    args.out = Address(form_.out());
    args.scale = Small(kScale);
    args.bias = Small(kBias);
    args.spread_is_variance = form_.settings.source == Source::kRunning;
    args.mean = Small(args.spread_is_variance ? kRunningMean : kSavedMean);
    args.spread = Small(args.spread_is_variance ? kRunningVariance : kSavedInvVariance);
    if (tiling.tier == Tier::kCluster) args.exchange = Exchange::kCluster;
    if (tiling.tier == Tier::kGrid) args.exchange = Exchange::kGrid;
    if (tiling.tier == Tier::kGrid) {
      args.exchange_pairs = workspace_ + schedule_.exchange;
      args.exchange_counts =
          static_cast<float*>(args.exchange_pairs) + 2 * form_.statistics * tiling.team();
    }
    return args;
  }

  // Leaves each block's partials for a combining step.
  absl::Status Reduce(WalkArgs args, bool backward) {
    args.reduces = true;
    args.applies = false;
    args.exchange = Exchange::kDeferred;
    args.partials = program_.partials;
    program_.statistics.chunks = args.tiling.walk == Walk::kRows ? 1 : args.tiling.team();
    return RunWalk(args, backward);
  }

  // Reduces x under `tiling`, unless the moments are already there.
  absl::Status CombineStatistics(const Tiling* tiling) {
    if (tiling != nullptr) NORMD_RETURN_IF_ERROR(Reduce(MakeWalkArgs(program_, *tiling), false));
    NORMD_RETURN_IF_ERROR(RunStep(Step::kCombineMoments));
    return form_.settings.averages_running ? RunStep(Step::kAverageRunning) : absl::OkStatus();
  }

  absl::Status SumParameters() {
    const bool together = form_.has(kDscale) && form_.has(kDbias) &&
                          std::all_of(form_.axes, form_.axes + form_.rank, [](const Axis& axis) {
                            return axis.stride[kDscale] == axis.stride[kDbias];
                          });
    for (const Operand out : {kDscale, kDbias}) {
      if (!form_.has(out) || (together && out == kDbias)) continue;
      ParameterSumArgs args =
          MakeParameterSumArgs(form_, tiling_, out, workspace_ + schedule_.parameter_sums);
      if (out == kDscale) args.dscale = static_cast<float*>(program_.data[kDscale]);
      if (out == kDbias || together) args.dbias = static_cast<float*>(program_.data[kDbias]);
      constexpr int kOutputs = ParameterSumArgs::kOutputsPerBlock;
      // A thread loads four terms at once. Many outputs fill the chip anyway.
      const unsigned most = args.outputs >= 2048 ? 32 : 128;
      const auto sharers =
          static_cast<int>(std::clamp(std::bit_ceil(CeilDiv<unsigned>(args.terms, 4)), 4U, most));
      NORMD_RETURN_IF_ERROR(Enqueue(ParameterSumKernel(),
                                    {CeilDiv(args.outputs, kOutputs), sharers * kOutputs}, &args));
    }
    return absl::OkStatus();
  }

  absl::Status RunWalk(WalkArgs& args, bool backward) const {
    const Tiling& t = args.tiling;
    const DType in = form_.dtype[kX];
    const bool plain = !t.ragged() && args.last_whole_packet >= 0;
    const void* kernel = nullptr;
    if (t.walk == Walk::kRows) {
      const bool simple = plain && args.activation == Activation::kNone && IsPacked(args.scale) &&
                          IsPacked(args.bias);
      kernel = backward ? RowsBackwardKernel(in, t.elements_per_thread, simple,
                                             args.parameter_sums != nullptr)
                        : RowsForwardKernel(in, t.elements_per_thread, simple);
    } else if (t.slab) {
      kernel = SlabForwardKernel(in, plain);
    } else if (backward) {
      kernel = TileBackwardKernel(t.walk, in, plain, t.hold());
    } else {
      kernel = TileForwardKernel(t.walk, in, form_.has(kY) ? form_.dtype[kY] : in, plain, t.hold());
    }
    const int cluster = args.exchange == Exchange::kCluster ? t.team() : 1;
    return Enqueue(
        kernel, {t.blocks(), t.threads, t.shared.bytes, cluster, args.exchange == Exchange::kGrid},
        &args);
  }

  absl::Status RunStep(Step step) {
    constexpr int kThreads = 128;
    constexpr int64_t kMostBlocks = 1 << 16;
    const int64_t blocks = CeilDiv<int64_t>(program_.items(step) * program_.lanes(step), kThreads);
    if (blocks == 0) return absl::OkStatus();
    return Enqueue(StepKernel(), {std::min(blocks, kMostBlocks), kThreads}, &program_, &step);
  }

  absl::Status Enqueue(const void* kernel, const Shape& shape, void* first,
                       void* second = nullptr) const {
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

  void* Address(Operand operand) const {
    return form_.has(operand) ? program_.data[operand] : nullptr;
  }
  SmallOperand Small(Operand operand) const { return MakeSmall(program_, tiling_, operand); }

  const Schedule& schedule_;
  const Tiling& tiling_;
  Program program_;
  const Form& form_;
  char* workspace_;
  cudaStream_t stream_;
};

}  // namespace

absl::Status Launch(const Schedule& schedule, const Buffers& buffers, void* workspace,
                    cudaStream_t stream) {
  return Launcher(schedule, buffers, workspace, stream).Run();
}

}  // namespace normd::internal
