// The limits that the gRPC front keeps, each just under and just over.

#include <future>

#include "tests/server/service_fixture.h"

namespace normd::test {
namespace {

using std::chrono::milliseconds;

auto Exhausts(const char* flag) { return FailsWith(absl::StatusCode::kResourceExhausted, flag); }

v1::ForwardRequest Row(int64_t length) {
  return ToRequest<v1::ForwardRequest>(MakeExample(Kind::kLayer, Layout::kChannelsFirst,
                                                   DType::kFloat32, {length},
                                                   [](int64_t i) { return i % 3; }));
}

TEST(LimitsTest, MessageBytes) {
  const size_t bytes = Row(1000).ByteSizeLong();
  const TestServer server("cpu", {.engine = {.max_message_bytes = bytes}});
  EXPECT_OK(server.Connect().Forward(Row(1000)).status());
  EXPECT_THAT(server.Connect().Forward(Row(1001)).status(), Exhausts("--max-message-bytes"));
  EXPECT_EQ(server.Connect().GetServerInfo()->limits().max_message_bytes(), bytes);
  EXPECT_EQ(server.Metric(
                R"(normd_requests_total{code="RESOURCE_EXHAUSTED",kind="none",method="Forward"})"),
            1);
}

TEST(LimitsTest, PaddingCountsAsQueuedBytes) {
  const TestServer server("cpu", {.engine = {.max_queued_bytes = 1 << 20}});
  v1::ForwardRequest padded = SmallRequest();
  v1::ForwardRequest::GetReflection()->MutableUnknownFields(&padded)->AddLengthDelimited(
      99, std::string(1 << 20, 0));
  EXPECT_THAT(server.Connect().Forward(padded).status(), Exhausts("--max-queued-bytes"));
}

TEST(LimitsTest, GetServerInfoShowsEveryOne) {
  const v1::Limits limits = TestServer("cpu").Connect().GetServerInfo()->limits();
  std::vector<const google::protobuf::FieldDescriptor*> set;
  v1::Limits::GetReflection()->ListFields(limits, &set);
  EXPECT_EQ(set.size(), v1::Limits::descriptor()->field_count());
}

TEST(LimitsTest, StreamsAndTheirMessages) {
  const TestServer server(
      "cpu", {.rpc = {.max_streams = 2, .max_stream_calls = 2, .max_stream_message_bytes = 8192}});
  const client::Client client = server.Connect();
  const auto send = [](client::Stream& stream, int calls, int64_t length) {
    stream.Send(std::vector<client::StreamCall>(calls, {1, client::Request(Row(length))}));
    return stream.Receive().status();
  };
  std::array streams = {client.OpenStream(), client.OpenStream()};
  EXPECT_OK(send(streams[0], 1, 2036));
  EXPECT_OK(send(streams[1], 1, 1));
  EXPECT_THAT(client.OpenStream().Receive().status(), Exhausts("--max-streams"));
  EXPECT_THAT(client.Download("any").status(), Exhausts("--max-streams"));
  EXPECT_THAT(send(streams[0], 1, 2037), Exhausts("--max-stream-message-bytes"));
  EXPECT_THAT(send(streams[1], 3, 1), Exhausts("--max-stream-calls"));
  EXPECT_TRUE(Eventually([&] { return server.Metric("normd_streams") == 0; }));
  client::Stream fresh = client.OpenStream();
  EXPECT_OK(send(fresh, 2, 1));
}

TEST(LimitsTest, WaitingCallsAndWhenToRetry) {
  const TestServer server("cpu",
                          {.arrival = {.slots = 1, .slots_per_caller = 1, .max_waiting = 1}});
  const auto channel = server.Channel();
  // One takes the slot, one waits, and the last to come is refused.
  std::array<RawCall, 3> calls = {RawCall(channel), RawCall(channel), RawCall(channel)};
  const std::string refused =
      R"(normd_requests_total{code="RESOURCE_EXHAUSTED",kind="none",method="Forward"})";
  EXPECT_TRUE(Eventually([&] { return server.Metric(refused) == 1; }));
  std::vector<std::future<grpc::Status>> ends;
  ends.reserve(calls.size());
  for (RawCall& call : calls)
    ends.push_back(std::async([&] { return call.Send(SmallRequest().SerializeAsString()); }));
  int answered = 0;
  for (size_t i = 0; i < calls.size(); ++i) {
    const grpc::Status status = ends[i].get();
    answered += status.ok() ? 1 : 0;
    if (status.ok()) continue;
    EXPECT_THAT(status.error_message(), testing::HasSubstr("--max-waiting-calls"));
    EXPECT_EQ(calls[i].Trailer("grpc-retry-pushback-ms"), "100");
    EXPECT_NE(calls[i].Trailer("x-request-id"), "");
  }
  EXPECT_EQ(answered, 2);
}

TEST(LimitsTest, AnUnreadReplyIsCancelledAndItsMemoryServesOthers) {
  const TestServer server(
      "cpu", {.device = {.host_bytes = 48 << 20}, .rpc = {.reply_timeout = milliseconds(1500)}});
  const v1::ForwardRequest large = Row(4 << 20);
  RawCall deaf(server.Channel());
  deaf.Write(large.SerializeAsString());
  EXPECT_TRUE(
      Eventually([&] { return server.Metric("normd_request_duration_seconds_count") == 1; }));
  EXPECT_GT(server.Metric("normd_inflight_bytes"), 16 << 20);
  EXPECT_TRUE(Eventually([&] { return server.Metric("normd_inflight_bytes") == 0; }));
  EXPECT_OK(server.Connect().Forward(large).status());
  EXPECT_EQ(server.Metric("normd_aborted_calls_total"), 1);
  EXPECT_TRUE(Eventually([&] { return server.Metric("normd_inflight_bytes") == 0; }));
}

TEST(LimitsTest, AnUploadThatStallsIsCutOff) {
  const TestServer server("cpu", {.arrival = {.timeout = milliseconds(200)}});
  RawCall upload(server.Channel(), "/normd.v1.NormService/Upload");
  v1::UploadRequest first;
  wire::Describe({DType::kFloat32, {1000}}, *first.mutable_tensor());
  upload.Write(first.SerializeAsString());
  EXPECT_THAT(upload.stream->Finish().error_message(), testing::HasSubstr("--arrival-timeout"));
  EXPECT_TRUE(Eventually([&] { return server.Metric("normd_resident_bytes") == 0; }));
}

TEST(LimitsTest, AShortMessageCannotParseIntoAHugeOne) {
  const TestServer server("cpu");
  std::string empty_moments;
  for (int i = 0; i < 2 << 20; ++i) empty_moments.append("\x5a\x00", 2);
  EXPECT_THAT(RawCall(server.Channel()).Send(empty_moments).error_message(),
              testing::HasSubstr("list entries"));
  v1::ForwardRequest request = Row(2 << 20);
  request.mutable_x()->clear_data();
  for (int i = 0; i < 2 << 20; ++i) request.mutable_x()->add_values(1);
  EXPECT_OK(server.Connect().Forward(request).status());
}

}  // namespace
}  // namespace normd::test
