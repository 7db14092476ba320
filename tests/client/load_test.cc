#include "client/load/report.h"
#include "tests/server/service_fixture.h"

namespace normd::test {
namespace {

TEST(LoadTest, PercentilesAreWithinHalfAPercent) {
  load::Histogram odd;
  load::Histogram all;
  for (int i = 1; i <= 10000; ++i) (i % 2 == 0 ? all : odd).Add(i * 1e-5);
  all.Merge(odd);
  for (const double share : {0.5, 0.99, 0.999, 1.0})
    EXPECT_NEAR(all.Quantile(share), share * 0.1, share * 0.1 * 0.0051);
}

TEST(LoadTest, TheVerifierCatchesOneWrongElementAndAnotherCallersReply) {
  const Example example =
      MakeExample(Kind::kLayer, Layout::kChannelsFirst, DType::kFloat32, {4, 64}, Noise(1));
  const load::Item item{.message = ToRequest<v1::ForwardRequest>(example)};
  const auto passes = [](const load::Prepared& prepared, const Tensors& tensors) {
    load::Outputs outputs;
    for (const auto& [operand, tensor] : tensors) outputs[operand] = {tensor.bytes};
    return prepared.verifier->Check(outputs);
  };
  const Tensors right = test::Run({}, example).value();
  const load::Prepared prepared = load::Prepared::Create(item, 0, true).value();
  for (const double error : {0.01, std::nan("")}) {
    Tensors wrong = right;
    wrong[kY].Set(255, wrong[kY].Get(255) + error);
    EXPECT_FALSE(passes(prepared, wrong));
    EXPECT_TRUE(passes(prepared, right));
  }
  EXPECT_FALSE(passes(load::Prepared::Create(item, 1, true).value(), right));
}

TEST(LoadTest, AnOpenLoopChargesAStallToTheCallsThatItHeldUp) {
  Turnstile turnstile;
  Faults faults;
  const TestServer server("fake", WithFakeDevice(turnstile, faults));
  const std::vector<load::Item> items = {{.name = "<b>", .message = SmallRequest()},
                                         {.name = "other", .message = SmallRequest()}};
  const auto runner = load::Runner::Create(items, [&] { return server.Connect(); }, false);
  turnstile.Close();
  const int before = turnstile.arrived();
  const std::jthread stall([&] {
    turnstile.Await(before + 1);
    std::this_thread::sleep_for(std::chrono::milliseconds(600));
    turnstile.Open();
  });
  const load::Result result =
      runner->Run({.rate = 50, .seconds = 1, .warmup_seconds = 0, .allow_errors = true}).value();
  EXPECT_EQ(result.total.latency.count() + result.unsent, 50);
  // Only one call met the stall itself.
  EXPECT_GT(result.total.latency.Quantile(0.8), 0.3);
  EXPECT_THAT(load::FormatHtml({"t", {}, items}, {result}),
              testing::Not(testing::HasSubstr("<b>")));
  EXPECT_THAT(load::FormatHtml({"t", {}, items}, {result}),
              testing::HasSubstr("&lt;b&gt;: Forward of batch norm on float32 [2, 2], by unary"));
}

TEST(LoadTest, TheSeedFixesTheOrderOfAWorkload) {
  const TestServer server("cpu");
  std::vector<load::Item> items(8, {.message = SmallRequest()});
  const auto runner = load::Runner::Create(items, [&] { return server.Connect(); }, false);
  // The first call alone, which is due at once.
  const auto first_pick = [&](int seed) {
    load::Result result;
    while (result.total.answered == 0)
      result = runner->Run({.rate = 1, .seconds = 0.5, .warmup_seconds = 0, .seed = seed}).value();
    return std::find_if(result.items.begin(), result.items.end(),
                        [](const auto& item) { return item.second.answered > 0; }) -
           result.items.begin();
  };
  EXPECT_EQ(first_pick(1), first_pick(1));
  EXPECT_NE(first_pick(1), first_pick(2));
}

}  // namespace
}  // namespace normd::test
