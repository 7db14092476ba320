#include "normd/kernels/shards.h"

#include "tests/support/backends.h"
#include "tests/support/ranks.h"

namespace normd::test {
namespace {

class ShardsTest : public BackendTest {
 protected:
  // Runs a shard pass on every rank and gives each the merged result. The seed picks the tier.
  static void Exchange(Pass pass, std::vector<Example>& ranks, uint64_t seed) {
    std::vector<Partial> total;
    for (Example rank : ranks) {
      rank.spec.pass = pass;
      for (const Operand input : InputOperands()) {
        if (!Uses(pass, input)) rank.Remove(input);
      }
      const std::vector<Tensors> tiers = RunAll(rank);
      ASSERT_FALSE(tiers.empty());
      const HostTensor& shard = tiers[seed % tiers.size()].at(kShardOut);
      total.resize(shard.spec.shape[0]);
      MergeShard(pass, {reinterpret_cast<const Partial*>(shard.bytes.data()), total.size()},
                 absl::MakeSpan(total));
    }
    const HostTensor merged{
        ShardSpec(std::ssize(total)),
        std::string(reinterpret_cast<const char*>(total.data()), total.size() * sizeof(Partial))};
    for (Example& rank : ranks)
      rank.Set(pass == Pass::kMoments ? kGlobalMoments : kGlobalSums, merged);
  }

  static void VerifySplit(const Example& joined, uint64_t seed = 0) {
    SCOPED_TRACE(joined.Describe());
    Ranks ranks(joined, seed);
    if (!joined.inputs.contains(kSavedMean)) Exchange(Pass::kMoments, ranks.examples, seed);
    if (joined.spec.pass == Pass::kBackward) Exchange(Pass::kGradientSums, ranks.examples, seed);
    std::vector<Tensors> outputs;
    outputs.reserve(ranks.examples.size());
    for (const Example& rank : ranks.examples) outputs.push_back(RunAll(rank).at(0));
    EXPECT_OK(ranks.Check(outputs));
    const auto misaligned = test::Run({.gpu = GetParam(), .shift = 1}, ranks.examples[2]);
    ASSERT_OK(misaligned.status());
    EXPECT_OK(CheckSameBits(outputs[2], *misaligned));
    for (const Tensors& tier : RunAll(ranks.examples[2]))
      EXPECT_OK(ranks.Check({outputs[0], outputs[1], tier}));
  }
};
INSTANTIATE_TEST_SUITE_P(, ShardsTest, testing::Bool(), BackendName);

TEST_P(ShardsTest, UnevenAndEmptyRanksMatchTheJoinedBatch) {
  for (const Layout layout : kLayouts) {
    for (const int64_t side : {8, 300}) {
      for (const Example& joined : Ranks::Passes(layout, side)) VerifySplit(joined);
    }
  }
}

TEST_P(ShardsTest, RandomSplitsOfGroupAndInstanceNormMatchTheWholeTensor) {
  for (int seed = 1; seed <= Thinned(150); ++seed) VerifySplit(Ranks::PerSample(seed), seed);
}

TEST_P(ShardsTest, AGroupsSumsIncludeTheScaleEvenWithOneChannel) {
  for (const Kind kind : {Kind::kGroup, Kind::kInstance}) {
    Example example = MakeExample(kind, Layout::kChannelsFirst, DType::kFloat32, {2, 3, 2000},
                                  Noise(1), kind == Kind::kGroup ? 3 : 0);
    example.Set(kScale, {DType::kFloat32, {2, 3}}, [](int64_t i) { return i + 1; }).Saved();
    example.Backward(example.inputs.at(kX).spec, [](int64_t) { return 1; });
    example.spec.pass = Pass::kGradientSums;
    for (const Tensors& outputs : RunAll(example)) {
      for (int i = 0; i < 6; ++i)
        EXPECT_EQ(outputs.at(kShardOut).Get(3 * i + 1),
                  kind == Kind::kGroup ? 2000 * (i + 1) : 2000);
    }
  }
}

}  // namespace
}  // namespace normd::test
