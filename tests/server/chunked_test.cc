// ChunkedCall by real RPCs: through the C++ client, and message by message.

#include "tests/server/service_fixture.h"
#include "tests/support/random_example.h"

namespace normd::test {
namespace {

absl::StatusOr<Tensors> SendInChunks(const client::Client& client, const Example& example) {
  const client::Request request = example.spec.pass == Pass::kForward
                                      ? client::Request(ToRequest<v1::ForwardRequest>(example))
                                      : client::Request(ToRequest<v1::BackwardRequest>(example));
  NORMD_ASSIGN_OR_RETURN(const client::Reply reply,
                         client.Call(request, client::Chunking::kAlways));
  Tensors outputs;
  for (const Operand operand : OutputOperands()) {
    const v1::Output output = wire::ToProto(operand);
    if (reply.Find(output) == nullptr) continue;
    HostTensor& tensor = outputs[operand] = {*wire::FromProto(*reply.Find(output), "")};
    tensor.bytes.resize(tensor.spec.Bytes());
    NORMD_RETURN_IF_ERROR(reply.CopyTo(output, tensor.bytes.data(), tensor.bytes.size()));
  }
  return outputs;
}

// A float32 batch norm whose x has 4,096 bytes for each row.
Example WithRows(int64_t rows) {
  return MakeExample(Kind::kBatch, Layout::kChannelsFirst, DType::kFloat32, {rows, 4, 256},
                     Noise(1));
}

class ChunkedBackendTest : public BackendTest {};

TEST_P(ChunkedBackendTest, RandomCallsGiveTheBytesOfUnaryOnes) {
  const std::string device = GetParam() ? "cuda:0" : "cpu";
  const TestServer whole(device);
  Config config;
  // The larger tensors then take several chunks, which part in the middle of an element.
  config.engine.max_message_bytes = 9001;
  const TestServer cut_up(device, config);
  const client::Client unary = whole.Connect();
  const client::Client chunked = cut_up.Connect();
  for (int seed = 0; seed < 150; ++seed) {
    const Example example = RandomExample(seed, 5000, false);
    const absl::StatusOr<Tensors> outputs = SendInChunks(chunked, example);
    ASSERT_OK(outputs.status()) << seed;
    ASSERT_OK(CheckSameBits(*outputs, Send(unary, example).value())) << seed;
  }
}

TEST_P(ChunkedBackendTest, EveryMethodChoosesChunksBySize) {
  Config config;
  config.engine.max_message_bytes = 2 << 20;
  const TestServer cut_up(GetParam() ? "cuda:0" : "cpu", config);
  const TestServer whole(GetParam() ? "cuda:0" : "cpu");
  std::vector<client::Progress> steps;
  const client::Client client =
      cut_up.Connect({.on_progress = [&](const auto& step) { steps.push_back(step); }});
  const client::Client unary = whole.Connect({.connections = 0});
  const Example example = WithRows(2048);
  EXPECT_OK(CheckSameBits(Send(client, example).value(), Send(unary, example).value()));
  EXPECT_FALSE(steps.back().sending);
  EXPECT_EQ(steps.back().done_bytes, steps.back().total_bytes);
  EXPECT_EQ(cut_up.Metric(R"(normd_requests_total{code="OK",kind="batch",method="Forward"})"), 1);

  const auto moments = ToRequest<v1::ComputeMomentsRequest>(example);
  const v1::Moments shard = client.ComputeMoments(moments).value().moments();
  EXPECT_EQ(shard.SerializeAsString(),
            unary.ComputeMoments(moments).value().moments().SerializeAsString());
  auto sums = ToRequest<v1::ComputeGradientSumsRequest>(example);
  *sums.mutable_dy() = sums.x();
  *sums.add_moments() = shard;
  EXPECT_EQ(client.ComputeGradientSums(sums).value().gradient_sums().SerializeAsString(),
            unary.ComputeGradientSums(sums).value().gradient_sums().SerializeAsString());
  EXPECT_THAT(Send(cut_up.Connect({.connections = 0}), example).status(),
              FailsWith(absl::StatusCode::kResourceExhausted, "--max-message-bytes"));
}

INSTANTIATE_TEST_SUITE_P(, ChunkedBackendTest, testing::Bool(), BackendName);

class ChunkedTest : public testing::Test {
 protected:
  struct Stream : RawCall {
    Stream(const TestServer& server, const v1::ChunkedCallRequest& start)
        : RawCall(server.Channel(), "/normd.v1.NormService/ChunkedCall") {
      Write(start.SerializeAsString());
      v1::ChunkedCallResponse response;
      EXPECT_TRUE(response.ParseFromString(Read()));
      join.set_join(response.accepted().id());
    }

