// Hard inputs that are too large for the reference's arrays. Their right values
// are worked out here instead.

#include <unistd.h>

#include <cmath>
#include <cstring>

#include "normd/kernels/cpu.h"
#include "normd/kernels/elements.h"
#include "tests/support/backends.h"

#ifdef NORMD_CUDA_ENABLED
#include "tests/support/gpu.h"
#endif

namespace normd::test {
namespace {

class LargeTest : public BackendTest {
 protected:
  void SetUp() override {
    BackendTest::SetUp();
    if (Thinned(10) < 10) GTEST_SKIP() << "thinned";
    if (sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) < int64_t{15} << 30)
      GTEST_SKIP() << "needs 15 GiB of memory";
  }

  // Checks the statistics of a group norm, and y here and there.
  static void VerifyGroups(Layout layout, DType dtype, const Dims& shape, int64_t groups,
                           const Filler& fill) {
    const Example example = MakeExample(Kind::kGroup, layout, dtype, shape, fill, groups);
    const HostTensor& x = example.inputs.at(kX);
    const int64_t elements = x.spec.Elements();
    const int64_t count = elements / shape[0] / groups;
    const int64_t stretch = layout == Layout::kChannelsFirst ? count : shape[1] / groups;
    const auto statistic = [&](int64_t i) {
      return i / (count * groups) * groups + i / stretch % groups;
    };
    std::vector<double> mean(shape[0] * groups), squares(mean.size());
    for (int64_t start = 0; start < elements; start += stretch) {
      const int64_t s = statistic(start);
      for (int64_t i = start; i < start + stretch; ++i) {
        const double value = LoadElement(x.bytes.data(), dtype, i);
        mean[s] += value;
        squares[s] += value * value;
      }
    }
    for (const Tensors& outputs : RunAll(example)) {
      for (int64_t i = elements - 1; i >= 0; i -= 10007) {
        const int64_t s = statistic(i);
        const double center = mean[s] / static_cast<double>(count);
        const double inv =
            1 / std::sqrt(squares[s] / static_cast<double>(count) - center * center + 1e-5);
        const double y = (x.Get(i) - center) * inv;
        ASSERT_NEAR(outputs.at(kSavedMeanOut).Get(s), center, 1e-5 / inv);
        ASSERT_NEAR(outputs.at(kSavedInvVarianceOut).Get(s), inv, 1e-5 * inv);
        ASSERT_NEAR(outputs.at(kY).Get(i), y, reference::Ulp(dtype, y) + 2e-5);
      }
    }
  }

  // Runs the planner's choice on host buffers, without the copies that Run makes.
  static void RunOnHostBuffers(const Problem& problem, char* x, char* y) {
    Buffers buffers;
    if (!GetParam()) {
      std::vector<char> workspace(cpu::WorkspaceBytes(problem));
      ASSERT_OK(cpu::Run(problem, buffers.Set(kX, x).Set(kY, y), workspace.data(), 4));
      return;
    }
#ifdef NORMD_CUDA_ENABLED
    const int64_t bytes = problem.spec(kX).Bytes();
    const cuda::Plan plan = *cuda::Plan::Create(problem, *Gpu());
    const DeviceMemory in = Allocate(bytes), out = Allocate(bytes),
                       workspace = Allocate(plan.workspace_bytes());
    Must(cudaMemcpy(in.get(), x, bytes, cudaMemcpyDefault));
    ASSERT_OK(plan.Launch(buffers.Set(kX, in.get()).Set(kY, out.get()), workspace.get(), nullptr));
    Must(cudaMemcpy(y, out.get(), bytes, cudaMemcpyDefault));
#endif
  }
};
INSTANTIATE_TEST_SUITE_P(, LargeTest, testing::Bool(), BackendName);

TEST_P(LargeTest, LongSumsDoNotDrift) {
  for (const Layout layout : kLayouts)
    VerifyGroups(layout, DType::kFloat32, {1, 32, 256, 256, 72}, 4, Uniform(1, 0, 1));
}

TEST_P(LargeTest, NoLaunchSizeRoundsToZero) {
  for (const Layout layout : kLayouts)
    VerifyGroups(layout, DType::kFloat16, {512, 640, 16, 16}, 32, Noise(2));
}

// Group g holds g + 1 and g - 1 in turn, so y is +-1 only with the right statistics.
TEST_P(LargeTest, OffsetsPassThirtyTwoBits) {
  constexpr int64_t kChannels = 128;
  constexpr int64_t kPixels = int64_t{16128} * 1200;
  std::vector<uint16_t> x(kChannels * kPixels), y(x.size());
  for (const Layout layout : kLayouts) {
    const bool last = layout == Layout::kChannelsLast;
    const int64_t stretch = last ? kChannels * kPixels : 4 * kPixels;
    for (int64_t start = 0; start < std::ssize(x); start += stretch) {
      for (int64_t i = 0; i < kChannels; ++i) {
        const int64_t group = last ? i / 4 : start / stretch;
        x[start + i] = FloatToBFloat16(static_cast<float>(group + (i % 2 == 0 ? 1 : -1)));
      }
      for (int64_t done = kChannels; done < stretch; done *= 2) {
        std::copy_n(&x[start], std::min(done, stretch - done), &x[start + done]);
      }
    }
    ProblemSpec spec{.norm = {.kind = Kind::kGroup, .layout = layout, .groups = 32},
                     .outputs = {kY}};
    spec.inputs[kX] = {DType::kBFloat16,
                       last ? Dims{1, 16128, 1200, kChannels} : Dims{1, kChannels, 16128, 1200}};
    RunOnHostBuffers(*Problem::Create(spec), reinterpret_cast<char*>(x.data()),
                     reinterpret_cast<char*>(y.data()));
    for (int64_t i = std::ssize(y) - 1; i >= 0; i -= 100003) {
      ASSERT_EQ(BFloat16ToFloat(std::exchange(y[i], 0)), i % 2 == 0 ? 1 : -1) << i;
    }
  }
}

}  // namespace
}  // namespace normd::test
