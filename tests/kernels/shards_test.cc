#include "normd/kernels/shards.h"

#include "tests/support/backends.h"
#include "tests/support/ranks.h"

namespace normd::test {
namespace {

using ShardsTest = BackendTest;
INSTANTIATE_TEST_SUITE_P(, ShardsTest, testing::Bool(), BackendName);

// Runs a shard pass on every rank and gives each the merged result.
void Exchange(bool gpu, Pass pass, std::vector<Example>& ranks) {
  std::vector<Partial> total(3);
  for (Example rank : ranks) {
    rank.spec.pass = pass;
    for (const Operand input : InputOperands()) {
      if (!Uses(pass, input)) rank.Remove(input);
    }
    const auto outputs = Run({.gpu = gpu}, rank);
    ASSERT_OK(outputs.status());
    MergeShard(pass, {reinterpret_cast<const Partial*>(outputs->at(kShardOut).bytes.data()), 3},
               absl::MakeSpan(total));
  }
  const HostTensor merged{
      ShardSpec(3), std::string(reinterpret_cast<const char*>(total.data()), 3 * sizeof(Partial))};
  for (Example& rank : ranks)
    rank.Set(pass == Pass::kMoments ? kGlobalMoments : kGlobalSums, merged);
}

TEST_P(ShardsTest, UnevenAndEmptyRanksMatchTheJoinedBatch) {
  for (const Layout layout : kLayouts) {
    for (const int64_t side : {8, 300}) {
      for (const Example& joined : Ranks::Passes(layout, side)) {
        Ranks ranks(joined);
        if (!joined.inputs.contains(kSavedMean))
          Exchange(GetParam(), Pass::kMoments, ranks.examples);
        if (joined.spec.pass == Pass::kBackward)
          Exchange(GetParam(), Pass::kGradientSums, ranks.examples);
        std::vector<Tensors> outputs;
        outputs.reserve(ranks.examples.size());
        for (const Example& rank : ranks.examples) outputs.push_back(RunAll(rank).at(0));
        EXPECT_OK(ranks.Check(outputs)) << joined.Describe();
        for (const Tensors& tier : RunAll(ranks.examples[2]))
          EXPECT_OK(ranks.Check({outputs[0], outputs[1], tier}));
      }
    }
  }
}

}  // namespace
}  // namespace normd::test
