// What only a real RPC can get wrong.

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/sync_stream.h>

#include "tests/server/service_fixture.h"

namespace normd::test {
namespace {

v1::ForwardRequest ValidRequest() {
  return ToRequest<v1::ForwardRequest>(
      MakeExample(Kind::kBatch, Layout::kChannelsFirst, DType::kFloat32, {2, 2}, Noise(1)));
}

void AddMoments(v1::ForwardRequest& request, int64_t count, int channels) {
  wire::ToProto(std::vector<Partial>(channels, {static_cast<double>(count), 0, 1}),
                *request.add_moments());
}

TEST(RefusalTest, NamesTheFieldAndLeavesTheServerWell) {
  using R = v1::ForwardRequest;
  const std::vector<std::pair<const char*, void (*)(R&)>> cases = {
      {"norm.kind is unset; expected one of NORM_KIND_BATCH", [](R& r) { r.Clear(); }},
      {"norm.layout is 9", [](R& r) { r.mutable_norm()->set_layout(static_cast<v1::Layout>(9)); }},
      {"x.dtype is -3", [](R& r) { r.mutable_x()->set_dtype(static_cast<v1::DataType>(-3)); }},
      {"x.dtype is unset", [](R& r) { r.mutable_x()->clear_dtype(); }},
      {"an entry of outputs is unset", [](R& r) { r.add_outputs(v1::OUTPUT_UNSPECIFIED); }},
      {"x.data holds 15 bytes; float32 of shape [2, 2] needs exactly 16",
       [](R& r) { r.mutable_x()->mutable_data()->pop_back(); }},
      {"x.data holds 17 bytes", [](R& r) { r.mutable_x()->mutable_data()->push_back(0); }},
      {"needs at least 44",
       [](R& r) { r.mutable_x()->add_strides(9), r.mutable_x()->add_strides(1); }},
      {"x has both data and values", [](R& r) { r.mutable_x()->add_values(1); }},
      {"x.values holds 1 numbers",
       [](R& r) { r.mutable_x()->clear_data(), r.mutable_x()->add_values(1); }},
      {"past the range of float32",
       [](R& r) { r.mutable_bias()->add_shape(1), r.mutable_bias()->add_values(1e60); }},
      {"sync.group_id has 0 bytes", [](R& r) { r.mutable_sync()->set_size(1); }},
      {"moments[1] has 3 channels", [](R& r) { AddMoments(r, 2, 2), AddMoments(r, 2, 3); }},
      {"moments has 3 channels; expected the 2 of x", [](R& r) { AddMoments(r, 2, 3); }},
      {"expected every rank, this one too", [](R& r) { AddMoments(r, 1, 2); }},
  };
  const TestServer server("cpu");
  const client::Client client = server.Connect();
  for (const auto& [text, spoil] : cases) {
    v1::ForwardRequest request = ValidRequest();
    spoil(request);
    EXPECT_THAT(client.Forward(request).status(),
                FailsWith(absl::StatusCode::kInvalidArgument, text))
        << text;
  }
  EXPECT_OK(client.Forward(ValidRequest()).status());
  EXPECT_EQ(server.Metric(
                R"(normd_requests_total{code="INVALID_ARGUMENT",kind="none",method="Forward"})"),
            3);
}

TEST(RefusalTest, AMessagePastTheLimit) {
  const TestServer server("cpu", {.engine = {.max_message_bytes = 4096}});
  const auto send = [&](int64_t length) {
    return Send(server.Connect(), MakeExample(Kind::kLayer, Layout::kChannelsFirst, DType::kFloat32,
                                              {length}, Noise(1)))
        .status();
  };
  EXPECT_THAT(send(1024), FailsWith(absl::StatusCode::kResourceExhausted, "4096"));
  EXPECT_OK(send(1000));
}

TEST(RefusalTest, AnAbsentRankIsNamedWithinTheDeadline) {
  const TestServer server("cpu");
  v1::ForwardRequest request = ValidRequest();
  request.mutable_sync()->set_group_id("net");
  request.mutable_sync()->set_size(2);
  EXPECT_THAT(client::Client(server.address(), {std::chrono::seconds(1)}).Forward(request).status(),
              FailsWith(absl::StatusCode::kDeadlineExceeded, "rank 1 of 2 did not come"));
}

// Forward as a stream of raw bytes, which the wire allows.
struct RawCall {
  explicit RawCall(const TestServer& server)
      : channel(grpc::CreateChannel(server.address(), grpc::InsecureChannelCredentials())),
        stream(
            grpc::internal::ClientReaderWriterFactory<grpc::ByteBuffer, grpc::ByteBuffer>::Create(
                channel.get(),
                {"/normd.v1.NormService/Forward", grpc::internal::RpcMethod::BIDI_STREAMING},
                &context)) {}

  grpc::Status Send(const std::string& bytes) const {
    const grpc::Slice slice(bytes);
    stream->WriteLast(grpc::ByteBuffer(&slice, 1), {});
    grpc::ByteBuffer response;
    stream->Read(&response);
    return stream->Finish();
  }

  std::shared_ptr<grpc::Channel> channel;
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>> stream;
};

TEST(RefusalTest, ACallerThatNeverSendsLosesItsSlot) {
  const TestServer server("cpu", {.arrival = {1, 1, std::chrono::milliseconds(200)}});
  const RawCall silent(server);
  RawCall impatient(server);
  impatient.context.TryCancel();
  EXPECT_OK(server.Connect().Forward(ValidRequest()).status());
  EXPECT_THAT(silent.stream->Finish().error_message(), testing::HasSubstr("--arrival-timeout"));
}

TEST(RefusalTest, DamagedBytesNeverCrashTheServer) {
  const TestServer server("cpu", {.engine = {.max_message_bytes = 1 << 20}});
  std::mt19937 random(1);
  int refused = 0;
  for (int i = 0; i < Thinned(500); ++i) {
    std::string bytes = ValidRequest().SerializeAsString();
    for (int j = 0; j <= i % 3; ++j) bytes[random() % bytes.size()] = static_cast<char>(random());
    const grpc::StatusCode code = RawCall(server).Send(bytes).error_code();
    ASSERT_THAT(code, testing::AnyOf(grpc::OK, grpc::INVALID_ARGUMENT, grpc::RESOURCE_EXHAUSTED));
    refused += code == grpc::OK ? 0 : 1;
  }
  EXPECT_GT(refused, 0);
}

}  // namespace
}  // namespace normd::test
