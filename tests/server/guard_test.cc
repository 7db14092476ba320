// The limits that hold for every method, also those that need no token.

#include <deque>

#include "grpc/reflection/v1/reflection.pb.h"
#include "tests/server/service_fixture.h"

namespace normd::test {
namespace {

using std::chrono::milliseconds;
using testing::HasSubstr;

constexpr const char* kCheck = "/grpc.health.v1.Health/Check";
constexpr const char* kWatch = "/grpc.health.v1.Health/Watch";
constexpr const char* kReflection = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo";

TEST(GuardTest, AnonymousConnectionsAreClosedFirstAtTheCap) {
  const TestServer server("cpu", {.rpc = {.max_connections = 4}});
  client::Stream trusted = server.Connect().OpenStream();
  const auto answers = [&] {
    trusted.Send({{1, client::Request(SmallRequest())}});
    return trusted.Receive().status();
  };
  ASSERT_OK(answers());
  std::deque<RawCall> watches;
  for (int i = 0; i < 5; ++i) {
    watches.emplace_back(server.Channel(), kWatch).Write("");
    EXPECT_NE(watches.back().Read(), "");
  }
  for (int i = 0; i < 2; ++i)
    EXPECT_EQ(watches[i].stream->Finish().error_code(), grpc::UNAVAILABLE);
  EXPECT_EQ(server.Metric("normd_closed_connections_total"), 2);
  EXPECT_OK(answers());
}

TEST(GuardTest, ConnectionsWithATokenLeaveRoomForAProbe) {
  const TestServer server("cpu", {.rpc = {.max_connections = 2}});
  std::optional<client::Client> first = server.Connect();
  EXPECT_OK(first->GetServerInfo().status());
  EXPECT_THAT(server.Connect().GetServerInfo().status(),
              FailsWith(absl::StatusCode::kResourceExhausted, "--max-connections"));
  EXPECT_EQ(CheckHealth(server.Channel(), "liveness"), "SERVING");
  first.reset();
  EXPECT_TRUE(Eventually([&] { return server.Connect().GetServerInfo().ok(); }));
}

TEST(GuardTest, CallsWithoutATokenAreCappedAndTimeOut) {
  TestServer server("cpu", {.health_listen = "127.0.0.1:0",
                            .arrival = {.timeout = milliseconds(1000)},
                            .rpc = {.max_anonymous_calls = 2}});
  for (const std::string& address : {server.address(), server.raw().health_address()}) {
    const RawCall oldest(Channel(address), kWatch);
    oldest.Write("");
    oldest.stream->WritesDone();
    EXPECT_NE(oldest.Read(), "");
    const std::array<RawCall, 2> silent = {RawCall(Channel(address), kCheck),
                                           RawCall(Channel(address), kReflection)};
    EXPECT_EQ(oldest.stream->Finish().error_code(), grpc::UNAVAILABLE);
    for (const RawCall& call : silent)
      EXPECT_THAT(call.stream->Finish().error_message(), HasSubstr("--arrival-timeout"));
  }
}

TEST(GuardTest, AMessageWithoutATokenIsSmall) {
  const TestServer server("cpu");
  for (const char* path : {kCheck, kWatch, kReflection}) {
    for (const size_t bytes : {5000, 20 << 20}) {
      const grpc::Status status = RawCall(server.Channel(), path).Send(std::string(bytes, 0));
      EXPECT_THAT(status.error_message(), HasSubstr("without a token is 4096")) << path;
    }
  }
}

TEST(GuardTest, ReflectionDescribesTheServicesUnlessItIsOff) {
  const auto ask = [](const RawCall& call, const auto& fill) {
    grpc::reflection::v1::ServerReflectionRequest request;
    fill(request);
    call.Write(request.SerializeAsString());
    grpc::reflection::v1::ServerReflectionResponse response;
    EXPECT_TRUE(response.ParseFromString(call.Read()));
    return response;
  };
  const TestServer server("cpu");
  for (const char* path :
       {kReflection, "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"}) {
    const RawCall call(server.Channel(), path);
    const auto services =
        ask(call, [](auto& request) { request.set_list_services(""); }).list_services_response();
    EXPECT_EQ(services.service_size(), 5);
    for (const auto& service : services.service()) {
      const auto files =
          ask(call, [&](auto& request) { request.set_file_containing_symbol(service.name()); });
      EXPECT_EQ(files.file_descriptor_response().file_descriptor_proto_size(),
                service.name() == "normd.v1.NormService" ? 3 : 1);
    }
    EXPECT_EQ(ask(call, [](auto& request) { request.set_file_by_filename("no"); })
                  .error_response()
                  .error_code(),
              grpc::NOT_FOUND);
    call.stream->WritesDone();
    EXPECT_TRUE(call.stream->Finish().ok());
  }
  const TestServer quiet("cpu", {.reflection = false});
  EXPECT_EQ(RawCall(quiet.Channel(), kReflection).Send("").error_code(), grpc::UNIMPLEMENTED);
}

TEST(GuardTest, HealthListsEveryName) {
  const TestServer server("cpu");
  const RawCall call(server.Channel(), "/grpc.health.v1.Health/List");
  call.Write("");
  grpc::health::v1::HealthListResponse response;
  ASSERT_TRUE(response.ParseFromString(call.Read()));
  EXPECT_EQ(response.statuses_size(), 5);
  EXPECT_EQ(response.statuses().at("liveness").status(),
            grpc::health::v1::HealthCheckResponse::SERVING);
}

TEST(GuardTest, ARequestThatCanNeverFitIsNotToBeRetried) {
  const TestServer server("cpu", {.engine = {.max_message_bytes = 1024}});
  const RawCall call(server.Channel());
  EXPECT_EQ(call.Send(std::string(2000, 0)).error_code(), grpc::RESOURCE_EXHAUSTED);
  EXPECT_EQ(call.Trailer("grpc-retry-pushback-ms"), "-1");
}

TEST(GuardTest, IdentitiesPastTheBoundShareOneLabel) {
  Metrics metrics;
  for (size_t i = 0; i < Metrics::kMostIdentities + 2; ++i)
    metrics.ForIdentity(absl::StrCat("\xff\"", i)).CountCall(absl::StatusCode::kOk);
  const std::string page = metrics.Render({});
  EXPECT_THAT(page, HasSubstr(R"x(normd_identity_calls_total{identity="(other)"} 2)x"));
  EXPECT_THAT(page, HasSubstr(R"x(normd_identity_calls_total{identity="\\xff\\\"7"} 1)x"));
}

}  // namespace
}  // namespace normd::test
