// A user's program for the kernel library of release eddb1be. It must build and pass unchanged.

#include <cmath>
#include <initializer_list>
#include <iostream>
#include <string>
#include <vector>

#include "normd/kernels/cpu.h"
#include "normd/kernels/cuda.h"
#include "normd/kernels/elements.h"
#include "normd/kernels/shards.h"
#include "normd/kernels/status.h"

namespace {

using namespace normd;  // NOLINT(google-build-using-namespace)
using cuda::Tier;

template <typename Enum>
constexpr bool CountsFromZero(std::initializer_list<Enum> values) {
  int expected = 0;
  for (const Enum value : values) {
    if (static_cast<int>(value) != expected++) return false;
  }
  return true;
}

static_assert(CountsFromZero({DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat64,
                              DType::kInt8}));
static_assert(CountsFromZero({Kind::kBatch, Kind::kBatchPerActivation, Kind::kGroup,
                              Kind::kInstance, Kind::kLayer, Kind::kRms}));
static_assert(CountsFromZero({Layout::kChannelsFirst, Layout::kChannelsLast}));
static_assert(CountsFromZero({Mode::kTraining, Mode::kInference}));
static_assert(CountsFromZero({Activation::kNone, Activation::kRelu, Activation::kLeakyRelu,
                              Activation::kSilu}));
static_assert(CountsFromZero({Pass::kForward, Pass::kBackward, Pass::kMoments,
                              Pass::kGradientSums}));
static_assert(CountsFromZero({Tier::kBlock, Tier::kCluster, Tier::kGrid, Tier::kSplit,
                              Tier::kGeneral, Tier::kSmall}));
static_assert(CountsFromZero({kX,
                              kDy,
                              kResidual,
                              kScale,
                              kBias,
                              kRunningMean,
                              kRunningVariance,
                              kSavedMean,
                              kSavedInvVariance,
                              kGlobalMoments,
                              kGlobalSums,
                              kY,
                              kDx,
                              kDresidual,
                              kDscale,
                              kDbias,
                              kSavedMeanOut,
                              kSavedInvVarianceOut,
                              kRunningMeanOut,
                              kRunningVarianceOut,
                              kShardOut}));
static_assert(kNumInputs == 11 && kNumOperands >= 21 && kMaxRank >= 8);
static_assert(SizeOf(DType::kBFloat16) == 2);

absl::Status Expect(bool holds, const char* what) {
  return holds ? absl::OkStatus() : Invalid(what);
}

bool Near(double actual, double expected) { return std::abs(actual - expected) < 1e-5; }

// Gives every output its own zeroed memory, found by the operands' numbers.
struct Call {
  absl::Status Run(const ProblemSpec& spec, Buffers buffers) {
    NORMD_ASSIGN_OR_RETURN(const Problem problem, Problem::Create(spec));
    for (int i = kNumInputs; i < kNumOperands; ++i) {
      const auto output = static_cast<Operand>(i);
      if (!problem.has(output)) continue;
      memory[i].resize(problem.spec(output).Bytes());
      buffers.Set(output, memory[i].data());
    }
    NORMD_RETURN_IF_ERROR(problem.CheckBuffers(buffers));
    std::vector<char> workspace(cpu::WorkspaceBytes(problem));
    return cpu::Run(problem, buffers, workspace.data(), 2);
  }
  double At(Operand output, int64_t index, DType dtype = DType::kFloat32) const {
    return LoadElement(memory[output].data(), dtype, index);
  }

