// A whole server in this process, on loopback, and a client of it.

#ifndef TESTS_SERVER_SERVICE_FIXTURE_H_
#define TESTS_SERVER_SERVICE_FIXTURE_H_

#include <netinet/in.h>
#include <spdlog/spdlog.h>
#include <sys/socket.h>
#include <unistd.h>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "normd/client/client.h"
#include "normd/kernels/status.h"
#include "server/server.h"
#include "tests/server/fake_device.h"
#include "tests/server/raw_call.h"
#include "tests/support/backends.h"
#include "tests/support/messages.h"

namespace normd::test {

inline v1::ForwardRequest SmallRequest() {
  return ToRequest<v1::ForwardRequest>(
      MakeExample(Kind::kBatch, Layout::kChannelsFirst, DType::kFloat32, {2, 2}, Noise(1)));
}

template <typename Response>
absl::StatusOr<Tensors> ToTensors(const absl::StatusOr<Response>& response, bool with_data = true) {
  NORMD_RETURN_IF_ERROR(response.status());
  Tensors outputs;
  for (const Operand operand : OutputOperands()) {
    if (const v1::Tensor* tensor = wire::FindTensor(*response, operand)) {
      outputs[operand] = {*wire::FromProto(*tensor, ""), tensor->data()};
      if (!with_data) continue;
      NORMD_RETURN_IF_ERROR(
          outputs[operand].spec.CheckPayload(Name(operand), std::ssize(tensor->data())));
    }
  }
  return outputs;
}

inline absl::StatusOr<Tensors> Send(const client::Client& client, const Example& example,
                                    const v1::Sync* sync = nullptr) {
  const auto with_sync = [&](auto request) {
    if (sync != nullptr) *request.mutable_sync() = *sync;
    return request;
  };
  if (example.spec.pass == Pass::kForward)
    return ToTensors(client.Forward(with_sync(ToRequest<v1::ForwardRequest>(example))));
  return ToTensors(client.Backward(with_sync(ToRequest<v1::BackwardRequest>(example))));
}

// Whether `holds` comes true, given far longer than it needs.
template <typename Predicate>
bool Eventually(Predicate holds) {
  for (const Time limit = Now() + std::chrono::seconds(30); Now() < limit;) {
    if (holds()) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return false;
}

inline Config WithFakeDevice(Turnstile& turnstile, Faults& faults) {
  return {.open_devices = [&](const std::string& name, const device::DeviceOptions&) {
    device::Selection selection;
    selection.devices.push_back(std::make_unique<FakeDevice>(name, 64 << 20, turnstile, faults));
    return selection;
  }};
}

class TestServer {
 public:
  explicit TestServer(const std::string& devices, Config config = {}) {
    spdlog::set_level(spdlog::level::warn);
    config.listen = config.metrics_listen = "127.0.0.1:0";
    config.devices = devices;
    auto started = Server::Start(config);
    EXPECT_OK(started.status());
    server_ = std::move(started).value();
  }

  const std::string& address() const { return server_->address(); }
  client::Client Connect(const client::Options& options = {}) const {
    return client::Client(address(), options);
  }
  std::shared_ptr<grpc::Channel> Channel() const { return test::Channel(address()); }
  Server& raw() { return *server_; }

  // A series of /metrics, or -1 if it is absent.
  double Metric(const std::string& series) const {
    int port = 0;
    EXPECT_TRUE(absl::SimpleAtoi(server_->metrics_address().substr(sizeof("127.0.0.1")), &port));
    sockaddr_in to{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
    const int connection = socket(AF_INET, SOCK_STREAM, 0);
    EXPECT_EQ(connect(connection, reinterpret_cast<sockaddr*>(&to), sizeof(to)), 0);
    const std::string_view get = "GET /metrics HTTP/1.0\r\n\r\n";
    EXPECT_GT(write(connection, get.data(), get.size()), 0);
    std::string page;
    std::array<char, 4096> buffer{};
    for (ssize_t got = 0; (got = read(connection, buffer.data(), buffer.size())) > 0;)
      page.append(buffer.data(), got);
    close(connection);
    const size_t at = page.find("\n" + series + " ");
    return at == std::string::npos ? -1 : std::stod(page.substr(at + series.size() + 2, 30));
  }

 private:
  std::unique_ptr<Server> server_;
};

}  // namespace normd::test

#endif  // TESTS_SERVER_SERVICE_FIXTURE_H_
