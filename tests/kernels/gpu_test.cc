// What only the GPU has: tilings, shared launches, graphs and streams.

#include "tests/support/gpu.h"

#include <deque>
#include <set>
#include <thread>

#include "kernels/c/device_guard.h"
#include "tests/kernels/families.h"
#include "tests/support/backends.h"
#include "tests/support/random_example.h"
#include "tests/support/silu_error.h"

namespace normd::test {
namespace {

using cuda::Plan;
using cuda::Tier;

class GpuTest : public testing::Test {
 protected:
  void SetUp() override { REQUIRE_GPU(); }
};

// An example that is ready to launch.
struct Loaded {
  explicit Loaded(Example from, std::optional<Tier> tier = std::nullopt)
      : example(std::move(from)),
        problem(*Problem::Create(example.spec)),
        plan(*Plan::Create(problem, *Gpu(), tier)),
        device(example, problem),
        workspace(Allocate(plan.workspace_bytes())) {}

  absl::Status Launch(cudaStream_t stream) const {
    return plan.Launch(device.buffers(), workspace.get(), stream);
  }

  Example example;
  Problem problem;
  Plan plan;
  DeviceExample device;
  DeviceMemory workspace;
};

std::vector<internal::Tiling> ShuffledTilings(const internal::Task& task,
                                              const cuda::DeviceInfo& device,
                                              std::mt19937& random) {
  std::vector<internal::Tiling> tilings;
  internal::ForEachTiling(task, device,
                          [&](const internal::Tiling& tiling) { tilings.push_back(tiling); });
  std::shuffle(tilings.begin(), tilings.end(), random);
  return tilings;
}

// Tilings with the same traits run the same code.
std::string TraitsOf(const internal::Tiling& t) {
  std::string traits = KindOfTiling(t);
  if (const auto* tile = t.As<internal::TileTiling>())
    absl::StrAppend(&traits, tile->slots < tile->steps, tile->parts > 1,
                    tile->interleaved.fold > 1);
  if (const auto* rows = t.As<internal::RowsTiling>())
    absl::StrAppend(&traits, rows->stages < rows->steps, rows->rereads);
  if (const auto* direct = t.As<internal::DirectTiling>())
    absl::StrAppend(&traits, direct->packets_per_thread);
  if (const auto* columns = t.As<internal::ColumnsTiling>())
    absl::StrAppend(&traits, columns->rounds > 1, columns->steps > 1);
  return traits;
}

absl::StatusOr<Tensors> RunSchedule(const internal::Schedule& schedule,
                                    const DeviceExample& loaded) {
  const DeviceMemory workspace = Allocate(schedule.workspace_bytes);
  NORMD_RETURN_IF_ERROR(internal::Enqueue(schedule, loaded.buffers(), workspace.get(), nullptr));
  return loaded.TakeOutputs();
}

// The planner's choice depends on sizes that tests cannot afford, so this runs the tilings that it
// passes over. With little shared memory, small problems also wrap their rings.
TEST_F(GpuTest, EveryKindOfTilingMeetsTheBoundAndKeepsItsBitsWhenMisaligned) {
  std::set<std::string> seen;
  std::mt19937 random(1);
  const std::vector<Example> examples = ExamplesOfEachFamily();
  const int fixed = std::ssize(examples);
  for (int i = 0; i < fixed + Thinned(500); ++i) {
    const Example example =
        i < fixed ? examples[i] : RandomExample(10000 + i, i % 5 == 0 ? 400000 : 40000, true);
    const Problem problem = *Problem::Create(example.spec);
    const auto task = internal::FindTask(problem.form());
    if (!task) continue;
    cuda::DeviceInfo device = *Gpu();
    if (i < fixed || i % 2 == 0) device.multiprocessors = 6;
    if (i >= fixed && i % 2 == 0) device.shared_bytes_per_block = 40 << 10;
    const reference::Result expected = example.Expected();
    const DeviceExample loaded(example, problem);
    const DeviceExample shifted(example, problem, 1);
    std::set<std::string> tried;
    for (const internal::Tiling& t : ShuffledTilings(*task, device, random)) {
      if (!tried.insert(TraitsOf(t)).second) continue;
      const auto schedule = internal::MakeSchedule(*task, t, device);
      if (!schedule) continue;
      SCOPED_TRACE(absl::StrCat(i, " ", internal::Describe(*schedule), ": ", example.Describe()));
      const auto outputs = RunSchedule(*schedule, loaded);
      ASSERT_OK(outputs.status());
      ASSERT_OK(Check(expected, *outputs));
      if (i < fixed || i % 4 == 0) {
        ASSERT_OK(CheckSameBits(*outputs, *RunSchedule(*schedule, shifted)));
      }
      seen.insert(absl::StrCat(task->backward ? "backward " : "forward ", KindOfTiling(t)));
    }
  }
  EXPECT_THAT(seen, testing::UnorderedElementsAreArray(KindsOfTiling(*Gpu())));
}

TEST_F(GpuTest, NoTilingLosesTheVarianceToAnOutlierAtTheStartOfAStatistic) {
  cuda::DeviceInfo device = *Gpu();
  device.multiprocessors = 8;
  std::mt19937 random(3);
  for (const int64_t width : {4096, 16383, 32768}) {
    Example example = MakeExample(Kind::kLayer, Layout::kChannelsFirst, DType::kFloat32, {2, width},
                                  Noise(2, 100));
    for (const int64_t start : {int64_t{0}, width}) example.inputs[kX].Set(start, 1e7);
    const Problem problem = *Problem::Create(example.spec);
    const internal::Task task = *internal::FindTask(problem.form());
    const DeviceExample loaded(example, problem);
    const double expected = example.Expected().outputs.at(kSavedInvVarianceOut).array.values[0];
    std::set<std::string> tried;
    for (const internal::Tiling& t : ShuffledTilings(task, device, random)) {
      if (!tried.insert(TraitsOf(t)).second) continue;
      const auto outputs = RunSchedule(*internal::MakeSchedule(task, t, device), loaded);
      ASSERT_OK(outputs.status());
      // Half of the bound is left for the steps that follow.
      EXPECT_THAT(outputs->at(kSavedInvVarianceOut).Values().values,
                  testing::Each(testing::DoubleNear(expected, 5e-6 * expected)))
          << Describe(t);
    }
  }
}

// y's S is at least |z|, and the statistics have the other half of the bound.
TEST_F(GpuTest, TheQuickSiluTakesUnderHalfOfTheBoundForEveryInput) {
  const float error = LargestSiluError(Thinned(2) == 2 ? 1 : 1001);
  RecordProperty("error", absl::StrCat(error));
  EXPECT_GT(error, 0);
  EXPECT_LT(error, 5e-6);
}

// At a misaligned address the same plan runs with nothing held.
TEST_F(GpuTest, PacketsHeldInRegistersChangeNoBit) {
  constexpr DType kTypes[] = {DType::kFloat16, DType::kFloat32, DType::kBFloat16};
  cuda::DeviceInfo device = *Gpu();
  device.multiprocessors = 4;
  std::set<std::tuple<internal::TileWalk, internal::RegisterCache, bool, DType>> seen;
  std::mt19937 random(2);
  for (int seed = 0; seed < std::max(Thinned(24), 4); ++seed) {
    Example example =
        MakeExample(Kind::kGroup, seed % 2 == 0 ? Layout::kChannelsLast : Layout::kChannelsFirst,
                    kTypes[seed / 4 % 3], {1, 32, seed < 12 ? 211 : 123, 88}, Noise(seed), 2);
    example.Affine({32});
    if (seed % 5 == 0) {
      example.spec.norm.activation = seed % 3 == 0 ? Activation::kSilu : Activation::kRelu;
      example.Set(kResidual, example.inputs.at(kX).spec, Noise(seed + 200));
    }
    if (seed % 3 == 1) {
      const DType dtype = example.inputs.at(kX).spec.dtype;
      example.Set(kAddend, {dtype, seed % 2 == 0 ? Dims{1, 1, 1, 32} : Dims{1, 32, 1, 1}},
                  Noise(seed + 300));
    }
    if (seed % 4 >= 2) example.Backward(seed + 100);
    const Problem problem = *Problem::Create(example.spec);
    const auto task = internal::FindTask(problem.form());
    ASSERT_TRUE(task);
    const reference::Result expected = example.Expected();
    const DeviceExample aligned(example, problem);
    const DeviceExample shifted(example, problem, 1);
    std::set<std::tuple<Tier, internal::RegisterCache, bool>> tried;
    for (const internal::Tiling& t : ShuffledTilings(*task, device, random)) {
      const auto* tile = t.As<internal::TileTiling>();
      if (tile == nullptr || tile->held == 0) continue;
      const internal::RegisterCache cache = RegisterCacheOf(*tile, t.grid.threads);
      if (!tried.emplace(t.tier, cache, tile->slots + tile->held < tile->steps).second) continue;
      const auto schedule = internal::MakeSchedule(*task, t, device);
      ASSERT_TRUE(schedule);
      SCOPED_TRACE(absl::StrCat(internal::Describe(*schedule), ": ", example.Describe()));
      const auto outputs = RunSchedule(*schedule, aligned);
      ASSERT_OK(outputs.status());
      ASSERT_OK(Check(expected, *outputs));
      ASSERT_OK(CheckSameBits(*outputs, *RunSchedule(*schedule, shifted)));
      seen.emplace(tile->walk, cache, task->backward, problem.spec(kX).dtype);
    }
  }
  // Every kernel that holds packets, on a device with the shared memory for them all.
  if (Thinned(10) == 10 && device.shared_bytes_per_block >= 160 << 10) {
    EXPECT_EQ(seen.size(), 24);
  }
}

TEST_F(GpuTest, ATableGivesTheBitsOfLoneLaunches) {
  std::deque<Loaded> all;
  const int count = Thinned(200);
  std::vector<char> table(count * Plan::table_entry_bytes());
  for (int i = 0; i < count; ++i) {
    const Loaded& one = all.emplace_back(RandomExample(20000 + i, 1500, false), Tier::kSmall);
    ASSERT_OK(one.plan.WriteTableEntry(one.device.buffers(), one.workspace.get(),
                                       &table[i * Plan::table_entry_bytes()]));
  }
  const DeviceMemory device_table = Allocate(table.size());
  Must(cudaMemcpy(device_table.get(), table.data(), table.size(), cudaMemcpyDefault));
  ASSERT_OK(Plan::LaunchTable(device_table.get(), count, nullptr));
  for (const Loaded& one : all) {
    const Tensors together = *one.device.TakeOutputs();
    ASSERT_OK(one.Launch(nullptr));
    EXPECT_OK(CheckSameBits(together, *one.device.TakeOutputs())) << one.example.Describe();
  }
}

Example MediumBatchNorm(int seed) {
  Example example =
      MakeExample(Kind::kBatch, seed % 2 == 0 ? Layout::kChannelsLast : Layout::kChannelsFirst,
                  DType::kFloat16, {16, 24, 40, 40}, Noise(seed));
  example.Affine({24});
  if (seed % 4 >= 2) example.Backward(seed + 100);
  return example;
}

TEST_F(GpuTest, EveryTierCanBeCapturedInAGraph) {
  cudaStream_t stream = nullptr;
  Must(cudaStreamCreate(&stream));
  for (const Tier tier :
       {Tier::kBlock, Tier::kCluster, Tier::kGrid, Tier::kSplit, Tier::kGeneral}) {
    if (tier == Tier::kCluster && Gpu()->max_cluster_blocks == 1) continue;
    SCOPED_TRACE(Name(tier));
    const Loaded one(MediumBatchNorm(3), tier);
    cudaGraph_t graph = nullptr;
    Must(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    EXPECT_OK(one.Launch(stream));
    Must(cudaStreamEndCapture(stream, &graph));
    cudaGraphExec_t replay = nullptr;
    Must(cudaGraphInstantiate(&replay, graph));
    const reference::Result expected = one.example.Expected();
    for (int i = 0; i < 2; ++i) {
      Must(cudaGraphLaunch(replay, stream));
      EXPECT_OK(Check(expected, *one.device.TakeOutputs()));
    }
    Must(cudaGraphExecDestroy(replay));
    Must(cudaGraphDestroy(graph));
  }
  Must(cudaStreamDestroy(stream));
}

TEST_F(GpuTest, AGreenContextsStreamRunsPlansThatWereMadeForTheWholeDevice) {
  CUdevResource all{}, part{};
  unsigned parts = 1;
  CUdevResourceDesc description = nullptr;
  CUgreenCtx context = nullptr;
  CUstream stream = nullptr;
  ASSERT_EQ(NORMD_DRIVER(cuDeviceGetDevResource, 12040)(0, &all, CU_DEV_RESOURCE_TYPE_SM), 0);
  ASSERT_EQ(NORMD_DRIVER(cuDevSmResourceSplitByCount, 12040)(&part, &parts, &all, nullptr, 0, 8),
            0);
  ASSERT_EQ(NORMD_DRIVER(cuDevResourceGenerateDesc, 12040)(&description, &part, 1), 0);
  ASSERT_EQ(
      NORMD_DRIVER(cuGreenCtxCreate, 12040)(&context, description, 0, CU_GREEN_CTX_DEFAULT_STREAM),
      0);
  ASSERT_EQ(
      NORMD_DRIVER(cuGreenCtxStreamCreate, 12050)(&stream, context, CU_STREAM_NON_BLOCKING, 0), 0);
  EXPECT_EQ(internal::GreenContextSize(stream), part.sm.smCount);
  EXPECT_EQ(internal::GreenContextSize(nullptr), std::nullopt);
  for (int seed = 0; seed < 8; ++seed) {
    const Tier tier = seed < 4 || Gpu()->max_cluster_blocks == 1 ? Tier::kGrid : Tier::kCluster;
    const Loaded one(MediumBatchNorm(seed), tier);
    Must(cudaDeviceSynchronize());
    ASSERT_OK(one.Launch(stream));
    Must(cudaStreamSynchronize(stream));
    EXPECT_OK(Check(one.example.Expected(), *one.device.TakeOutputs()));
  }
  Must(cudaStreamDestroy(stream));
  EXPECT_EQ(NORMD_DRIVER(cuGreenCtxDestroy, 12040)(context), 0);
}

TEST_F(GpuTest, ANewThreadIsLeftWithNoContext) {
  std::thread([] {
    const auto current = [] {
      CUcontext context = nullptr;
      NORMD_DRIVER(cuCtxGetCurrent, 12000)(&context);
      return context;
    };
    for (int i = 0; i < 2; ++i) {
      EXPECT_OK(internal::OnDevice(0, [&] {
        EXPECT_NE(current(), nullptr);
        return absl::OkStatus();
      }));
      EXPECT_EQ(current(), nullptr);
    }
  }).join();
}

TEST_F(GpuTest, EightStreamsRunGridTiersAtOnce) {
  std::deque<Loaded> all;
  std::vector<Tensors> alone;
  std::array<cudaStream_t, 8> streams{};
  for (cudaStream_t& stream : streams) {
    Must(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    const Loaded& one =
        all.emplace_back(MediumBatchNorm(static_cast<int>(all.size())), Tier::kGrid);
    ASSERT_OK(one.Launch(nullptr));
    alone.push_back(*one.device.TakeOutputs());
  }
  for (int round = 0; round < Thinned(50); ++round) {
    for (size_t i = 0; i < streams.size(); ++i) ASSERT_OK(all[i].Launch(streams[i]));
  }
  for (size_t i = 0; i < streams.size(); ++i) {
    EXPECT_OK(CheckSameBits(alone[i], *all[i].device.TakeOutputs()));
    EXPECT_OK(Check(all[i].example.Expected(), alone[i]));
    Must(cudaStreamDestroy(streams[i]));
  }
}

}  // namespace
}  // namespace normd::test
