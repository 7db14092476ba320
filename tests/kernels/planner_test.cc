// The planner is a pure function, so this needs no GPU.

#include <set>

#include "bench/kernels/random_cases.h"
#include "bench/kernels/sweep.h"
#include "kernels/cuda/plan/cost.h"
#include "kernels/cuda/plan/schedule.h"
#include "normd/kernels/cpu.h"
#include "tests/kernels/families.h"
#include "tests/support/backends.h"
#include "tests/support/random_example.h"

namespace normd::test {
namespace {

using bench::kH100;
constexpr cuda::DeviceInfo kT4{40, 65536, 65536, 1024, 4 << 20, 1, true, false, 320'000'000'000};

internal::Schedule ScheduleOf(const ProblemSpec& spec, const cuda::DeviceInfo& device = kH100,
                              cuda::PlanOptions options = {}) {
  return internal::MakeSchedule(Problem::Create(spec)->form(), device, std::nullopt, options)
      .value_or(internal::Schedule{});
}

template <typename Visit>
void ForEachRandomCase(std::initializer_list<bench::Draw> draws, const Visit& visit) {
  for (const bench::Draw draw : draws) {
    for (const bench::Case& c : bench::RandomCases(Thinned(200), 11, draw)) {
      for (const char* pass : {"forward", "backward"}) {
        SCOPED_TRACE(c.csv + " " + pass);
        visit(*c.Spec(pass));
      }
    }
  }
}

TEST(PlannerTest, LayersOfEveryFormGetTunedPlansThatFitTheDevice) {
  ForEachRandomCase(
      {bench::Draw::kOdd, bench::Draw::kVariants, bench::Draw::kAnything},
      [](const ProblemSpec& spec) {
        for (const cuda::DeviceInfo& device : {kH100, kT4}) {
          const internal::Schedule schedule = ScheduleOf(spec, device);
          SCOPED_TRACE(Describe(schedule));
          ASSERT_TRUE(schedule.tiling);
          const internal::Tiling& t = *schedule.tiling;
          ASSERT_LE(t.grid.shared_bytes, device.shared_bytes_per_block);
          ASSERT_LE(t.grid.threads, internal::kMaxThreads);
          ASSERT_LE(t.tier == cuda::Tier::kCluster ? t.team() : 1, device.max_cluster_blocks);
          ASSERT_LE(t.tier == cuda::Tier::kGrid ? t.grid.blocks : 0,
                    device.multiprocessors * t.grid.resident);
          if (const auto* tile = t.As<internal::TileTiling>()) {
            ASSERT_LE(tile->held, MostHeldSteps(RegisterCacheOf(*tile, t.grid.threads),
                                                spec.pass == Pass::kBackward));
          }
        }
      });
}

TEST(PlannerTest, DenseLayersNeedLittleWorkspace) {
  ForEachRandomCase({bench::Draw::kOdd}, [](const ProblemSpec& spec) {
    const internal::Schedule schedule = ScheduleOf(spec);
    EXPECT_LT(schedule.workspace_bytes, spec.inputs[kX]->Bytes() / 20 + (4 << 20))
        << Describe(schedule);
  });
}

TEST(PlannerTest, AFewVeryWideRowsNeedLittleWorkspaceOnTheCpu) {
  for (const char* pass : {"forward", "backward"}) {
    const auto wide = bench::ParseCase("a,layer,bfloat16,channels_last,16x6553600,,");
    EXPECT_LT(cpu::WorkspaceBytes(*Problem::Create(*wide->Spec(pass))), 1 << 20);
  }
}

TEST(PlannerTest, EveryLaunchHasAVariantWhateverItsAddresses) {
  for (int seed = 0; seed < Thinned(600); ++seed) {
    const Example example = RandomExample(40000 + seed, 20000, true);
    const Problem problem = *Problem::Create(example.spec);
    const auto task = internal::FindTask(problem.form());
    if (!task) continue;
    std::set<std::pair<std::string, uint64_t>> seen;
    internal::ForEachTiling(*task, kH100, [&](const internal::Tiling& t) {
      if (!seen.emplace(KindOfTiling(t), t.features().bits).second) return;
      const auto schedule = internal::MakeSchedule(*task, t, kH100);
      if (!schedule) return;
      for (const internal::Launch& launch : schedule->launches) {
        const auto* walk = std::get_if<internal::WalkLaunch>(&launch);
        if (walk == nullptr) continue;
        const auto table = VariantsOf(walk->tiling, walk->backward);
        const auto misaligned = walk->features | internal::Features{internal::kEdges};
        for (const internal::Features features : {walk->features, misaligned}) {
          EXPECT_NE(FindVariant(table, walk->tiling.types, features), nullptr)
              << Describe(t) << ": " << example.Describe();
        }
      }
    });
  }
}

TEST(PlannerTest, OnlyFloat64TakesTheGeneralPath) {
  for (int seed = 0; seed < Thinned(600); ++seed) {
    const Example example = RandomExample(30000 + seed, 20000, false);
    const Problem problem = *Problem::Create(example.spec);
    const bool float64 = std::ranges::any_of(AllOperands(), [&](Operand operand) {
      return internal::kElementwiseSet.has(operand) && problem.has(operand) &&
             problem.spec(operand).dtype == DType::kFloat64;
    });
    // Given its statistics and asked only for them, a call has nothing to tune.
    if (float64 || problem.elements() == 0 || !problem.form().applies()) continue;
    // Nor has one whose lengths can only switch a sample's single position on or off.
    const internal::Padding& padding = problem.form().padding;
    if (padding.extent * padding.positions_per_step == 1) continue;
    EXPECT_NE(ScheduleOf(example.spec).tier, cuda::Tier::kGeneral) << example.Describe();
  }
}

TEST(PlannerTest, APlanForASharedGpuNeverWaitsForTheWholeChip) {
  cuda::DeviceInfo refusing = kH100;
  refusing.cooperative_launch = false;
  int waiting_by_default = 0;
  ForEachRandomCase({bench::Draw::kUsual}, [&](const ProblemSpec& spec) {
    waiting_by_default += ScheduleOf(spec).tier == cuda::Tier::kGrid ? 1 : 0;
    const internal::Schedule shared = ScheduleOf(spec, kH100, {.shared_gpu = true});
    EXPECT_EQ(Describe(ScheduleOf(spec, refusing)), Describe(shared));
    for (const internal::Launch& launch : shared.launches) {
      const auto* walk = std::get_if<internal::WalkLaunch>(&launch);
      EXPECT_TRUE(walk == nullptr || walk->exchange != internal::Exchange::kGrid);
    }
  });
  EXPECT_GT(waiting_by_default, 0);
}

// Each launch as its kind and the tensors of the shape of x that it moves.
std::vector<std::string> LaunchesOf(const std::string& row, const char* pass, cuda::Tier tier) {
  const Problem problem = *Problem::Create(*bench::ParseCase(row)->Spec(pass));
  std::vector<std::string> names;
  const internal::Schedule schedule = *internal::MakeSchedule(problem.form(), kH100, tier);
  for (const internal::Launch& launch : schedule.launches) {
    if (const auto* repack = std::get_if<internal::RepackLaunch>(&launch))
      names.push_back(absl::StrCat("repack ", Name(repack->operand)));
    if (std::holds_alternative<internal::SumLaunch>(launch)) names.emplace_back("sum");
    if (std::holds_alternative<internal::StepLaunch>(launch)) names.emplace_back("combine");
    const auto* walk = std::get_if<internal::WalkLaunch>(&launch);
    if (walk == nullptr) continue;
    names.emplace_back(WalkName(walk->tiling));
    for (const Operand operand : walk->operands& internal::kElementwiseSet)
      absl::StrAppend(&names.back(), " ", Name(operand));
  }
  return names;
}

TEST(PlannerTest, TheFormsThatModelsUseMoveEachTensorNoMoreThanTheyMust) {
  using cuda::Tier;
  using testing::ElementsAre;
  EXPECT_THAT(
      LaunchesOf("a,batch,float16,channels_last,8x64x28x28,,relu,frozen", "backward", Tier::kSplit),
      ElementsAre("interleaved x dy dx", "sum"));
  EXPECT_THAT(
      LaunchesOf("a,batch,float16,channels_last,8x64x28x28,,,dy_nchw", "backward", Tier::kGrid),
      ElementsAre("repack dy", "interleaved x dy dx"));
  EXPECT_THAT(
      LaunchesOf("a,rms,bfloat16,channels_last,1x4608x8x128,,,qk", "backward", Tier::kBlock),
      ElementsAre("rows x dy dx", "sum"));
  EXPECT_THAT(
      LaunchesOf("a,layer,float16,channels_first,8x96x28x28,,,over_c", "forward", Tier::kBlock),
      ElementsAre("columns x y"));
  EXPECT_THAT(
      LaunchesOf("a,layer,float32,channels_last,64x32768,,,out16", "forward", Tier::kCluster),
      ElementsAre("rows x y"));
  // Under ReLU the second launch reads dresidual, and not the residual again.
  const auto split = LaunchesOf("a,batch,float16,channels_last,8x64x28x28,,relu,residual",
                                "backward", Tier::kSplit);
  EXPECT_EQ(split.front(), "interleaved x dy residual dresidual");
  EXPECT_THAT(split, testing::Contains("interleaved x dy dx dresidual"));
}

TEST(PlannerTest, AnAddendAndLengthsTakeNoPassOfTheirOwn) {
  using cuda::Tier;
  using testing::ElementsAre;
  const char* skip = "a,rms,bfloat16,channels_last,8192x4096,,,+skip";
  EXPECT_THAT(LaunchesOf(skip, "forward", Tier::kBlock),
              ElementsAre(testing::EndsWith(" x y addend sum")));
  EXPECT_THAT(LaunchesOf(skip, "backward", Tier::kBlock), ElementsAre("rows x dy dx dsum", "sum"));
  EXPECT_THAT(LaunchesOf("a,group,float16,channels_last,2x320x64x64,32,,+embedding", "backward",
                         Tier::kGrid),
              ElementsAre("interleaved x dy dx addend daddend", "sum"));
  EXPECT_THAT(
      LaunchesOf("a,batch,float16,channels_first,32x512x375,,,+conv_bias", "forward", Tier::kBlock),
      ElementsAre("runs x y addend"));
  EXPECT_THAT(
      LaunchesOf("a,batch,float16,channels_last,32x512x375,,,+lengths", "forward", Tier::kGrid),
      ElementsAre("interleaved x y"));
  EXPECT_THAT(
      LaunchesOf("a,group,float16,channels_first,8x512x375,32,,+lengths", "forward", Tier::kBlock),
      ElementsAre("runs x y"));
}

TEST(PlannerTest, EachHalfOfAShardedPassReadsItsTensorsOnce) {
  using cuda::Tier;
  using testing::ElementsAre;
  const char* row = "a,group,float16,channels_last,2x320x64x64,32,silu,";
  EXPECT_THAT(LaunchesOf(row, "moments", Tier::kGrid), ElementsAre("interleaved x"));
  EXPECT_THAT(LaunchesOf(row, "sums", Tier::kCluster), ElementsAre("interleaved x dy"));
  EXPECT_THAT(LaunchesOf(row, "given_backward", Tier::kSplit),
              ElementsAre("interleaved x dy dx", "sum"));
}

// Repacking x as well would allow the slab kernel, which saves far less than a copy costs.
TEST(PlannerTest, NothingIsRepackedJustToReachTheSlabKernel) {
  ProblemSpec spec =
      *bench::ParseCase("a,group,bfloat16,channels_first,26x1024x10x8x8,32,silu,")->Spec("forward");
  spec.output_strides = {1, 2090, 209, 26, 2140160};
  cuda::DeviceInfo h200 = kH100;
  h200.memory_bytes_per_second = 4'800'000'000'000;
  EXPECT_THAT(ScheduleOf(spec, h200).copies,
              testing::ElementsAre(testing::Field(&internal::Copy::operand, kY)));
}

TEST(PlannerTest, RepackingKeepsToItsLimit) {
  const Problem problem = *Problem::Create(
      *bench::ParseCase("a,batch,float16,channels_last,8x64x28x28,,,dy_nchw")->Spec("backward"));
  const int64_t bytes = problem.spec(kDy).Bytes();
  const auto tier = [](const Problem& one) {
    return internal::MakeSchedule(one.form(), kH100, std::nullopt)->tier;
  };
  EXPECT_NE(tier(problem.WithRepackLimit(bytes)), cuda::Tier::kGeneral);
  EXPECT_EQ(tier(problem.WithRepackLimit(bytes - 1)), cuda::Tier::kGeneral);
  EXPECT_GT(cpu::WorkspaceBytes(problem), bytes);
  EXPECT_LT(cpu::WorkspaceBytes(problem.WithRepackLimit(bytes - 1)), bytes / 10);

  // A few bytes that broadcast to a huge tensor must not become that tensor.
  ProblemSpec broadcast{.outputs = {kSavedMeanOut}};
  broadcast.inputs[kX] = {DType::kFloat32, {1 << 14, 2, 1 << 14}, {0, 1, 0}};
  EXPECT_LT(cpu::WorkspaceBytes(*Problem::Create(broadcast)), 64 << 20);
  EXPECT_LT(ScheduleOf(broadcast).workspace_bytes, 64 << 20);
}

// The sweep holds times from an H100. The cost weights were fitted to other shapes on an H200.
TEST(PlannerTest, TheChosenPlanIsNearTheFastestThatWasTimed) {
  // The tests run from the root of the checkout, or of a bundle.
  const auto problems = bench::ReadSweep("bench/kernels/h100_sweep.csv");
  ASSERT_OK(problems.status());
  double logs = 0;
  for (const bench::SweptProblem& swept : *problems) {
    const internal::Task task = *internal::FindTask(swept.problem.form());
    std::map<double, double> time_by_cost;
    double best = INFINITY;
    internal::ForEachTiling(task, kH100, [&](const internal::Tiling& t) {
      const auto timed = swept.microseconds.find(Describe(t));
      if (timed == swept.microseconds.end()) return;
      time_by_cost.emplace(internal::Cost(task, t, kH100), timed->second);
      best = std::min(best, timed->second);
    });
    ASSERT_GE(2 * time_by_cost.size(), swept.microseconds.size())
        << swept.label << " has other tilings now, so the sweep must be run again";
    EXPECT_LT(time_by_cost.begin()->second / best, 1.5) << swept.label;
    logs += std::log(time_by_cost.begin()->second / best);
  }
  ASSERT_GE(problems->size(), 80);
  EXPECT_LT(std::exp(logs / static_cast<double>(problems->size())), 1.04);
}

TEST(PlannerTest, OneMemoryLayoutHasOnePlanHoweverItIsDescribed) {
  const auto plan = [](Descriptor norm, const TensorSpec& x, const Dims& scale) {
    ProblemSpec spec{.norm = std::move(norm)};
    spec.inputs[kX] = x;
    spec.inputs[kScale] = {DType::kFloat32, scale};
    if (x.dtype == DType::kInt8) spec.norm.output_quant_scale = 1;
    return Describe(ScheduleOf(spec));
  };
  const std::string last =
      plan({.kind = Kind::kGroup, .layout = Layout::kChannelsLast, .groups = 8},
           {DType::kFloat16, {4, 32, 32, 64}}, {64});
  EXPECT_THAT(last, testing::ContainsRegex("interleaved|slab"));
  EXPECT_EQ(plan({.kind = Kind::kGroup, .groups = 8},
                 {DType::kFloat16, {4, 64, 32, 32}, {65536, 1, 2048, 64}}, {64}),
            last);
  EXPECT_EQ(
      plan({.kind = Kind::kLayer, .axes = {1, 2, 4}}, {DType::kFloat16, {4, 32, 32, 8, 8}}, {8, 8}),
      last);
  // TensorRT's blocked format.
  EXPECT_THAT(plan({.kind = Kind::kLayer, .axes = {2, 3, 4}},
                   {DType::kInt8, {2, 4, 16, 16, 16, 32}, {}, 1}, {4, 1, 1, 1, 32}),
              testing::HasSubstr("interleaved"));
  EXPECT_EQ(plan({}, {DType::kFloat64, {4, 64, 32, 32}}, {64}), "general");
  EXPECT_EQ(plan({}, {DType::kFloat16, {4, 64, 4}}, {64}), "small");
}

TEST(PlannerTest, ATinyProblemThatIsLaunchedAloneGetsATunedKernel) {
  const ProblemSpec spec = bench::ParseCase("a,rms,bfloat16,channels_last,1x4096,,")->forward;
  EXPECT_EQ(ScheduleOf(spec).tier, cuda::Tier::kSmall);
  EXPECT_EQ(ScheduleOf(spec, kH100, {.launched_alone = true}).tier, cuda::Tier::kBlock);
}

}  // namespace
}  // namespace normd::test
