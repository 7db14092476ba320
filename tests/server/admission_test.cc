// The engine's limits, each just under and just over, and what keeps callers apart.

#include "tests/server/engine_fixture.h"

namespace normd::test {
namespace {

using AdmissionTest = EngineFixture;

constexpr size_t kOverhead = 16 << 10;
constexpr size_t kStatistics = 24;

auto Over(const char* flag) { return FailsWith(absl::StatusCode::kResourceExhausted, flag); }

TEST_F(AdmissionTest, QueuedBytes) {
  options_.max_queued_bytes = 2 * (1200 + kOverhead);
  Start();
  turnstile_.Close();
  const Call first = Submit(Sized(1200));
  const absl::Status refusal = Submit(Sized(1212)).status();
  EXPECT_THAT(refusal, Over("--max-queued-bytes"));
  EXPECT_TRUE(RetryAfter(refusal));
  EXPECT_FALSE(RetryAfter(Submit(Sized(120000)).status()));
  const Call second = Submit(Sized(1200));
  turnstile_.Open();
  EXPECT_OK(second.status());
}

TEST_F(AdmissionTest, RepliesCountUntilTheyAreLetGo) {
  options_.max_inflight_bytes = 2 * (2400 + kStatistics + kOverhead);
  Start();
  std::optional<Call> unread = Submit(Sized(1200));
  ASSERT_OK(unread->status());
  EXPECT_THAT(Submit(Sized(1212)).status(), Over("--max-inflight-bytes"));
  const Call second = Submit(Sized(1200));
  EXPECT_OK(second.status());
  EXPECT_EQ(engine_->inflight().used(), options_.max_inflight_bytes);
  unread.reset();
  while (engine_->inflight().used() > options_.max_inflight_bytes / 2) std::this_thread::yield();
  EXPECT_OK(Submit(Sized(1200)).status());
}

TEST_F(AdmissionTest, LargeCallsLeaveRoomForSmallOnes) {
  options_.max_queued_bytes = 3 * (1200000 + kOverhead);
  Start();
  turnstile_.Close();
  const std::array large = {Submit(Sized(1200000)), Submit(Sized(1200000)), Submit(Sized(1200000))};
  EXPECT_THAT(large[2].status(), Over("kept for small calls"));
  const Call small = Submit(Sized(1200));
  turnstile_.Open();
  EXPECT_OK(small.status());
}

TEST_F(AdmissionTest, OutputBytes) {
  options_.max_output_bytes = 1200 + kStatistics;
  Start();
  EXPECT_OK(Submit(Sized(1200)).status());
  EXPECT_THAT(Submit(Sized(1212)).status(), Over("--max-output-bytes"));
  EXPECT_OK(SubmitBound(Sized(1212), {{kY, engine::Keep{}}}).status());
}

TEST_F(AdmissionTest, SyncGroups) {
  options_.max_sync_groups = 2;
  Start();
  const auto rank = [&](uint64_t sequence, int number) {
    return Submit(Sized(120), engine::Rank{"net", sequence, number, 2});
  };
  const std::array waiting = {rank(1, 0), rank(2, 0)};
  EXPECT_THAT(rank(3, 0).status(), Over("--max-sync-groups"));
  EXPECT_OK(rank(2, 1).status());
}

TEST_F(AdmissionTest, ParkedRanksHaveABudgetOfTheirOwn) {
  // A rank takes x and y, and under 4 KiB more.
  options_.max_parked_bytes = 2 * (24000 + 4096);
  Start();
  const auto rank = [&](uint64_t sequence, int64_t bytes) {
    return Submit(Sized(bytes), engine::Rank{"net", sequence, 0, 2});
  };
  const Call first = rank(1, 12000);
  EXPECT_THAT(rank(2, 16104).status(), Over("--max-parked-bytes"));
  const Call second = rank(3, 12000);
  EXPECT_OK(Submit(Sized(1 << 20)).status());
  EXPECT_FALSE(first.ended() || second.ended());
}

TEST_F(AdmissionTest, CallsThatLackMemoryAndCallsThatFitTakeTurns) {
  options_.hang_timeout = std::chrono::hours(1000);
  std::atomic<int> reclaims = 0;
  options_.reclaim = [&](const std::string* /*identity*/) { return ++reclaims < 0; };
  Start(1, 9 << 20);
  Call unread = Submit(Sized(3 << 20));
  ASSERT_OK(unread.status());
  std::vector<Call> stuck(8);
  for (Call& call : stuck) call = Submit(Sized(3 << 20));
  const auto wait_of_a_call_that_fits = [&] {
    const Call behind = Submit(Sized(1 << 20));
    while (!behind.ended()) {
      Advance(std::chrono::milliseconds(10));
      behind.reply.wait_for(std::chrono::milliseconds(1));
    }
    return Seconds(behind.timing().queue);
  };
  EXPECT_NEAR(wait_of_a_call_that_fits(), 0.7, 0.2);
  EXPECT_GT(reclaims, 0);
  Advance(std::chrono::seconds(2));
  EXPECT_NEAR(wait_of_a_call_that_fits(), 0.65, 0.2);
  Advance(std::chrono::seconds(2));
  EXPECT_FALSE(stuck[0].ended());
  unread = {};
  EXPECT_OK(stuck[0].status());
  engine_.reset();
}

TEST_F(AdmissionTest, ALimitTakesBackWhatPausedCallsHoldBeforeItRefuses) {
  std::optional<Charge> paused;
  Budget budget("--flag", 10, 1,
                [&](const auto*) { return std::exchange(paused, {}).has_value(); });
  paused = *budget.Take("a", 6);
  const auto taken = budget.Take("b", 6);
  EXPECT_OK(taken.status());
  EXPECT_THAT(budget.Take("b", 6).status(), Over("--flag"));
}

TEST_F(AdmissionTest, ACallWhoseTurnComesTooLateIsNotStartedAndItsWaitCounts) {
  using std::chrono::seconds;
  std::atomic<Duration> waited{};
  options_.on_failed_wait = [&](Duration time) { waited = time; };
  Start();
  turnstile_.Close();
  const Time start = now_;
  const std::array calls = {Submit(Sized(1 << 20)), Submit(Sized(1 << 20), {}, start + seconds(19)),
                            Submit(Sized(1 << 20), {}, start + seconds(25))};
  turnstile_.Await(1);
  Advance(seconds(10));
  turnstile_.Open();
  EXPECT_THAT(calls[1].status(), FailsWith(absl::StatusCode::kDeadlineExceeded, "too late"));
  EXPECT_OK(calls[2].status());
  EXPECT_EQ(turnstile_.arrived(), 2);
  EXPECT_EQ(waited.load(), seconds(10));
}

TEST_F(AdmissionTest, AFailedLaunchFailsAloneAndNotItsBatch) {
  Start();
  turnstile_.Close();
  Submit(Sized(120));
  turnstile_.Await(1);
  faults_.launch_in_batch = 1;
  const std::array calls = {Submit(Sized(120)), Submit(Sized(240)), Submit(Sized(360))};
  turnstile_.Open();
  EXPECT_THAT(calls[1].status(), Over("injected"));
  EXPECT_OK(Check(Sized(120).Expected(), calls[0].outputs()));
  EXPECT_OK(Check(Sized(360).Expected(), calls[2].outputs()));
  EXPECT_EQ(calls[2].timing().batch_size, 3);
}

TEST_F(AdmissionTest, NoReplyDependsOnWhatThePoolsHeldBefore) {
  Start();
  for (int seed = 0; seed < Thinned(100); ++seed) {
    const Example example = RandomExample(40000 + seed, seed % 4 == 0 ? 100000 : 300, false);
    faults_.poison = 0x55;
    Tensors first = Submit(example).outputs();
    faults_.poison = 0x2a;
    for (const auto& [operand, tensor] : Submit(example).outputs())
      ASSERT_EQ(tensor.bytes, first[operand].bytes) << example.Describe();
  }
}

}  // namespace
}  // namespace normd::test
