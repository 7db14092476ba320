// The planner is a pure function, so this needs no GPU.

#include "kernels/cuda/plan/schedule.h"
#include "tests/bench/cases.h"
#include "tests/support/backends.h"

namespace normd::test {
namespace {

constexpr cuda::DeviceInfo kH100{132, 233472, 232448, 2048, 50 << 20, 16, true, true};
constexpr cuda::DeviceInfo kT4{40, 65536, 65536, 1024, 4 << 20, 1, true, false};

internal::Schedule ScheduleOf(const ProblemSpec& spec, const cuda::DeviceInfo& device = kH100) {
  return internal::MakeSchedule(Problem::Create(spec)->form(), device, std::nullopt)
      .value_or(internal::Schedule{});
}

TEST(PlannerTest, DenseShapesGetTunedPlansThatFitTheDevice) {
  for (const bench::Case& c : bench::RandomCases(300, 11)) {
    for (const char* pass : {"forward", "backward"}) {
      for (const cuda::DeviceInfo& device : {kH100, kT4}) {
        const ProblemSpec spec = *c.Spec(pass);
        const internal::Schedule schedule = ScheduleOf(spec, device);
        SCOPED_TRACE(c.ToCsv() + " " + pass + " " + Describe(schedule));
        ASSERT_TRUE(schedule.tiling);
        const internal::Tiling& t = *schedule.tiling;
        ASSERT_LE(t.grid.shared_bytes, device.shared_bytes_per_block);
        ASSERT_LE(t.tier == cuda::Tier::kCluster ? t.team() : 1, device.max_cluster_blocks);
        ASSERT_LE(t.tier == cuda::Tier::kGrid ? t.grid.blocks : 0,
                  device.multiprocessors * t.grid.resident);
        if (const auto* tile = t.As<internal::TileTiling>()) {
          ASSERT_LE(tile->held,
                    MostHeldSteps(HoldOf(*tile, t.grid.threads), spec.pass == Pass::kBackward));
        }
        const size_t allowed = Problem::Create(spec)->spec(kX).Bytes() / 20 + (4 << 20);
        ASSERT_LT(device.multiprocessors == kH100.multiprocessors ? schedule.workspace_bytes : 0,
                  allowed);
      }
    }
  }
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
  EXPECT_THAT(last, testing::HasSubstr("interleaved"));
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

}  // namespace
}  // namespace normd::test
