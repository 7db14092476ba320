#include <spdlog/sinks/ringbuffer_sink.h>

#include <nlohmann/json.hpp>

#include "tests/server/service_fixture.h"
#include "tests/support/scratch.h"

namespace normd::test {
namespace {

using absl::StatusCode;
using testing::HasSubstr;
using testing::Not;

class SecurityTest : public testing::Test {
 protected:
  void SetUp() override {
    log::Configure(true, log::Level::warn);
    sink_->set_pattern("{%v}");
    spdlog::default_logger()->sinks() = {sink_};
  }
  void TearDown() override { log::Configure(false, log::Level::warn); }

  std::string Log() const {
    log::Flush();
    return absl::StrJoin(sink_->last_formatted(), "");
  }

  // A self-signed NAME.crt, and NAME.key.
  void Issue(const std::string& name, const std::string& host) const {
    const std::string command = absl::StrCat(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=",
        name, " -addext subjectAltName=DNS:", host, " -keyout ", files_.Path(name), ".key -out ",
        files_.Path(name), ".crt 2>/dev/null");
    // NOLINTNEXTLINE(concurrency-mt-unsafe,bugprone-command-processor)
    ASSERT_EQ(std::system(command.c_str()), 0);
  }

  void Install(const std::string& certificate, const std::string& key) const {
    files_.Write("live.crt", files_.Read(certificate + ".crt"));
    files_.Write("live.key", files_.Read(key + ".key"));
  }

  client::Options Trusting(const std::string& server, const std::string& self = "") const {
    client::Options options{
        .retries = 0,
        .tls = {.enabled = true, .ca = files_.Read(server + ".crt"), .server_name = "normd.test"}};
    if (!self.empty())
      std::tie(options.tls.certificate, options.tls.key) =
          std::pair(files_.Read(self + ".crt"), files_.Read(self + ".key"));
    return options;
  }

  Config WithTls() const {
    Issue("one", "normd.test");
    Install("one", "one");
    return {.health_listen = "127.0.0.1:0",
            .security = {files_.Path("live.crt"), files_.Path("live.key")}};
  }

