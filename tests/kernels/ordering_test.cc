// How normd's launches get along with other work on the GPU.

#include <set>

#include "tests/kernels/families.h"
#include "tests/support/gpu.h"
#include "tests/support/other_work.h"

namespace normd::test {
namespace {

class OrderingTest : public testing::Test {
 protected:
  void SetUp() override {
    REQUIRE_GPU();
    Must(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
  }
  void TearDown() override {
    if (stream_ != nullptr) Must(cudaStreamDestroy(stream_));
  }

  // Before each launch in turn, all memory is spoiled, and a slow kernel that lets its successor
  // start at once puts it back. A launch that reads or writes too early then changes the outputs.
  void ExpectEachLaunchToWait(const Example& example, const Problem& problem,
                              const internal::Schedule& schedule) {
    SCOPED_TRACE(absl::StrCat(internal::Describe(schedule), ": ", example.Describe()));
    std::map<Operand, size_t> offsets;
    size_t bytes = (schedule.workspace_bytes + 255) / 256 * 256;
    for (const Operand operand : AllOperands()) {
      if (problem.has(operand))
        offsets[operand] =
            std::exchange(bytes, bytes + (problem.spec(operand).Bytes() + 255) / 256 * 256);
    }
    std::string start(bytes, '\xff');
    const DeviceMemory memory = Allocate(bytes);
    const DeviceMemory saved = Allocate(bytes);
    Buffers buffers;
    for (const auto& [operand, offset] : offsets) {
      buffers.Set(operand, memory.get() + offset);
      if (IsInput(operand))
        example.inputs.at(operand).bytes.copy(&start[offset], std::string::npos);
    }
    const reference::Result expected = example.Expected();
    const auto& all = schedule.launches;
    for (auto late = all.begin(); late != all.end(); ++late) {
      // These run beside the launch before them by design, and follow that launch's wait.
      const auto* repack = std::get_if<internal::RepackLaunch>(&*late);
      if (std::holds_alternative<internal::ColumnSumLaunch>(*late) ||
          (repack != nullptr && repack->runs_beside)) {
        continue;
      }
      internal::Schedule part = schedule;
      Must(cudaMemcpy(memory.get(), start.data(), bytes, cudaMemcpyDefault));
      Must(cudaDeviceSynchronize());
      part.launches.assign(all.begin(), late);
      ASSERT_OK(internal::Enqueue(part, buffers, memory.get(), stream_));
      Must(cudaMemcpyAsync(saved.get(), memory.get(), bytes, cudaMemcpyDefault, stream_));
      Must(cudaMemsetAsync(memory.get(), 0xff, bytes, stream_));
      CopyLate(saved.get(), memory.get(), bytes, stream_);
      part.launches.assign(late, all.end());
      ASSERT_OK(internal::Enqueue(part, buffers, memory.get(), stream_));
      Must(cudaStreamSynchronize(stream_));
      Tensors outputs;
      for (const auto& [operand, offset] : offsets) {
        if (IsInput(operand)) continue;
        std::string& data =
            (outputs[operand] = HostTensor::Make(problem.spec(operand), Noise(0))).bytes;
        Must(cudaMemcpy(data.data(), buffers[operand], data.size(), cudaMemcpyDefault));
      }
      EXPECT_OK(Check(expected, outputs)) << "launch " << late - all.begin();
    }
  }

  cudaStream_t stream_ = nullptr;
};

TEST_F(OrderingTest, NoKernelOfAnyFamilyStartsBeforeTheOneAheadHasFinished) {
  // A small grid leaves room on the chip for a kernel to start early.
  cuda::DeviceInfo device = *Gpu();
  device.multiprocessors = 6;
  std::set<std::string> seen;
  std::set<size_t> launches;
  for (const Example& example : ExamplesOfEachFamily()) {
    const Problem problem = *Problem::Create(example.spec);
    const internal::Task task = *internal::FindTask(problem.form());
    std::set<std::string> tried;
    internal::ForEachTiling(task, device, [&](const internal::Tiling& t) {
      const internal::Schedule schedule = *internal::MakeSchedule(task, t, device);
      if (!tried.insert(absl::StrCat(KindOfTiling(t), schedule.launches.back().index())).second)
        return;
      ExpectEachLaunchToWait(example, problem, schedule);
      seen.insert(absl::StrCat(task.backward ? "backward " : "forward ", KindOfTiling(t)));
      for (const internal::Launch& launch : schedule.launches) launches.insert(launch.index());
    });
  }
  EXPECT_THAT(seen, testing::UnorderedElementsAreArray(KindsOfTiling(device)));

  Example scattered =
      MakeExample(Kind::kGroup, Layout::kChannelsFirst, DType::kFloat32, {2, 8, 700}, Noise(1), 2);
  scattered.Backward({DType::kFloat32, {2, 8, 700}, {5600, 1, 8}}, Noise(2)).spec.output_strides = {
      6000, 750, 1};
  scattered.Set(kX, {DType::kFloat32, {2, 8, 700}, {5608, 701, 1}}, Noise(1));
  const Problem problem = *Problem::Create(scattered.spec);
  for (const auto tier : {cuda::Tier::kBlock, cuda::Tier::kGeneral, cuda::Tier::kSmall}) {
    const internal::Schedule schedule = *internal::MakeSchedule(problem.form(), device, tier);
    ExpectEachLaunchToWait(scattered, problem, schedule);
    for (const internal::Launch& launch : schedule.launches) launches.insert(launch.index());
  }
  EXPECT_EQ(launches.size(), std::variant_size_v<internal::Launch>);
}

TEST_F(OrderingTest, APlanForASharedGpuEndsWhileAnotherKernelHoldsPartOfIt) {
  const Example example =
      MakeExample(Kind::kBatch, Layout::kChannelsLast, DType::kFloat16, {32, 64, 56, 56}, Noise(1));
  const Problem problem = *Problem::Create(example.spec);
  const cuda::Plan plan = *cuda::Plan::Create(problem, *Gpu(), std::nullopt, {.shared_gpu = true});
  const DeviceExample loaded(example, problem);
  const DeviceMemory workspace = Allocate(plan.workspace_bytes());
  Must(cudaDeviceSynchronize());
  {
    // The other kernel goes on until it is told to stop, or for far longer than the plan needs.
    const Occupier other(Gpu()->multiprocessors / 8, std::chrono::seconds(20));
    ASSERT_OK(plan.Launch(loaded.buffers(), workspace.get(), stream_));
    Must(cudaStreamSynchronize(stream_));
    EXPECT_TRUE(other.running());
  }
  EXPECT_OK(Check(example.Expected(), *loaded.TakeOutputs()));
}

}  // namespace
}  // namespace normd::test