  std::array<std::vector<char>, kNumOperands> memory;
};

absl::Status RunBothPasses() {
  const std::array<uint16_t, 2> x = {FloatToFloat16(1), FloatToFloat16(5)};
  const std::array<float, 2> dy = {1, 0};
  const float scale = 2;
  // The descriptor is filled by position, so new fields must come last.
  ProblemSpec spec{Pass::kForward,
                   {Kind::kBatch,
                    Layout::kChannelsLast,
                    0,
                    {},
                    12,
                    Mode::kTraining,
                    0.1,
                    false,
                    Activation::kLeakyRelu,
                    0.5,
                    DType::kFloat32,
                    std::nullopt}};
  spec.inputs[kX] = TensorSpec{DType::kFloat16, {2, 1}, {1, 1}, 0};
  spec.inputs[kScale] = TensorSpec{.shape = {1}};
  Buffers buffers = Buffers().Set(kX, x.data()).Set(kScale, &scale);
  Call forward;
  NORMD_RETURN_IF_ERROR(forward.Run(spec, buffers));
  NORMD_RETURN_IF_ERROR(Expect(Near(forward.At(kY, 0), -0.5) && Near(forward.At(kY, 1), 1), "y"));
  NORMD_RETURN_IF_ERROR(Expect(Near(forward.At(kSavedInvVarianceOut, 0), 0.25), "inv_variance"));

  spec.pass = Pass::kBackward;
  spec.inputs[kDy] = TensorSpec{.shape = {2, 1}};
  spec.outputs = {kDx, kDscale};
  Call backward;
  NORMD_RETURN_IF_ERROR(backward.Run(spec, buffers.Set(kDy, dy.data())));
  return Expect(Near(backward.At(kDx, 0), 0.09375) && Near(backward.At(kDscale, 0), -0.25), "dx");
}

absl::Status UseTheHelpers() {
  std::array<Partial, 1> total{};
  for (const Partial& shard : {Partial{1, 1, 0}, Partial{1, 5, 0}})
    MergeShard(Pass::kMoments, {&shard, 1}, absl::MakeSpan(total));
  NORMD_RETURN_IF_ERROR(Expect(total[0].first == 3 && total[0].second == 8, "MergeShard"));
  const TensorSpec spec = ShardSpec(2);
  NORMD_RETURN_IF_ERROR(spec.Validate("shard"));
  NORMD_RETURN_IF_ERROR(spec.CheckPayload("shard", 48));
  NORMD_RETURN_IF_ERROR(Expect(
      ToString(spec.EffectiveStrides()) == "[3, 1]" && spec.Elements() == 6 && spec.Offset(4) == 4,
      "TensorSpec"));
  uint16_t half = 0;
  StoreElement(&half, DType::kBFloat16, 0, 1.5);
  NORMD_RETURN_IF_ERROR(Expect(half == FloatToBFloat16(1.5F) && BFloat16ToFloat(half) == 1.5F &&
                                   Float16ToFloat(0x3c00) == 1 && RoundToInt8(2.5) == 2,
                               "elements"));
  return Expect(
      absl::StrCat(Name(DType::kInt8), Name(Kind::kRms), Name(Pass::kMoments), Name(kSavedMeanOut),
                   Name(Tier::kGrid)) == "int8rmsComputeMomentssaved_meangrid",
      "Name");
}

#ifdef NORMD_CUDA_ENABLED
[[maybe_unused]] absl::Status Launch(const cuda::Plan& plan, void* memory, cuda::Stream stream) {
  NORMD_RETURN_IF_ERROR(cuda::Initialize().status());
  NORMD_RETURN_IF_ERROR(plan.WriteTableEntry(Buffers(), memory, memory));
  NORMD_RETURN_IF_ERROR(cuda::Plan::LaunchTable(memory, 1, stream));
  return plan.Launch(Buffers(), memory, stream);
}

// Planning needs no GPU.
absl::Status MakePlans() {
  const cuda::DeviceInfo device{132, 233472, 232448, 2048, 50 << 20, 16, true, true};
  ProblemSpec spec;
  spec.inputs[kX] = TensorSpec{.shape = {32, 64, 56, 56}};
  NORMD_ASSIGN_OR_RETURN(const Problem problem, Problem::Create(spec));
  NORMD_ASSIGN_OR_RETURN(const cuda::Plan fastest, cuda::Plan::Create(problem, device, {}));
  NORMD_ASSIGN_OR_RETURN(const cuda::Plan split, cuda::Plan::Create(problem, device, Tier::kSplit));
  return Expect(fastest.tier() < Tier::kGeneral && split.tier() == Tier::kSplit &&
                    split.workspace_bytes() > 0 && !split.Describe().empty() &&
                    cuda::Plan::table_entry_bytes() > 0,
                "Plan");
}
#endif

}  // namespace

int main() {
  absl::Status status = RunBothPasses();
  status.Update(UseTheHelpers());
#ifdef NORMD_CUDA_ENABLED
  status.Update(MakePlans());
#endif
  std::cout << status << '\n';
  return status.ok() ? 0 : 1;
}