  Scratch files_;
  std::shared_ptr<spdlog::sinks::ringbuffer_sink_mt> sink_ =
      std::make_shared<spdlog::sinks::ringbuffer_sink_mt>(1000);
};

TEST_F(SecurityTest, TheProbesPortHasHealthAlone) {
  TestServer server("cpu", WithTls());
  EXPECT_OK(server.Connect(Trusting("one")).Forward(SmallRequest()).status());
  EXPECT_EQ(server.Connect({.retries = 0}).Forward(SmallRequest()).status().code(),
            StatusCode::kUnavailable);
  const auto probes = Channel(server.raw().health_address());
  EXPECT_EQ(CheckHealth(probes, "readiness"), "SERVING");
  for (const char* path : {"/normd.v1.NormService/Forward", "/normd.v1.NormService/Download",
                           "/inference.GRPCInferenceService/ModelInfer"})
    EXPECT_EQ(RawCall(probes, path).Send("").error_code(), grpc::UNIMPLEMENTED) << path;
}

TEST_F(SecurityTest, CertificatesReloadAndABadPairKeepsTheLastGoodOne) {
  const Config config = WithTls();
  const TestServer server("cpu", config);
  Issue("two", "normd.test");
  Install("two", "one");
  EXPECT_TRUE(Eventually([&] { return absl::StrContains(Log(), "is not the key of"); }));
  EXPECT_EQ(server.Metric(R"(normd_reload_failed{files="tls"})"), 1);
  EXPECT_THAT(security::Tls::Open(config.security).status(),
              FailsWith(StatusCode::kInvalidArgument, "--tls-key"));
  EXPECT_OK(server.Connect(Trusting("one")).GetServerInfo().status());
  Install("two", "two");
  EXPECT_TRUE(Eventually([&] { return server.Connect(Trusting("two")).GetServerInfo().ok(); }));
  EXPECT_FALSE(server.Connect(Trusting("one")).GetServerInfo().ok());
}

TEST_F(SecurityTest, AWeakOrExpiredIntermediateKeepsTheLastGoodChain) {
  const TestServer server("cpu", WithTls());
  const double expiry = server.Metric("normd_certificate_expiry_timestamp_seconds");
  EXPECT_NEAR(expiry - static_cast<double>(std::time(nullptr)), 24 * 3600, 600);
  Issue("two", "normd.test");
  for (const auto& [bits, days, fault] :
       {std::tuple(1024, 1, "is too weak"), std::tuple(2048, 0, "has expired")}) {
    const std::string name = files_.Path("intermediate");
    const std::string command =
        absl::StrCat("openssl req -newkey rsa:", bits, " -nodes -subj /CN=ca -keyout ", name,
                     ".key -out ", name, ".csr 2>/dev/null && openssl x509 -req -in ", name,
                     ".csr -days ", days, " -key ", name, ".key -out ", name, ".crt 2>/dev/null");
    // NOLINTNEXTLINE(concurrency-mt-unsafe,bugprone-command-processor)
    ASSERT_EQ(std::system(command.c_str()), 0);
    files_.Write("live.crt", files_.Read("two.crt") + files_.Read("intermediate.crt"));
    files_.Write("live.key", files_.Read("two.key"));
    const std::string said = absl::StrCat("certificate 2 of --tls-cert ", fault);
    EXPECT_TRUE(Eventually([&] { return absl::StrContains(Log(), said); })) << Log();
    EXPECT_OK(server.Connect(Trusting("one")).GetServerInfo().status());
  }
  EXPECT_EQ(server.Metric("normd_certificate_expiry_timestamp_seconds"), expiry);
}

TEST_F(SecurityTest, MutualTlsNamesTheCaller) {
  Config config = WithTls();
  for (const char* name : {"a", "b", "stranger"}) Issue(name, name);
  files_.Write("clients.crt", files_.Read("a.crt") + files_.Read("b.crt"));
  config.security.tls_client_ca = files_.Path("clients.crt");
  const TestServer server("cpu", config);
  for (const char* self : {"", "stranger"})
    EXPECT_FALSE(server.Connect(Trusting("one", self)).GetServerInfo().ok());
  const v1::Tensor x = SmallRequest().x();
  const std::string handle =
      server.Connect(Trusting("one", "a")).Upload(x, x.data()).value().handle();
  EXPECT_OK(server.Connect(Trusting("one", "a")).Download(handle).status());
  EXPECT_EQ(server.Connect(Trusting("one", "b")).Download(handle).status().code(),
            StatusCode::kNotFound);
}

TEST_F(SecurityTest, EveryMethodNeedsATokenAndNoneIsLogged) {
  files_.Write("tokens",
               "# Callers\na secret-of-a-team-1\na secret-of-a-team-2\nb secret-of-a-team-3\n");
  const TestServer server("cpu", {.security = {.token_file = files_.Path("tokens")}});
  const auto as = [&](const char* token) { return server.Connect({.token = token}); };
  for (const char* wrong : {"secret-of-a-team-", "secret-of-a-team-11", "a"})
    EXPECT_EQ(as(wrong).GetServerInfo().status().code(), StatusCode::kUnauthenticated);
  EXPECT_THAT(as("new\nline").GetServerInfo().status(),
              FailsWith(StatusCode::kInvalidArgument, "the token"));
  const v1::Tensor x = SmallRequest().x();
  const std::string handle = as("secret-of-a-team-1").Upload(x, x.data()).value().handle();
  EXPECT_OK(as("secret-of-a-team-2").Download(handle).status());
  EXPECT_EQ(as("secret-of-a-team-3").Download(handle).status().code(), StatusCode::kNotFound);
  for (const std::string name : {"normd.v1.NormService", "inference.GRPCInferenceService"}) {
    const auto* service =
        google::protobuf::DescriptorPool::generated_pool()->FindServiceByName(name);
    for (int i = 0; i < service->method_count(); ++i) {
      const std::string path = absl::StrCat("/", name, "/", service->method(i)->name());
      EXPECT_EQ(RawCall(server.Channel(), path.c_str()).Send("").error_code(),
                grpc::UNAUTHENTICATED)
          << path;
    }
  }
  EXPECT_EQ(CheckHealth(server.Channel(), ""), "SERVING");

  files_.Write("tokens", "a secret-of-a-team-1\na secret-of-a-team-4 oops\n");
  EXPECT_TRUE(Eventually([&] { return absl::StrContains(Log(), "keeping the last good tokens"); }));
  const std::string reload_failed = R"(normd_reload_failed{files="tokens"})";
  EXPECT_EQ(server.Metric(reload_failed), 1);
  EXPECT_OK(as("secret-of-a-team-1").GetServerInfo().status());
  EXPECT_FALSE(as("secret-of-a-team-2").GetServerInfo().ok());
  EXPECT_FALSE(as("secret-of-a-team-4").GetServerInfo().ok());
  files_.Write("tokens", "a secret-of-a-team-4\n");
  EXPECT_TRUE(Eventually([&] { return as("secret-of-a-team-4").Download(handle).ok(); }));
  EXPECT_FALSE(as("secret-of-a-team-1").GetServerInfo().ok());
  EXPECT_TRUE(Eventually([&] { return server.Metric(reload_failed) == 0; }));
  EXPECT_THAT(Log(), Not(HasSubstr("secret")));
  EXPECT_THAT(Log(), Not(HasSubstr(handle)));
}

TEST_F(SecurityTest, ACallersTextStaysTextAndCannotFloodTheLog) {
  const TestServer server("cpu");
  const client::Client client = server.Connect();
  EXPECT_FALSE(client.UnregisterRegion("\"}\n\x1b[2J{}").ok());
  RawCall named(server.Channel(), "/normd.v1.NormService/Forward", "mine-\"7\"");
  EXPECT_FALSE(named.Send("").ok());
  EXPECT_EQ(named.Trailer("x-request-id"), "mine-\"7\"");
  EXPECT_TRUE(Eventually([&] { return absl::StrContains(Log(), "mine-"); }));
  const std::vector<std::string> lines = sink_->last_formatted();
  ASSERT_EQ(lines.size(), 2);
  EXPECT_THAT(nlohmann::json::parse(lines[0])["error"].get<std::string>(),
              HasSubstr(R"(\n\x1b[2J{})"));
  EXPECT_EQ(nlohmann::json::parse(lines[1])["request_id"], "mine-\"7\"");

  log::RateLimit limit;
  const Time now = Now();
  int allowed = 0;
  for (int i = 0; i < 100; ++i) allowed += limit.Allow(now) ? 1 : 0;
  EXPECT_EQ(allowed, 20);
  EXPECT_TRUE(limit.Allow(now + std::chrono::seconds(1)));
  EXPECT_THAT(Log(), HasSubstr(R"("left_out":"80")"));
}

TEST_F(SecurityTest, AnOpenAddressWithoutAuthenticationIsWarnedOf) {
  for (const char* local : {"127.0.0.1:1", "127.9.9.9:1", "localhost:1", "[::1]:1", "unix:a"})
    EXPECT_TRUE(IsLocal(local)) << local;
  for (const char* open : {"0.0.0.0:1", "[::]:1", "127.example:1"})
    EXPECT_FALSE(IsLocal(open)) << open;
  // The missing device stops it before it listens.
  EXPECT_FALSE(Server::Start({.listen = "0.0.0.0:0", .devices = "cuda:99"}).ok());
  EXPECT_THAT(Log(), HasSubstr("no authentication"));
}

}  // namespace
}  // namespace normd::test
