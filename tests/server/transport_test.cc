// Streams, handles and shared memory, by real RPCs on the CPU and on the GPU.

#include <future>

#include "tests/server/service_fixture.h"
#include "tests/support/random_example.h"
#include "tests/support/scratch.h"

namespace normd::test {
namespace {

class TransportTest : public BackendTest {
 protected:
  static std::string device() { return GetParam() ? "cuda:0" : "cpu"; }

  Config WithSharedMemory() const {
    Config config;
    config.engine.store.shared_memory_prefix = scratch_.Path("");
    return config;
  }

  static void Register(const client::Client& client, const std::string& name) {
    v1::RegisterRegionRequest request;
    request.set_name(name);
    request.set_shared_memory(name);
    ASSERT_OK(client.RegisterRegion(request).status());
  }

  template <typename Request>
  static Tensors Call(const client::Client& client, const Request& request) {
    if constexpr (std::is_same_v<Request, v1::ForwardRequest>) {
      return ToTensors(client.Forward(request), false).value();
    } else {
      return ToTensors(client.Backward(request), false).value();
    }
  }

  template <typename Request>
  static Tensors Lent(const client::Client& client, const Example& example) {
    auto message = ToRequest<Request>(example);
    message.mutable_x()->clear_data();
    client::Request request(std::move(message));
    const auto x = std::make_shared<std::string>(example.inputs.at(kX).bytes);
    EXPECT_OK(request.Lend("x", *x, x));
    const client::Reply reply = client.Call(request).value();
    Tensors outputs;
    for (const Operand operand : OutputOperands()) {
      const v1::Output output = wire::ToProto(operand);
      if (reply.Find(output) == nullptr) continue;
      HostTensor& tensor = outputs[operand] = {*wire::FromProto(*reply.Find(output), "")};
      tensor.bytes.resize(tensor.spec.Bytes());
      EXPECT_OK(reply.CopyTo(output, tensor.bytes.data(), tensor.bytes.size()));
    }
    return outputs;
  }

  template <typename Request>
  static Tensors Streamed(client::Stream& stream, const Example& example) {
    EXPECT_TRUE(stream.Send({{7, client::Request(ToRequest<Request>(example))}}));
    const v1::StreamResult result = stream.Receive().value().results(0);
    EXPECT_EQ(result.message(), "");
    return (result.has_forward() ? ToTensors<v1::ForwardResponse>(result.forward())
                                 : ToTensors<v1::BackwardResponse>(result.backward()))
        .value();
  }

  // Every input a handle, and every output kept.
  template <typename Request, typename Response>
  static Tensors Held(const client::Client& client, const Example& example, const Tensors& expected,
                      absl::StatusOr<Response> (client::Client::*method)(const Request&) const) {
    auto request = ToRequest<Request>(example);
    for (const auto& [operand, tensor] : example.inputs) {
      if (operand == kLengths) continue;
      // A handle would be updated, though this call does not ask for that.
      const Operand updated = operand == kRunningMean ? kRunningMeanOut : kRunningVarianceOut;
      if ((operand == kRunningMean || operand == kRunningVariance) &&
          example.spec.norm.mode == Mode::kTraining && !expected.contains(updated))
        continue;
      v1::Tensor& field = *wire::AddTensor(request, operand);
      const std::string handle = client.Upload(field, tensor.bytes).value().handle();
      field.Clear();
      field.set_handle(handle);
    }
    for (const auto& [operand, tensor] : expected) {
      v1::Placement& placement = *request.add_placements();
      placement.set_output(wire::ToProto(operand));
      placement.mutable_keep();
    }
    const Response response = (client.*method)(request).value();
    Tensors outputs;
    for (const auto& [operand, tensor] : expected) {
      const v1::Tensor whole =
          client.Download(wire::FindTensor(response, operand)->handle()).value();
      outputs[operand] = {*wire::FromProto(whole, ""), whole.data()};
    }
    return outputs;
  }

