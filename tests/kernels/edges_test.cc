// Results at the edges of the definition, by hand.

#include <cmath>

#include "normd/kernels/elements.h"
#include "tests/support/backends.h"

namespace normd::test {
namespace {

using EdgesTest = BackendTest;
INSTANTIATE_TEST_SUITE_P(, EdgesTest, testing::Bool(), BackendName);

Filler Listed(std::vector<double> values) {
  return [values = std::move(values)](int64_t i) { return values[i % values.size()]; };
}

TEST_P(EdgesTest, AnEmptyTensorChangesNothing) {
  Example example =
      MakeExample(Kind::kBatch, Layout::kChannelsFirst, DType::kFloat32, {0, 3, 4}, Noise(1))
          .Affine({3});
  example.spec.norm.mode = Mode::kTraining;
  example.Set(kRunningMean, {DType::kFloat32, {3}}, Noise(2))
      .Set(kRunningVariance, {DType::kFloat32, {3}}, Uniform(3, 1, 2));
  for (const Tensors& outputs : Verify(example)) {
    EXPECT_EQ(outputs.at(kRunningMeanOut).bytes, example.inputs.at(kRunningMean).bytes);
    EXPECT_EQ(outputs.at(kRunningVarianceOut).bytes, example.inputs.at(kRunningVariance).bytes);
  }
  for (const Tensors& outputs : Verify(example.Backward(4))) {
    EXPECT_THAT(outputs.at(kDscale).Values().values, testing::ElementsAre(0, 0, 0));
  }
}

TEST_P(EdgesTest, NoVarianceAndNoEpsilonGiveNan) {
  Example example = MakeExample(Kind::kInstance, Layout::kChannelsFirst, DType::kFloat32,
                                {1, 2, 64}, Listed({0.3}));
  example.spec.norm.epsilon = 0;
  for (const Tensors& outputs : RunAll(example))
    EXPECT_THAT(outputs.at(kY).Values().values, testing::Each(testing::IsNan()));
}

TEST_P(EdgesTest, Int8RoundsHalfToEvenClampsAndZeroesNan) {
  Example example =
      MakeExample(Kind::kInstance, Layout::kChannelsLast, DType::kFloat16, {1, 8, 4}, Listed({1}));
  example.spec.norm.output_dtype = DType::kInt8;
  example.spec.norm.output_quant_scale = 0.5;
  example.Set(kBias, {DType::kFloat32, {8}},
              Listed({0.25, 0.75, 1.25, -0.75, 1000, -1000, NAN, -63.9}));
  for (const Tensors& outputs : RunAll(example)) {
    EXPECT_THAT(outputs.at(kY).bytes.substr(8, 8),
                testing::ElementsAre(0, 2, 2, -2, 127, -127, 0, -127));
  }
}

TEST_P(EdgesTest, TheSlopeAtZeroIsThatBelowIt) {
  for (const Activation activation : {Activation::kRelu, Activation::kLeakyRelu}) {
    Example example =
        MakeExample(Kind::kBatch, Layout::kChannelsFirst, DType::kFloat32, {16, 1}, Listed({5}));
    example.spec = {.pass = Pass::kBackward,
                    .norm = {.activation = activation},
                    .inputs = example.spec.inputs,
                    .outputs = {kDbias}};
    example.Set(kDy, {DType::kFloat32, {16, 1}}, Listed({1}));
    for (const Tensors& outputs : RunAll(example)) {
      EXPECT_NEAR(outputs.at(kDbias).Get(0), activation == Activation::kRelu ? 0 : 0.16, 1e-6);
    }
  }
}

TEST(ElementsTest, EverySixteenBitValueSurvivesTheRoundTripAndTiesGoToEven) {
  for (uint16_t bits = 0; bits < 0x7c00; ++bits) {
    const float value = Float16ToFloat(bits);
    const double next = value + reference::Ulp(DType::kFloat16, value);
    ASSERT_EQ(Float16ToFloat(bits + 1), bits == 0x7bff ? INFINITY : next);
    ASSERT_EQ(FloatToFloat16(-value), bits | 0x8000);
    ASSERT_EQ(FloatToFloat16(static_cast<float>((value + next) / 2)), bits + bits % 2);
  }
  for (uint16_t bits = 0; bits < 0x7f80; ++bits) {
    const double value = BFloat16ToFloat(bits);
    ASSERT_EQ(
        FloatToBFloat16(static_cast<float>(value + reference::Ulp(DType::kBFloat16, value) / 2)),
        bits + bits % 2);
  }
}

}  // namespace
}  // namespace normd::test
