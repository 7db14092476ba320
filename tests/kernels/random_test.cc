// Seeded random problems against the reference, and the same-bits promise.

#include "tests/support/backends.h"
#include "tests/support/random_example.h"

namespace normd::test {
namespace {

using RandomTest = BackendTest;
INSTANTIATE_TEST_SUITE_P(, RandomTest, testing::Bool(), BackendName);

TEST_P(RandomTest, AnyStridesAndTypesMeetTheBound) {
  for (int seed = 0; seed < Thinned(1500) && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Verify(RandomExample(seed, seed % 10 == 0 ? 40000 : 2000, false));
  }
}

TEST_P(RandomTest, PackedProblemsMeetTheBound) {
  for (int seed = 0; seed < Thinned(1000) && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Verify(RandomExample(seed, seed % 25 == 0 ? 600000 : 20000, true));
  }
}

TEST_P(RandomTest, AlignmentAndThreadsLeaveTheBitsAlone) {
  for (int seed = 0; seed < Thinned(200); ++seed) {
    const Example example = RandomExample(5000 + seed, 150000, seed % 4 != 0);
    const auto plain = test::Run({.gpu = GetParam()}, example);
    const auto shifted =
        test::Run({.gpu = GetParam(), .threads = 2 + seed % 3, .shift = 1}, example);
    ASSERT_OK(plain.status());
    ASSERT_OK(shifted.status());
    ASSERT_OK(CheckSameBits(*plain, *shifted)) << example.Describe();
  }
}

}  // namespace
}  // namespace normd::test
