// Start-up, faults, draining and restarts.

#include <csignal>
#include <future>

#include "tests/server/service_fixture.h"

namespace normd::test {
namespace {

using absl::StatusCode;
using std::chrono::milliseconds;

class LifecycleTest : public testing::Test {
 protected:
  LifecycleTest() {
    config_.health_listen = "127.0.0.1:0";
    config_.engine.small_streams = 1;
  }

  // Returns once the device has the call, which it holds.
  std::future<absl::Status> Hold(const TestServer& server) {
    turnstile_.Close();
    const int before = turnstile_.arrived();
    auto call = std::async([client = server.Connect({.retries = 0})] {
      return client.Forward(SmallRequest()).status();
    });
    turnstile_.Await(before + 1);
    return call;
  }

  Turnstile turnstile_;
  Faults faults_;
  Config config_ = WithFakeDevice(turnstile_, faults_);
};

TEST_F(LifecycleTest, ADeviceThatGivesWrongAnswersNeverBecomesReady) {
  faults_.launch_in_batch = 0;
  config_.listen = config_.metrics_listen = "127.0.0.1:0";
  EXPECT_THAT(Server::Start(config_).status(),
              FailsWith(StatusCode::kInternal, "failed its self-test"));
}

TEST_F(LifecycleTest, AFaultTurnsBothHealthsFalse) {
  TestServer server("fake", config_);
  const auto probes = Channel(server.raw().health_address());
  EXPECT_EQ(CheckHealth(probes, "liveness") + CheckHealth(probes, "readiness") +
                CheckHealth(server.Channel(), ""),
            "SERVINGSERVINGSERVING");
  turnstile_.Open(absl::InternalError("illegal address"));
  for (int i = 0; i < 2; ++i) {
    EXPECT_THAT(server.Connect({.retries = 0}).Forward(SmallRequest()).status(),
                FailsWith(StatusCode::kUnavailable, "illegal address"));
    turnstile_.Open();
  }
  EXPECT_EQ(server.Connect().Upload(SmallRequest().x(), SmallRequest().x().data()).status().code(),
            StatusCode::kUnavailable);
  for (const char* name : {"liveness", "readiness"})
    EXPECT_EQ(CheckHealth(probes, name), "NOT_SERVING");
}

TEST_F(LifecycleTest, CallsOnAHungStreamAreAnswered) {
  config_.engine.hang_timeout = milliseconds(100);
  const TestServer server("fake", config_);
  EXPECT_THAT(Hold(server).get(), FailsWith(StatusCode::kUnavailable, "--hang-timeout"));
  EXPECT_EQ(CheckHealth(server.Channel(), "liveness"), "NOT_SERVING");
  turnstile_.Open();
}

TEST_F(LifecycleTest, AFaultEndsTheProcessWithoutTeardown) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto serve = [this] {
    config_.listen = absl::StrCat("unix:", testing::TempDir(), "normd-fault-", getpid());
    config_.metrics_listen = "127.0.0.1:0";
    config_.engine.hang_timeout = milliseconds(100);
    std::thread([this, address = config_.listen] {
      const client::Client client(address, {.retries = 20});
      client.GetServerInfo().IgnoreError();
      unlink(address.substr(5).c_str());
      // For good, so that any teardown would hang.
      turnstile_.Close();
      client.Forward(SmallRequest()).IgnoreError();
    }).detach();
    ServeUntilStopped(config_);
  };
  EXPECT_EXIT(serve(), testing::ExitedWithCode(1), "critical.*past --hang-timeout");
}

TEST_F(LifecycleTest, ACancelledOrLateCallNeverReachesTheDevice) {
  const TestServer server("fake", config_);
  auto held = Hold(server);
  const int batches = turnstile_.arrived();
  const double one = server.Metric("normd_queued_bytes");
  RawCall cancelled(server.Channel());
  cancelled.Write(SmallRequest().SerializeAsString());
  client::Stream stream = server.Connect().OpenStream();
  stream.Send({{1, client::Request(SmallRequest())}});
  EXPECT_TRUE(Eventually([&] { return server.Metric("normd_queued_bytes") == 3 * one; }));
  stream.Send({{2, client::Request(SmallRequest()), 0.01}});
  EXPECT_EQ(stream.Receive()->results(0).code(), static_cast<int>(StatusCode::kDeadlineExceeded));
  cancelled.context.TryCancel();
  stream.Cancel();
  EXPECT_EQ(server.Connect({milliseconds(50)}).Forward(SmallRequest()).status().code(),
            StatusCode::kDeadlineExceeded);
  EXPECT_TRUE(Eventually([&] { return server.Metric("normd_queued_bytes") == one; }));
  turnstile_.Open();
  EXPECT_OK(held.get());
  EXPECT_EQ(turnstile_.arrived(), batches);
}

TEST_F(LifecycleTest, ADrainFinishesWhatWasAcceptedAndEndsWhatIsIdle) {
  config_.drain_timeout = std::chrono::seconds(60);
  TestServer server("fake", config_);
  client::Stream idle = server.Connect().OpenStream();
  RawCall watch(server.Channel(), "/grpc.health.v1.Health/Watch");
  watch.Write("");
  EXPECT_EQ(watch.Read(), "\x08\x01");
  auto held = Hold(server);
  client::Stream busy = server.Connect().OpenStream();
  busy.Send({{9, client::Request(SmallRequest())}});
  EXPECT_TRUE(Eventually([&] {
    return server.Metric("normd_queued_bytes") > 32 << 10 && server.Metric("normd_streams") == 2;
  }));

  const std::jthread drain([&] { server.raw().Drain(); });
  EXPECT_EQ(watch.Read(), "\x08\x02");
  EXPECT_EQ(watch.stream->Finish().error_code(), grpc::UNAVAILABLE);
  EXPECT_EQ(idle.Receive().status().code(), StatusCode::kUnavailable);
  const auto probes = Channel(server.raw().health_address());
  EXPECT_EQ(CheckHealth(probes, "liveness"), "SERVING");
  EXPECT_EQ(CheckHealth(probes, "readiness"), "NOT_SERVING");
  turnstile_.Open();
  EXPECT_OK(held.get());
  EXPECT_TRUE(busy.Receive()->results(0).has_forward());
  EXPECT_EQ(busy.Receive().status().code(), StatusCode::kUnavailable);
}

TEST_F(LifecycleTest, WhatOutlastsTheDrainIsToldToGoElsewhere) {
  config_.drain_timeout = milliseconds(100);
  TestServer server("fake", config_);
  auto held = Hold(server);
  const std::jthread drain([&] { server.raw().Drain(); });
  EXPECT_EQ(held.get().code(), StatusCode::kUnavailable);
  turnstile_.Open();
}

TEST(ReplicaTest, CallsAreSpreadAndRetriedUnlessTheyNameState) {
  std::optional<TestServer> first(std::in_place, "cpu");
  const TestServer second("cpu");
  const client::Client client(first->address() + "," + second.address());
  v1::ForwardRequest held = SmallRequest();
  *held.mutable_x() = client.Upload(held.x(), held.x().data()).value();
  for (int i = 0; i < 4; ++i) EXPECT_OK(client.Forward(SmallRequest()).status());
  for (int i = 0; i < 4; ++i) EXPECT_OK(client.Forward(held).status());
  EXPECT_EQ(first->Metric("normd_request_duration_seconds_count"), 6);
  first.reset();
  for (int i = 0; i < 4; ++i) EXPECT_OK(client.Forward(SmallRequest()).status());
  v1::ForwardRequest rank = SmallRequest();
  rank.mutable_sync()->set_size(1);
  for (const auto& request : {held, rank})
    EXPECT_EQ(client.Forward(request).status().code(), StatusCode::kUnavailable);
  EXPECT_EQ(second.Metric("normd_request_duration_seconds_count"), 6);
}

TEST(ReplicaTest, ASilentServerCostsOneCallWhoseDeadlineComesBeforeThePings) {
  const TestServer server("cpu");
  const absl::StatusOr<Listening> silent = Listen("127.0.0.1:0");
  ASSERT_OK(silent.status());
  const client::Client client(silent->address + "," + server.address(), {std::chrono::seconds(2)});
  std::vector<StatusCode> failures;
  for (int call = 0; call < 8; ++call) {
    const absl::Status status = client.Forward(SmallRequest()).status();
    if (!status.ok()) failures.push_back(status.code());
  }
  EXPECT_THAT(failures, testing::ElementsAre(StatusCode::kDeadlineExceeded));
}

TEST(ReplicaTest, AnOldConnectionIsReplacedWithoutFailingACall) {
  const TestServer server("cpu", {.max_connection_age = milliseconds(200)});
  const auto channel = server.Channel();
  EXPECT_EQ(CheckHealth(channel, ""), "SERVING");
  EXPECT_TRUE(channel->WaitForStateChange(
      GRPC_CHANNEL_READY, std::chrono::system_clock::now() + std::chrono::seconds(30)));
  EXPECT_EQ(CheckHealth(channel, ""), "SERVING");
}

}  // namespace
}  // namespace normd::test
