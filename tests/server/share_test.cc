// How the engine divides its queues, memory and time among identities.

#include "tests/server/engine_fixture.h"

namespace normd::test {
namespace {

class ShareTest : public EngineFixture {
 protected:
  Call From(const std::string& identity, const Example& example) {
    return SubmitBound(example, {}, identity);
  }

  // It sends 12 bytes, and gets only the statistics back.
  static Example Broadcast(int64_t rows) {
    Example example = Sized(12);
    example.spec.inputs[kX] = {DType::kFloat32, {rows, 3}, {0, 1}};
    example.spec.outputs = {kSavedMeanOut};
    return example;
  }

  static auto OverItsShare(const char* flag) {
    return testing::AllOf(FailsWith(absl::StatusCode::kResourceExhausted, "--identity-share"),
                          FailsWith(absl::StatusCode::kResourceExhausted, flag));
  }
};

TEST_F(ShareTest, TurnsGoByTheWorkAskedForAndNotTheBytesSent) {
  std::string order;
  options_.on_device_time = [&](const std::string& identity, Duration) { order += identity; };
  Start();
  turnstile_.Close();
  std::vector<Call> calls = {From("-", Sized(1 << 20))};
  turnstile_.Await(1);
  for (int i = 0; i < 2; ++i) calls.push_back(From("a", Broadcast(1 << 19)));
  for (int i = 0; i < 4; ++i) calls.push_back(From("b", Sized(1 << 20)));
  turnstile_.Open();
  for (const Call& call : calls) EXPECT_OK(call.status());
  EXPECT_EQ(order, "-abbbab");
}

TEST_F(ShareTest, ABatchIsCappedByItsWork) {
  Start();
  Example example = Sized(480000);
  const engine::HandleRef held{
      SubmitBound(example, {{kY, engine::Keep{}}}).reply.get()->outputs[0].handle};
  example.spec.outputs = {kSavedMeanOut};
  turnstile_.Close();
  Submit(Sized(120));
  turnstile_.Await(2);
  std::vector<Call> calls(6);
  for (Call& call : calls) call = SubmitBound(example, {{kX, held}});
  turnstile_.Open();
  EXPECT_EQ(calls.front().timing().batch_size, 4);
}

TEST_F(ShareTest, EachBudgetKeepsRoomForAnotherIdentity) {
  options_.identity_share = 0.5;
  options_.max_queued_bytes = 6 * (1200 + engine::kCallOverhead);
  options_.max_sync_groups = 2;
  options_.store.max_handles = 2;
  Start();
  const auto kept = [&](const char* identity) {
    return SubmitBound(Sized(1200), {{kY, engine::Keep{}}}, identity).status();
  };
  EXPECT_OK(kept("a"));
  EXPECT_THAT(kept("a"), OverItsShare("--max-handles"));
  EXPECT_OK(kept("b"));

  const auto rank = [&](const char* identity, uint64_t step, int size) {
    return Send(Sized(1200),
                {.sync = engine::Rank{"net", step, 0, size, identity}, .caller = {identity}});
  };
  const Call waiting = rank("a", 1, 2);
  EXPECT_THAT(rank("a", 2, 1).status(), OverItsShare("--max-sync-groups"));
  EXPECT_OK(rank("b", 2, 1).status());

  turnstile_.Close();
  const std::array queued = {From("a", Sized(1200)), From("a", Sized(1200)),
                             From("b", Sized(1200))};
  EXPECT_THAT(From("a", Sized(1200)).status(), OverItsShare("--max-queued-bytes"));
  turnstile_.Open();
  for (const Call& call : queued) EXPECT_OK(call.status());
}

TEST_F(ShareTest, UnreadRepliesHoldOnlyTheirIdentitysPartOfThePool) {
  options_.identity_share = 0.5;
  Start(1, 17 << 20);
  EXPECT_THAT(From("a", Sized(5 << 20)).status(), OverItsShare("--device-memory"));
  Call unread = From("a", Sized(3 << 20));
  ASSERT_OK(unread.status());
  const Call blocked = From("a", Sized(3 << 20));
  EXPECT_OK(From("b", Sized(3 << 20)).status());
  EXPECT_FALSE(blocked.ended());
  unread = {};
  EXPECT_OK(blocked.status());
}

TEST_F(ShareTest, AWholeShareIsFreeWhateverAnotherIdentityHolds) {
  Budget budget("--flag", 160, 0.5);
  const std::array taken = {budget.Take("a", 80, 10), budget.Take("b", 80, 10)};
  EXPECT_OK(taken[1].status());
  EXPECT_FALSE(budget.Take("c", 1).ok());
}

TEST_F(ShareTest, OneIdentityLeavesALargeStreamFree) {
  options_.identity_share = 0.5;
  options_.large_streams = 2;
  Start();
  turnstile_.Close();
  const std::array calls = {From("a", Sized(1 << 20)), From("a", Sized(1 << 20)),
                            From("b", Sized(1 << 20))};
  turnstile_.Await(2);
  Advance(std::chrono::seconds(1));
  turnstile_.Open();
  EXPECT_EQ(calls[1].timing().queue, std::chrono::seconds(1));
  EXPECT_EQ(calls[2].timing().queue, Duration::zero());
}

TEST_F(ShareTest, WorkThatNobodyWaitsForStopsWhileItRuns) {
  Start();
  const Example lengthy = Broadcast(int64_t{1} << 27);
  const Call late = Submit(lengthy, {}, now_.load() + std::chrono::seconds(1));
  turnstile_.Await(1);
  Advance(std::chrono::seconds(1));
  EXPECT_EQ(late.status().code(), absl::StatusCode::kDeadlineExceeded);
  const Call cancelled = Submit(lengthy);
  turnstile_.Await(2);
  engine_->Cancel(cancelled.ticket);
  EXPECT_EQ(cancelled.status().code(), absl::StatusCode::kCancelled);
}

TEST_F(ShareTest, ASubmittingThreadNeitherPlansNorAllocates) {
  Start();
  for (int i = 0; i < 2; ++i) {
    EXPECT_OK(SubmitBound(Sized(1200), {{kY, engine::Keep{}}}).status());
    EXPECT_NE(faults_.last_thread.load(), std::this_thread::get_id());
  }
  EXPECT_OK(Submit(Sized(2400)).status());
  EXPECT_NE(faults_.last_thread.load(), std::this_thread::get_id());
}

TEST_F(ShareTest, APlanServesEveryMomentumAndOutlastsThoseUsedLess) {
  Start();
  Example example = Sized(1200);
  example.spec.norm.mode = Mode::kTraining;
  for (const Operand running : {kRunningMean, kRunningVariance})
    example.Set(running, {DType::kFloat32, {3}}, [](int64_t) { return 1; });
  constexpr int kOthers = engine::PlanCache::kMostPlans + 100;
  for (int step = 1; step <= kOthers; ++step) {
    ASSERT_OK(Submit(Sized(int64_t{12} * step)).status());
    if (step % 100 != 1) continue;
    example.spec.norm.momentum = 1.0 / step;
    EXPECT_OK(Check(example.Expected(), Submit(example).outputs()));
  }
  EXPECT_EQ(faults_.plans, kOthers + 1);
  example.spec.norm.momentum = 2;
  EXPECT_THAT(Submit(example).status(), FailsWith(absl::StatusCode::kInvalidArgument, "momentum"));
}

}  // namespace
}  // namespace normd::test
