// Real RPCs, end to end, on the CPU and on the GPU.

#include <future>

#include "tests/server/service_fixture.h"
#include "tests/support/random_example.h"
#include "tests/support/ranks.h"

namespace normd::test {
namespace {

class ServiceTest : public BackendTest {
 protected:
  static std::string device() { return GetParam() ? "cuda:0" : "cpu"; }
};
INSTANTIATE_TEST_SUITE_P(, ServiceTest, testing::Bool(), BackendName);

Example Mixed(int seed) {
  return RandomExample(30000 + seed, seed % 8 == 0 ? 200000 : 3000, seed % 2 == 0);
}

TEST_P(ServiceTest, RandomProblemsMeetTheBound) {
  const TestServer server(device());
  const client::Client client = server.Connect();
  for (int seed = 0; seed < Thinned(400); ++seed) {
    const Example example = Mixed(seed);
    const auto outputs = Send(client, example);
    ASSERT_OK(outputs.status()) << example.Describe();
    ASSERT_OK(Check(example.Expected(), *outputs)) << example.Describe();
  }
}

TEST_P(ServiceTest, ConcurrentCallersAreBatchedAndGetTheBytesTheyGetAlone) {
  const TestServer server(device());
  std::vector<std::pair<Example, Tensors>> alone(64);
  for (size_t i = 0; i < alone.size(); ++i) {
    alone[i].first = Mixed(static_cast<int>(i));
    alone[i].second = Send(server.Connect(), alone[i].first).value();
  }
  EXPECT_EQ(server.Metric("normd_batch_size_sum"), server.Metric("normd_batch_size_count"));
  std::vector<std::future<void>> callers(32);
  for (size_t caller = 0; caller < callers.size(); ++caller) {
    callers[caller] = std::async(std::launch::async, [&, caller] {
      const client::Client client = server.Connect();
      for (int i = 0; i < Thinned(100); ++i) {
        const auto& [example, expected] = alone[(caller * 7 + i) % alone.size()];
        ASSERT_OK(CheckSameBits(expected, Send(client, example).value_or(Tensors())))
            << example.Describe();
      }
    });
  }
  callers.clear();
  const double batches = server.Metric("normd_batch_size_count");
  RecordProperty("mean_batch_size",
                 std::to_string(server.Metric("normd_batch_size_sum") / batches));
  EXPECT_LT(server.Metric("normd_batch_size_bucket{le=\"1\"}"), batches);
  EXPECT_EQ(server.Metric("normd_batch_size_sum"), 64 + 32 * Thinned(100));
}

TEST_P(ServiceTest, TensorsOf256MiBWorkByDefault) {
  if (Thinned(10) < 10) GTEST_SKIP() << "thinned";
  const TestServer server(device());
  Example example = MakeExample(Kind::kInstance, Layout::kChannelsFirst, DType::kFloat32,
                                {1, 4, 1 << 24}, [](int64_t i) { return i % 2 == 0 ? 3 : 7; });
  example.spec.norm.epsilon = 12;
  const auto forward = Send(server.Connect(), example);
  ASSERT_OK(forward.status());
  EXPECT_NEAR(forward->at(kY).Get((1 << 26) - 1), 0.5, 1e-5);
  example.spec.pass = Pass::kBackward;
  const auto backward = Send(server.Connect(), example.Set(kDy, forward->at(kY)));
  ASSERT_OK(backward.status());
  EXPECT_NEAR(backward->at(kDx).Get((1 << 26) - 1), 0.5 * 0.75 / 4, 1e-5);
}

TEST_P(ServiceTest, ValuesComeBackAsValuesAndAreCounted) {
  const TestServer server(device());
  v1::ForwardRequest request;
  request.mutable_norm()->set_kind(v1::NORM_KIND_LAYER);
  request.mutable_x()->add_shape(2);
  for (const double value : {1.0, 5.0}) request.mutable_x()->add_values(value);
  *request.mutable_bias() = client::MakeTensor({2}, {10, 20});
  const v1::ForwardResponse response = server.Connect().Forward(request).value();
  EXPECT_THAT(response.y().values(), testing::Pointwise(testing::DoubleNear(1e-4), {9.0, 21.0}));
  EXPECT_THAT(client::ToValues(response.saved_mean()).value(), testing::ElementsAre(3));
  EXPECT_EQ(response.timing().device(), device());
  EXPECT_EQ(server.Connect().GetServerInfo()->devices(0).name(), device());
  EXPECT_EQ(server.Metric(R"(normd_requests_total{code="OK",kind="layer",method="Forward"})"), 1);
  EXPECT_EQ(server.Metric("normd_request_duration_seconds_count"), 1);
  EXPECT_EQ(server.Metric(R"(normd_stage_duration_seconds_count{stage="queue"})"), 1);
}

TEST_P(ServiceTest, RanksMeetOnOneServerWithADeviceListedTwice) {
  const TestServer server(device() + "," + device(), {.device = {256 << 20, 256 << 20}});
  const client::Client client = server.Connect();
  for (const Layout layout : kLayouts) {
    for (const Example& joined : Ranks::Passes(layout, 100)) {
      const Ranks ranks(joined);
      std::array<std::future<Tensors>, 3> calls;
      for (int rank = 0; rank < 3; ++rank) {
        calls[rank] = std::async(std::launch::async, [&, rank] {
          v1::Sync sync;
          sync.set_group_id("net");
          sync.set_rank(rank);
          sync.set_size(3);
          return Send(client, ranks.examples[rank], &sync).value();
        });
      }
      EXPECT_OK(ranks.Check({calls[0].get(), calls[1].get(), calls[2].get()})) << joined.Describe();
    }
  }
}

}  // namespace
}  // namespace normd::test