  // Every tensor in one file, each only as aligned as its type needs.
  template <typename Request>
  Tensors Shared(const client::Client& client, const Example& example, const Tensors& expected) {
    auto request = ToRequest<Request>(example);
    std::string file(8, 'x');
    std::map<Operand, size_t> offsets;
    const auto place = [&](Operand operand, const std::string& bytes, v1::RegionOffset& region) {
      region.set_name("file");
      region.set_offset(static_cast<int64_t>(offsets[operand] = file.size()));
      file += bytes + std::string(8 - bytes.size() % 8, 'x');
    };
    for (const auto& [operand, tensor] : example.inputs) {
      if (operand == kLengths) continue;
      wire::AddTensor(request, operand)->clear_data();
      place(operand, tensor.bytes, *wire::AddTensor(request, operand)->mutable_region());
    }
    for (const auto& [operand, tensor] : expected) {
      v1::Placement& placement = *request.add_placements();
      placement.set_output(wire::ToProto(operand));
      place(operand, std::string(tensor.bytes.size(), '?'), *placement.mutable_region());
    }
    scratch_.Write("file", file);
    Register(client, "file");
    Tensors outputs = Call(client, request);
    EXPECT_OK(client.UnregisterRegion("file"));
    const std::string after = scratch_.Read("file");
    for (auto& [operand, tensor] : outputs) {
      tensor.bytes = after.substr(offsets[operand], tensor.spec.Bytes());
      file.replace(offsets[operand], tensor.bytes.size(), tensor.bytes);
    }
    EXPECT_TRUE(after == file) << "bytes outside the outputs changed";
    return outputs;
  }

  template <typename Request, typename Method>
  void Compare(const client::Client& client, client::Stream& stream, const Example& example,
               Method method) {
    const Tensors expected = Send(client, example).value();
    for (const Tensors& outputs :
         {Lent<Request>(client, example), Streamed<Request>(stream, example),
          Held(client, example, expected, method), Shared<Request>(client, example, expected)}) {
      ASSERT_OK(CheckSameBits(expected, outputs)) << example.Describe();
    }
  }

