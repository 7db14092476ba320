// Runs examples on each back end and tier, for GoogleTest.

#ifndef TESTS_SUPPORT_BACKENDS_H_
#define TESTS_SUPPORT_BACKENDS_H_

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "normd/kernels/device_info.h"
#include "tests/support/example.h"

#define EXPECT_OK(status) EXPECT_EQ((status), absl::OkStatus())
#define ASSERT_OK(status) ASSERT_EQ((status), absl::OkStatus())

// Skips the test without a GPU, or fails it under NORMD_REQUIRE_GPU=1.
#define REQUIRE_GPU()                                                            \
  if (const absl::Status gpu = ::normd::test::GpuStatus(); !gpu.ok()) {          \
    ASSERT_FALSE(::normd::test::GpuIsRequired()) << "no GPU: " << gpu.message(); \
    GTEST_SKIP() << "no GPU: " << gpu.message();                                 \
  }                                                                              \
  static_assert(true)

namespace normd::test {

MATCHER_P2(FailsWith, code, text, "") {
  return arg.code() == code && std::string(arg.message()).find(text) != std::string::npos;
}

inline constexpr std::array kLayouts = {Layout::kChannelsFirst, Layout::kChannelsLast};

absl::Status GpuStatus();
bool GpuIsRequired();

// Divides the number of random problems by NORMD_TEST_THINNING, which keeps
// runs under a sanitizer short.
int Thinned(int count);

struct Backend {
  bool gpu = false;
  std::optional<cuda::Tier> tier;
  int threads = 1;
  int shift = 0;  // Elements by which every tensor is misaligned.
};

// kFailedPrecondition if the back end's tier cannot run the example.
absl::StatusOr<Tensors> Run(const Backend& backend, const Example& example);

// A test that runs once on the CPU and once on the GPU, with every tier forced.
class BackendTest : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override;

  // The outputs from every tier that can run the example.
  static std::vector<Tensors> RunAll(const Example& example);
  // Expects each to meet the error bound, and returns them.
  static std::vector<Tensors> Verify(const Example& example);
};

std::string BackendName(const testing::TestParamInfo<bool>& info);

}  // namespace normd::test

#endif  // TESTS_SUPPORT_BACKENDS_H_
