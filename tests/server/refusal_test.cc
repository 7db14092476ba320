// What only a real RPC can get wrong.

#include "tests/server/service_fixture.h"
#include "wire/shards.h"

namespace normd::test {
namespace {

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
      {"x has more than one of data", [](R& r) { r.mutable_x()->set_handle("h"); }},
      {"placements.output is unset", [](R& r) { r.add_placements(); }},
      {"the placement of y is empty", [](R& r) { r.add_placements()->set_output(v1::OUTPUT_Y); }},
      {"sync.group_id has 0 bytes", [](R& r) { r.mutable_sync()->set_size(1); }},
      {"moments[1] has 3 channels", [](R& r) { AddMoments(r, 2, 2), AddMoments(r, 2, 3); }},
      {"moments has 3 channels; expected the 2 of x", [](R& r) { AddMoments(r, 2, 3); }},
      {"expected every rank, this one too", [](R& r) { AddMoments(r, 1, 2); }},
  };
  const TestServer server("cpu");
  const client::Client client = server.Connect();
  for (const auto& [text, spoil] : cases) {
    v1::ForwardRequest request = SmallRequest();
    spoil(request);
    EXPECT_THAT(client.Forward(request).status(),
                FailsWith(absl::StatusCode::kInvalidArgument, text))
        << text;
  }
  EXPECT_OK(client.Forward(SmallRequest()).status());
  EXPECT_EQ(server.Metric(
                R"(normd_requests_total{code="INVALID_ARGUMENT",kind="none",method="Forward"})"),
            5);
}

TEST(RefusalTest, AnAbsentRankIsNamedWithinTheDeadline) {
  const TestServer server("cpu");
  v1::ForwardRequest request = SmallRequest();
  request.mutable_sync()->set_group_id("net");
  request.mutable_sync()->set_size(2);
  EXPECT_THAT(client::Client(server.address(), {std::chrono::seconds(1)}).Forward(request).status(),
              FailsWith(absl::StatusCode::kDeadlineExceeded, "rank 1 of 2 did not come"));
}

TEST(RefusalTest, ACallerThatNeverSendsLosesItsSlot) {
  const TestServer server("cpu", {.arrival = {1, 1, std::chrono::milliseconds(200)}});
  const RawCall silent(server.Channel());
  RawCall impatient(server.Channel());
  impatient.context.TryCancel();
  EXPECT_OK(server.Connect().Forward(SmallRequest()).status());
  EXPECT_THAT(silent.stream->Finish().error_message(), testing::HasSubstr("--arrival-timeout"));
}

TEST(RefusalTest, DamagedBytesNeverCrashTheServer) {
  const TestServer server("cpu", {.engine = {.max_message_bytes = 1 << 20}});
  std::mt19937 random(1);
  int refused = 0;
  for (int i = 0; i < Thinned(500); ++i) {
    std::string bytes = SmallRequest().SerializeAsString();
    for (int j = 0; j <= i % 3; ++j) bytes[random() % bytes.size()] = static_cast<char>(random());
    const grpc::StatusCode code = RawCall(server.Channel()).Send(bytes).error_code();
    ASSERT_THAT(code, testing::AnyOf(grpc::OK, grpc::INVALID_ARGUMENT, grpc::RESOURCE_EXHAUSTED,
                                     grpc::NOT_FOUND));
    refused += code == grpc::OK ? 0 : 1;
  }
  EXPECT_GT(refused, 0);
}

}  // namespace
}  // namespace normd::test