  Scratch scratch_{"/dev/shm"};
};
INSTANTIATE_TEST_SUITE_P(, TransportTest, testing::Bool(), BackendName);

TEST_P(TransportTest, EveryTransportGivesTheSameBytes) {
  Config config = WithSharedMemory();
  config.rpc.max_stream_message_bytes = 64 << 20;
  const TestServer server(device(), config);
  const client::Client client = server.Connect();
  client::Stream stream = client.OpenStream();
  for (int seed = 0; seed < Thinned(100) && !HasFailure(); ++seed) {
    const Example example =
        RandomExample(50000 + seed, seed % 3 == 0 ? 300000 : 2000, seed % 2 == 0);
    if (example.spec.pass == Pass::kForward) {
      Compare<v1::ForwardRequest>(client, stream, example, &client::Client::Forward);
    } else {
      Compare<v1::BackwardRequest>(client, stream, example, &client::Client::Backward);
    }
  }
}

TEST_P(TransportTest, AFileThatShrinksAndGrowsAgainIsReadAfresh) {
  const TestServer server(device(), WithSharedMemory());
  const client::Client client = server.Connect();
  const auto large = [](int seed) {
    return MakeExample(Kind::kLayer, Layout::kChannelsFirst, DType::kFloat32, {256, 1024},
                       Noise(seed));
  };
  auto request = ToRequest<v1::ForwardRequest>(large(1));
  scratch_.Write("file", request.x().data());
  Register(client, "file");
  request.mutable_x()->clear_data();
  request.mutable_x()->mutable_region()->set_name("file");
  for (const int seed : {2, 3}) {
    scratch_.Write("file", "");
    EXPECT_THAT(client.Forward(request).status(),
                FailsWith(absl::StatusCode::kFailedPrecondition, "has shrunk"));
    scratch_.Write("file", large(seed).inputs.at(kX).bytes);
    EXPECT_OK(CheckSameBits(Send(client, large(seed)).value(), Call(client, request)));
  }
}

TEST_P(TransportTest, ATensorPastProtobufsLimitGoesUpThroughGroupNormAndBack) {
  if (Thinned(10) < 10) GTEST_SKIP() << "thinned";
  // 5 GiB on a GPU. On the CPU all three copies share this machine, so 2.25.
  const int64_t samples = GetParam() ? 20 : 9;
  constexpr int64_t kSample = int64_t{1} << 26;
  Config config;
  config.engine.store.max_resident_bytes = size_t{11} << 30;
  const TestServer server(device(), config);
  const client::Client client = server.Connect();
  std::vector<float> values(samples * kSample);
  // Each sample has its own mean, and its own distance from it.
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const int64_t sample = i / kSample;
    values[i] = static_cast<float>(sample + (i % 2 == 0 ? -1 : 1) * (sample + 1));
  }
  v1::ForwardRequest request;
  request.mutable_norm()->set_kind(v1::NORM_KIND_GROUP);
  request.mutable_norm()->set_groups(4);
  request.mutable_norm()->set_epsilon(9);
  wire::Describe({DType::kFloat32, {samples, 16, kSample / 16}}, *request.mutable_x());
  const size_t bytes = values.size() * sizeof(float);
  *request.mutable_x() =
      client.Upload(request.x(), {reinterpret_cast<const char*>(values.data()), bytes}).value();
  request.add_placements()->set_output(v1::OUTPUT_Y);
  request.mutable_placements(0)->mutable_keep();
  const v1::ForwardResponse response = client.Forward(request).value();
  ASSERT_OK(client.Download(response.y().handle(), values.data(), bytes).status());
  for (int64_t sample = 0; sample < samples; ++sample) {
    const auto size =
        static_cast<float>(static_cast<double>(sample + 1) / std::hypot(sample + 1, 3));
    int64_t wrong = 0;
    for (const float* y = &values[sample * kSample]; y < &values[sample * kSample] + kSample;
         y += 2)
      wrong += std::abs(y[0] + size) < 1e-5F && std::abs(y[1] - size) < 1e-5F ? 0 : 1;
    EXPECT_EQ(wrong, 0) << sample;
  }
}

TEST(HandleTest, AnUploadMustBeWholeAndARestartForgetsIt) {
  const v1::Tensor tensor = client::MakeTensor({2}, {1, 2});
  std::string handle;
  {
    const TestServer server("cpu");
    const client::Client client = server.Connect();
    for (const char* data : {"1234567", "123456789"})
      EXPECT_THAT(client.Upload(tensor, data).status(),
                  FailsWith(absl::StatusCode::kInvalidArgument, "needs exactly 8"));
    EXPECT_EQ(server.Metric("normd_resident_bytes"), 0);
    handle = client.Upload(tensor, tensor.data())->handle();
    EXPECT_EQ(client.Download(handle)->data(), tensor.data());
    v1::RegisterRegionRequest region;
    region.set_name("r");
    region.set_shared_memory("any");
    EXPECT_THAT(client.RegisterRegion(region).status(),
                FailsWith(absl::StatusCode::kFailedPrecondition, "--allow-shared-memory"));
    region.set_cuda_ipc_handle(std::string(64, 0));
    EXPECT_THAT(client.RegisterRegion(region).status(),
                FailsWith(absl::StatusCode::kFailedPrecondition, "--allow-cuda-ipc"));
  }
  const TestServer server("cpu");
  EXPECT_NE(server.Connect().Upload(tensor, tensor.data())->handle(), handle);
  EXPECT_EQ(server.Connect().Download(handle).status().code(), absl::StatusCode::kNotFound);
  EXPECT_EQ(server.Connect().Delete(handle).code(), absl::StatusCode::kNotFound);
}

TEST(CallStreamTest, EachCallHasItsOwnStatusAndAFullStreamIsNotRead) {
  Turnstile turnstile;
  Faults faults;
  Config config = WithFakeDevice(turnstile, faults);
  config.rpc.max_stream_calls = 2;
  const TestServer server("fake", config);
  client::Stream stream = server.Connect().OpenStream();
  const client::Request good(SmallRequest());
  ASSERT_TRUE(stream.Send({{1, client::Request(v1::ForwardRequest())}, {2, good, -1}}));
  std::map<uint64_t, int> codes;
  const auto receive = [&](size_t count) {
    while (codes.size() < count) {
      const v1::CallStreamResponse response = stream.Receive().value();
      for (const v1::StreamResult& result : response.results()) codes[result.id()] = result.code();
    }
  };
  receive(2);
  turnstile.Close();
  for (const uint64_t id : {3, 4, 5, 6}) ASSERT_TRUE(stream.Send({{id, good}}));
  const double one = 16 + (16 << 10);
  EXPECT_TRUE(Eventually([&] { return server.Metric("normd_queued_bytes") == 2 * one; }));
  EXPECT_OK(server.Connect().GetServerInfo().status());
  EXPECT_EQ(server.Metric("normd_queued_bytes"), 2 * one);
  stream.CloseSend();
  turnstile.Open();
  receive(6);
  EXPECT_EQ(codes, (std::map<uint64_t, int>{{1, 3}, {2, 3}, {3, 0}, {4, 0}, {5, 0}, {6, 0}}));
  EXPECT_EQ(stream.Receive().value().results_size(), 0);
}

}  // namespace
}  // namespace normd::test