    void Chunk(int64_t offset, size_t bytes, const char* tensor = "x") const {
      v1::ChunkedCallRequest chunk;
      chunk.set_tensor(tensor);
      chunk.set_offset(offset);
      chunk.set_data(std::string(bytes, 1));
      Write(chunk.SerializeAsString());
    }

    absl::Status End() const {
      stream->WritesDone();
      while (!Read().empty()) {
      }
      const grpc::Status status = stream->Finish();
      return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
    }

    v1::ChunkedCallRequest join;
  };

  static v1::ChunkedCallRequest Start(int64_t rows = 1) {
    v1::ChunkedCallRequest start;
    *start.mutable_forward() = ToRequest<v1::ForwardRequest>(WithRows(rows));
    start.mutable_forward()->mutable_x()->clear_data();
    return start;
  }

  static void ExpectNothingHeld(const TestServer& server) {
    for (const char* series :
         {"normd_inflight_bytes", "normd_queued_bytes", "normd_resident_bytes"})
      EXPECT_TRUE(Eventually([&] { return server.Metric(series) == 0; })) << series;
  }

  Turnstile turnstile_;
  Faults faults_;
  Config config_ = WithFakeDevice(turnstile_, faults_);
};

TEST_F(ChunkedTest, ABadChunkFailsEveryStreamAndNamesItsFault) {
  const TestServer server("fake", config_);
  struct Bad {
    int64_t offset;
    size_t bytes;
    const char* tensor;
    const char* text;
  };
  for (const Bad& bad : std::vector<Bad>{
           {1024, 1024, "x", "overlaps the chunk at offset 1024"},
           {0, 1025, "x", "overlaps the chunk at offset"},
           {2047, 2049, "x", "overlaps the chunk at offset"},
           {0, 4096, "x", "overlaps the chunk at offset"},
           {2048, 2049, "x", "lies outside the tensor's 4096 bytes"},
           {-1024, 1024, "x", "lies outside"},
           {std::numeric_limits<int64_t>::max(), 1024, "x", "lies outside"},
           {0, 511, "x", "is too short"},
           {0, 0, "x", "is too short"},
           {0, 4096, "residual", "a tensor that the request lacks"},
           {0, 4096, "y\n", "expected the name of an input"},
           {2048, 2048, "x", "the chunks of x hold 3072 bytes; its shape needs 4096"}}) {
    const Stream first(server, Start());
    const Stream second(server, first.join);
    first.Chunk(1024, 1024);
    second.Chunk(bad.offset, bad.bytes, bad.tensor);
    first.stream->WritesDone();
    const absl::Status status = second.End();
    EXPECT_THAT(status, FailsWith(absl::StatusCode::kInvalidArgument, bad.text));
    while (!first.Read().empty()) {
    }
    EXPECT_EQ(first.stream->Finish().error_message(), status.message());
  }
  EXPECT_EQ(server.Metric(
                R"(normd_requests_total{code="INVALID_ARGUMENT",kind="batch",method="Forward"})"),
            12);
  ExpectNothingHeld(server);
}

TEST_F(ChunkedTest, MessagesOutOfTurnAreRefused) {
  const TestServer server("fake", config_);
  const auto invalid = [](const char* text) {
    return FailsWith(absl::StatusCode::kInvalidArgument, text);
  };
  EXPECT_THAT(Stream(server, {}).End(), invalid("the first message must have a request or join"));
  v1::ChunkedCallRequest start = Start();
  const Stream twice(server, start);
  twice.Write(start.SerializeAsString());
  EXPECT_THAT(twice.End(), invalid("a later message has a request"));
  EXPECT_THAT(Stream(server, twice.join).End(),
              FailsWith(absl::StatusCode::kNotFound, "join names no call"));
  start.mutable_forward()->mutable_x()->clear_dtype();
  EXPECT_THAT(Stream(server, start).End(), invalid("x.dtype is unset"));

  std::list<Stream> streams;
  streams.emplace_back(server, Start());
  while (streams.size() < 16) streams.emplace_back(server, streams.front().join);
  EXPECT_THAT(Stream(server, streams.front().join).End(), invalid("already has 16 streams"));
  streams.clear();
  ExpectNothingHeld(server);
}

TEST_F(ChunkedTest, ACutAtAnyStageLeavesNothingBehind) {
  const TestServer server("fake", config_);
  v1::ChunkedCallRequest start = Start(2048);
  v1::Placement& placement = *start.mutable_forward()->add_placements();
  placement.set_output(v1::OUTPUT_SAVED_MEAN);
  placement.mutable_keep();
  for (int trial = 0; trial < 12; ++trial) {
    Stream first(server, start);
    Stream second(server, first.join);
    Stream& cut = trial % 2 == 0 ? first : second;
    const Stream& other = trial % 2 == 0 ? second : first;
    other.Chunk(0, 4 << 20);
    other.stream->WritesDone();
    if (trial % 3 > 0) cut.Chunk(4 << 20, 4 << 20);
    if (trial % 3 > 1) {
      cut.stream->WritesDone();
      ASSERT_NE(cut.Read(), "");
    }
    cut.context.TryCancel();
    // The other stream reads no chunk until the server has seen the cut.
    ASSERT_TRUE(Eventually([&] { return server.Metric("normd_resident_bytes") == 0; }));
    while (!other.Read().empty()) {
    }
    EXPECT_EQ(other.stream->Finish().error_code(), grpc::StatusCode::CANCELLED) << trial;
  }
  ExpectNothingHeld(server);
  EXPECT_TRUE(Eventually([&] {
    return server.Metric(
               R"(normd_requests_total{code="CANCELLED",kind="batch",method="Forward"})") == 12;
  }));
}

TEST_F(ChunkedTest, ACallerThatDripsOrStallsMeetsTheArrivalTimeout) {
  config_.arrival.timeout = std::chrono::milliseconds(400);
  const TestServer server("fake", config_);
  const Stream stalled(server, Start());
  const Stream dripping(server, Start());
  for (int64_t offset = 0; offset < 4096; offset += 512) {
    dripping.Chunk(offset, 512);
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
  EXPECT_THAT(dripping.End(), FailsWith(absl::StatusCode::kDeadlineExceeded, "--arrival-timeout"));
  ExpectNothingHeld(server);
}

TEST_F(ChunkedTest, CallsWaitTheirTurnForMemoryAndNeedNoSpareStream) {
  config_.rpc.max_streams = 0;
  const TestServer server("fake", config_);
  const Example example = WithRows(4096);
  const Tensors expected = Send(server.Connect({.connections = 0}), example).value();
  std::vector<std::jthread> callers;
  callers.reserve(4);
  for (int i = 0; i < 4; ++i)
    callers.emplace_back(
        [&] { EXPECT_OK(CheckSameBits(Send(server.Connect(), example).value(), expected)); });
}

}  // namespace
}  // namespace normd::test
