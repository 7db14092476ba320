#include "tests/server/engine_fixture.h"
#include "tests/support/ranks.h"

namespace normd::test {
namespace {

class SyncTest : public EngineFixture {
 protected:
  static engine::Rank Of(int rank, int size, uint64_t sequence = 7) {
    return {"net\n", sequence, rank, size};
  }

  // Returns once the ranks before it, on the only large stream, are parked.
  void Drain() { ASSERT_OK(Submit(Sized(1 << 20)).status()); }
};

TEST_F(SyncTest, UnevenRanksOnTwoDevicesMatchTheJoinedBatch) {
  Start(2);
  for (const Example& joined : Ranks::Passes(Layout::kChannelsFirst, 40)) {
    const Ranks ranks(joined);
    std::array<Call, 3> calls;
    for (const int rank : {2, 0, 1}) calls[rank] = Submit(ranks.examples[rank], Of(rank, 3));
    EXPECT_OK(ranks.Check({calls[0].outputs(), calls[1].outputs(), calls[2].outputs()}));
    EXPECT_NE(calls[2].timing().device, calls[0].timing().device);
  }
}

TEST_F(SyncTest, RanksOfGroupAndInstanceNormMatchTheWholeTensor) {
  Start(2);
  for (int seed = 1; seed <= 20; ++seed) {
    const Ranks ranks(Ranks::PerSample(seed), seed);
    std::array<Call, 3> calls;
    for (const int rank : {2, 0, 1}) calls[rank] = Submit(ranks.examples[rank], Of(rank, 3));
    EXPECT_OK(ranks.Check({calls[0].outputs(), calls[1].outputs(), calls[2].outputs()}));
  }
}

TEST_F(SyncTest, TheFieldInWhichGroupNormsDisagreeIsNamed) {
  Start();
  const auto grouped = [](const Dims& shape, int64_t groups) {
    return MakeExample(Kind::kGroup, Layout::kChannelsFirst, DType::kFloat32, shape, Noise(1),
                       groups);
  };
  uint64_t sequence = 0;
  for (const auto& [other, text] : {std::pair(grouped({4, 8, 5}, 2), "4 samples (N)"),
                                    std::pair(grouped({2, 16, 5}, 4), "16 channels (C)"),
                                    std::pair(grouped({2, 8, 5}, 2), "norm.groups 2")}) {
    const Call first = Submit(grouped({2, 8, 7}, 4), Of(0, 2, ++sequence));
    EXPECT_THAT(Submit(other, Of(1, 2, sequence)).status(),
                FailsWith(absl::StatusCode::kInvalidArgument, text));
    EXPECT_THAT(first.status(), FailsWith(absl::StatusCode::kInvalidArgument, text));
  }
}

TEST_F(SyncTest, AMissingRankIsNamedBeforeTheDeadline) {
  Start();
  const Call waiting = Submit(Sized(120), Of(0, 2), now_.load() + std::chrono::seconds(2));
  Drain();  // Which also shows that a waiting rank holds no stream.
  Advance(std::chrono::milliseconds(1700));
  EXPECT_FALSE(waiting.ended());
  Advance(std::chrono::milliseconds(100));
  const auto named = FailsWith(absl::StatusCode::kDeadlineExceeded,
                               R"("net\n", sequence 7: rank 1 of 2 did not come)");
  EXPECT_THAT(waiting.status(), named);
  const std::array again = {Submit(Sized(120), Of(1, 2)), Submit(Sized(120), Of(0, 2))};
  EXPECT_OK(again[0].status());
  EXPECT_OK(again[1].status());
}

TEST_F(SyncTest, WithoutADeadlineTheServersLimitHolds) {
  Start();
  const Call waiting = Submit(Sized(120), Of(1, 3));
  Advance(options_.sync_timeout);
  EXPECT_THAT(waiting.status(), FailsWith(absl::StatusCode::kDeadlineExceeded, "ranks 0, 2 of 3"));
  EXPECT_OK(Submit(Sized(120), Of(0, 1)).status());
  EXPECT_EQ(engine_->queued().used(), 0);
}

TEST_F(SyncTest, ACancelledRankFailsTheOthers) {
  Start();
  const std::array calls = {Submit(Sized(120), Of(0, 3)), Submit(Sized(120), Of(2, 3))};
  Drain();
  engine_->Cancel(calls[1].ticket);
  EXPECT_THAT(calls[0].status(),
              FailsWith(absl::StatusCode::kAborted, "rank 2 dropped out: the call was cancelled"));
  EXPECT_TRUE(calls[1].ended());
  EXPECT_EQ(Submit(Sized(120), Of(1, 3)).status(), calls[0].status());
  const std::array again = {Submit(Sized(120), Of(1, 3)), Submit(Sized(120), Of(0, 3)),
                            Submit(Sized(120), Of(2, 3))};
  for (const Call& call : again) EXPECT_OK(call.status());
}

TEST_F(SyncTest, ARepeatedMismatchedOrRefusedRankFailsTheOthers) {
  Start();
  Example other_epsilon = Sized(120);
  other_epsilon.spec.norm.epsilon = 0.5;
  uint64_t sequence = 0;
  for (const auto& [example, rank, size, text] :
       std::vector<std::tuple<Example, int, int, std::string>>{
           {Sized(120), 0, 3, "rank 0 came twice"},
           {Sized(120), 1, 2, "rank 1 has size 2"},
           {other_epsilon, 1, 3, "epsilon 0.5, but rank 0 has"},
           {MakeExample(Kind::kBatch, Layout::kChannelsFirst, DType::kFloat32, {2, 4}, Noise(1)), 2,
            3, "4 channels"},
           {Sized(120), 5, 3, "sync.rank is 5"},
           {Sized(120).Affine({9}), 1, 3, "scale.shape is [9]"}}) {
    const Call first = Submit(Sized(120), Of(0, 3, ++sequence));
    EXPECT_THAT(Submit(example, Of(rank, size, sequence)).status(),
                FailsWith(absl::StatusCode::kInvalidArgument, text));
    EXPECT_THAT(std::string(first.status().message()), testing::HasSubstr(text));
  }
}

TEST_F(SyncTest, StoppingEndsParkedRanks) {
  Start();
  const Call waiting = Submit(Sized(120), Of(0, 2));
  Drain();
  engine_.reset();
  EXPECT_EQ(waiting.status().code(), absl::StatusCode::kUnavailable);
}

}  // namespace
}  // namespace normd::test
