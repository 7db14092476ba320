// The reference and the check are themselves checked.

#include <cmath>
#include <numeric>

#include "tests/support/backends.h"
#include "tests/support/random_example.h"

namespace normd::test {
namespace {

TEST(ReferenceTest, MatchesAWorkedExample) {
  // Channel 0 holds 1, 3, 5, 7: mean 4 and variance 5.
  Example example = MakeExample(Kind::kBatch, Layout::kChannelsLast, DType::kFloat64, {2, 2, 2},
                                [](int64_t i) { return static_cast<double>(i + 1); });
  example.spec.norm = {
      .layout = Layout::kChannelsLast, .epsilon = 4, .mode = Mode::kTraining, .momentum = 0.25};
  for (const Operand operand : {kScale, kBias, kRunningMean, kRunningVariance}) {
    example.Set(operand, {DType::kFloat64, {2}}, [](int64_t) { return 2; });
  }
  const auto outputs = example.Expected().outputs;
  EXPECT_DOUBLE_EQ(outputs.at(kY).array.values[6], 4);
  EXPECT_DOUBLE_EQ(outputs.at(kSavedInvVarianceOut).array.values[0], 1.0 / 3);
  EXPECT_DOUBLE_EQ(outputs.at(kRunningMeanOut).array.values[0], 2.5);
  EXPECT_DOUBLE_EQ(outputs.at(kRunningVarianceOut).array.values[0], 1.5 + 5.0 / 3);
}

TEST(ReferenceTest, GradientsMatchFiniteDifferences) {
  int compared = 0;
  for (int seed = 0; seed < 600; ++seed) {
    Example example = RandomExample(seed, 40, false);
    if (example.spec.pass != Pass::kBackward || example.inputs.contains(kSavedInvVariance))
      continue;
    example.spec.norm.epsilon = 0.01;
    // A sum that was rounded would have no slope.
    example.spec.inputs[kX] = {DType::kFloat64};
    if (!example.inputs.contains(kAddend)) example.Remove(kDsum);
    // A random y is not the one that these inputs give.
    example.Remove(kSavedY);
    reference::Inputs inputs;
    for (const auto& [operand, tensor] : example.inputs) inputs[operand] = tensor.Values();
    const reference::Result gradients = reference::Compute(example.spec, inputs, false);
    if (!gradients.near_kink.empty()) continue;
    example.spec.pass = Pass::kForward;
    const auto loss = [&] {
      const reference::Result result = reference::Compute(example.spec, inputs, true);
      double total = 0;
      for (const auto& [out, gradient] : {std::pair{kY, kDy}, {kSum, kDsum}}) {
        if (!inputs.contains(gradient)) continue;
        const std::vector<double>& values = result.outputs.at(out).array.values;
        // Where an output is padding, its gradient is NaN.
        total += std::inner_product(values.begin(), values.end(),
                                    inputs.at(gradient).values.begin(), 0.0, std::plus(),
                                    [](double a, double b) { return a == 0 ? 0 : a * b; });
      }
      return total;
    };
    for (const auto& [in, out] : {std::pair{kX, kDx},
                                  {kScale, kDscale},
                                  {kBias, kDbias},
                                  {kResidual, kDresidual},
                                  {kAddend, kDaddend}}) {
      for (size_t i = 0; inputs.contains(in) && i < inputs[in].values.size(); i += 3, ++compared) {
        constexpr double kStep = 1e-7;
        const double value = inputs[in].values[i];
        inputs[in].values[i] = value + kStep;
        const double above = loss();
        inputs[in].values[i] = value - kStep;
        const double slope = (above - loss()) / (2 * kStep);
        inputs[in].values[i] = value;
        ASSERT_NEAR(gradients.outputs.at(out).array.values[i], slope, 1e-4 * (1 + std::abs(slope)))
            << Name(out) << i << " " << example.Describe();
      }
    }
  }
  EXPECT_GT(compared, 1000);
}

TEST(ReferenceTest, TheCheckCatchesSmallErrorsAndNan) {
  const Example example =
      MakeExample(Kind::kInstance, Layout::kChannelsFirst, DType::kFloat32, {2, 3, 50}, Noise(1));
  const Tensors right = *test::Run({}, example);
  EXPECT_OK(Check(example.Expected(), right));
  for (const double error : {1e-4, double{NAN}}) {
    Tensors wrong = right;
    wrong[kY].Set(299, wrong[kY].Get(299) + error);
    EXPECT_FALSE(Check(example.Expected(), wrong).ok());
  }
}

}  // namespace
}  // namespace normd::test
