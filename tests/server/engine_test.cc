#include "tests/server/engine_fixture.h"
#include "tests/support/random_example.h"

namespace normd::test {
namespace {

using absl::StatusCode;
using EngineTest = EngineFixture;

TEST_F(EngineTest, WhatWaitsIsBatchedAndGetsTheBitsItGetsAlone) {
  Start();
  turnstile_.Close();
  const Call first = Submit(Sized(120));
  turnstile_.Await(1);
  std::vector<Call> calls(30);
  for (size_t i = 0; i < calls.size(); ++i) calls[i] = Submit(RandomExample(i, 200, false));
  turnstile_.Open();
  EXPECT_EQ(first.timing().batch_size, 1);
  for (size_t i = 0; i < calls.size(); ++i) {
    const Example example = RandomExample(i, 200, false);
    EXPECT_OK(Check(example.Expected(), calls[i].outputs()));
    EXPECT_EQ(calls[i].timing().batch_size, 30);
    EXPECT_OK(CheckSameBits(calls[i].outputs(), Submit(example).outputs())) << example.Describe();
  }
  EXPECT_EQ(engine_->queued().used(), 0);
}

TEST_F(EngineTest, ABatchStopsAtItsByteCap) {
  Start();
  turnstile_.Close();
  Submit(Sized(120));
  turnstile_.Await(1);
  std::vector<Call> calls(12);
  for (Call& call : calls) call = Submit(Sized(48000));
  turnstile_.Open();
  EXPECT_EQ(calls.front().timing().batch_size, 10);
  EXPECT_EQ(calls.back().timing().batch_size, 2);
}

TEST_F(EngineTest, ASmallCallDoesNotWaitBehindLargeOnes) {
  Start();
  turnstile_.Close();
  const std::array calls = {Submit(Sized(1 << 20)), Submit(Sized(1 << 20)), Submit(Sized(120))};
  turnstile_.Await(2);  // One large and the small one.
  Advance(std::chrono::seconds(1));
  turnstile_.Open();
  EXPECT_EQ(calls[1].timing().queue, std::chrono::seconds(1));
  EXPECT_EQ(calls[2].timing().queue, engine::Duration::zero());
}

TEST_F(EngineTest, WorkGoesToTheLeastLoadedDevice) {
  Start(2);
  turnstile_.Close();
  const std::array calls = {Submit(Sized(4 << 20)), Submit(Sized(1 << 20)), Submit(Sized(1 << 20))};
  turnstile_.Open();
  EXPECT_EQ(calls[0].timing().device, "fake0");
  EXPECT_EQ(calls[1].timing().device, "fake1");
  EXPECT_EQ(calls[2].timing().device, "fake1");
}

TEST_F(EngineTest, ALargeCallWaitsUntilAReplyGivesMemoryBack) {
  Start(1, 9 << 20);
  Call first = Submit(Sized(3 << 20));
  ASSERT_OK(first.status());
  const Call second = Submit(Sized(3 << 20));
  ASSERT_OK(Submit(Sized(120)).status());
  EXPECT_FALSE(second.ended());
  first = {};
  EXPECT_OK(second.status());
}

TEST_F(EngineTest, EachLimitIsNamed) {
  options_.max_queued_bytes = 6 << 20;
  options_.max_message_bytes = 6 << 20;
  Start(1, 9 << 20);
  EXPECT_THAT(Submit(Sized(5 << 20)).status(),
              FailsWith(StatusCode::kResourceExhausted, "--device-memory"));
  Example broadcast = Sized(12);
  broadcast.spec.inputs[kX] = {DType::kFloat32, {1 << 30, 3}, {0, 1}};
  EXPECT_THAT(Submit(broadcast).status(),
              FailsWith(StatusCode::kResourceExhausted, "the outputs would take"));
  broadcast.spec.outputs = {kSavedMeanOut};
  EXPECT_THAT(Submit(broadcast).status(),
              FailsWith(StatusCode::kResourceExhausted, "--max-message-bytes"));
  turnstile_.Close();
  const Call held = Submit(Sized(3 << 20));
  EXPECT_THAT(Submit(Sized(3 << 20)).status(),
              FailsWith(StatusCode::kResourceExhausted, "--max-queued-bytes"));
  turnstile_.Open();
  EXPECT_OK(held.status());
}

TEST_F(EngineTest, CancelledAndLateCallsLeaveTheQueueWithoutRunning) {
  Start();
  turnstile_.Close();
  Submit(Sized(120));
  turnstile_.Await(1);
  const Call cancelled = Submit(Sized(120));
  const Call late = Submit(Sized(120), {}, now_.load() + std::chrono::seconds(1));
  engine_->Cancel(cancelled.ticket);
  Advance(std::chrono::seconds(2));
  EXPECT_EQ(cancelled.status().code(), StatusCode::kCancelled);
  EXPECT_EQ(late.status().code(), StatusCode::kDeadlineExceeded);
}

TEST_F(EngineTest, GapsInAnOutputHoldZerosNotAnEarlierCall) {
  Start();
  ASSERT_OK(Submit(Sized(4800)).status());
  Example spread = Sized(120);
  spread.spec.output_strides = {0, 100, 2};
  const std::string y = Submit(spread).outputs()[kY].bytes;
  EXPECT_EQ(y.substr(80, 320), std::string(320, 0));
}

TEST_F(EngineTest, ADeviceFaultIsLatched) {
  std::atomic<int> faults = 0;
  options_.on_fault = [&](const absl::Status&) { ++faults; };
  Start();
  turnstile_.Open(absl::InternalError("illegal address"));
  EXPECT_THAT(Submit(Sized(120)).status(),
              FailsWith(StatusCode::kUnavailable, "fake0 failed: illegal address"));
  turnstile_.Open();
  EXPECT_EQ(Submit(Sized(120)).status().code(), StatusCode::kUnavailable);
  EXPECT_EQ(faults, 1);
}

TEST_F(EngineTest, AHungStreamIsLatched) {
  Start();
  turnstile_.Close();
  Submit(Sized(120));
  turnstile_.Await(1);
  const Call queued = Submit(Sized(120));
  Advance(options_.hang_timeout);
  EXPECT_FALSE(queued.ended());
  Advance(std::chrono::seconds(1));
  EXPECT_THAT(queued.status(), FailsWith(StatusCode::kUnavailable, "--hang-timeout"));
}

}  // namespace
}  // namespace normd::test
