#include "server/rpc/transport/poller.h"

#include <grpcpp/alarm.h>
#include <grpcpp/server_builder.h>

#include <array>

#include "tests/server/service_fixture.h"

namespace normd::test {
namespace {

// Each step keeps its thread until the test ends, so those begun count the threads at work.
class PollerTest : public testing::Test, rpc::Poller::Event {
 protected:
  static constexpr int kThreads = 3;
  static constexpr size_t kLarge = size_t{1} << 20;

  void SetUp() override {
    poller_.Start();
    for (grpc::Alarm& alarm : alarms_)
      alarm.Set(poller_.queue(), std::chrono::system_clock::now(), static_cast<Event*>(this));
    ASSERT_TRUE(Eventually([&] { return begun_ > 0; }));
  }

  void TearDown() override {
    Release();
    EXPECT_TRUE(Eventually([&] { return begun_ == std::ssize(alarms_); }));
    poller_.Stop();
  }

  void Happen(bool /*ok*/) override {
    ++begun_;
    released_.wait(false);
  }

  int ThreadsAfterMoving(size_t bytes) {
    poller_.Moves(bytes);
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    return begun_;
  }

  int CheckHeartbeat() { return poller_.CheckHeartbeat(); }

  void Release() {
    released_ = true;
    released_.notify_all();
  }

 private:
  rpc::Poller poller_{grpc::ServerBuilder().AddCompletionQueue(), {.threads = kThreads}};
  std::array<grpc::Alarm, 10> alarms_;
  std::atomic<int> begun_ = 0;
  std::atomic<bool> released_ = false;
};

TEST_F(PollerTest, SmallerMessagesCallNoThread) { EXPECT_EQ(ThreadsAfterMoving(kLarge - 1), 1); }

TEST_F(PollerTest, LargeMessagesWakeMoreThreads) {
  EXPECT_TRUE(Eventually([&] { return ThreadsAfterMoving(kLarge) > kThreads; }));
  EXPECT_EQ(ThreadsAfterMoving(kLarge), 1 + kThreads);
}

TEST_F(PollerTest, AStuckPollerMissesItsHeartbeatAndAnIdleOneDoesNot) {
  for (int missed = 0; missed < 4; ++missed) EXPECT_EQ(CheckHeartbeat(), missed);
  Release();
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(Eventually([&] { return CheckHeartbeat() == 0; }));
}

}  // namespace
}  // namespace normd::test
