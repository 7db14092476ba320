// Kinds of input that have broken other implementations. Each runs in both
// layouts, on every back end and tier.

#include <cmath>

#include "tests/support/backends.h"

namespace normd::test {
namespace {

class HardInputsTest : public BackendTest {
 protected:
  static void VerifyBothPasses(Example example) {
    Verify(example);
    Verify(example.Backward(77));
    Verify(example.Saved());
  }
};
INSTANTIATE_TEST_SUITE_P(, HardInputsTest, testing::Bool(), BackendName);

TEST_P(HardInputsTest, ALargeMeanDoesNotCancelTheVariance) {
  for (const Layout layout : kLayouts) {
    for (const Kind kind : {Kind::kBatch, Kind::kGroup, Kind::kInstance, Kind::kLayer}) {
      for (const double mean : {100.0, 1000.0, 10000.0}) {
        const Example example = MakeExample(kind, layout, DType::kFloat32, {2, 64, 32, 32},
                                            Noise(1, mean), kind == Kind::kGroup ? 4 : 0);
        VerifyBothPasses(Example(example).Affine(
            {kind == Kind::kLayer ? example.inputs.at(kX).spec.shape.back() : 64}));
      }
    }
  }
}

TEST_P(HardInputsTest, NorDoesAFarOutlierAnywhere) {
  for (const Layout layout : kLayouts) {
    for (const Kind kind : {Kind::kBatch, Kind::kGroup, Kind::kLayer}) {
      for (const int64_t place : {0, 1, 7, 64, 1023, 65536, 131071}) {
        Example example = MakeExample(kind, layout, DType::kFloat32, {2, 64, 32, 32}, Noise(2, 100),
                                      kind == Kind::kGroup ? 2 : 0);
        example.inputs[kX].Set(place, place % 2 == 0 ? 1e7 : -3e4);
        if (kind == Kind::kLayer) example.Affine({example.inputs.at(kX).spec.shape.back()});
        Verify(example);
      }
    }
  }
}

// Each step moves a running mean by less than its last digit.
TEST_P(HardInputsTest, ASlowRampOnALargeMean) {
  for (const Layout layout : kLayouts) {
    Verify(MakeExample(Kind::kBatch, layout, DType::kFloat32, {1, 4, 250000},
                       [](int64_t i) { return 10000 + static_cast<double>(i) * 4e-6; }));
  }
}

TEST_P(HardInputsTest, AConstantGivesExactlyTheBias) {
  std::mt19937_64 random(3);
  for (int i = 0; i < Thinned(72); ++i) {
    const DType dtype = std::array{DType::kFloat32, DType::kFloat16, DType::kBFloat16,
                                   DType::kFloat64, DType::kInt8}[i % 5];
    const int range = dtype == DType::kFloat16 || dtype == DType::kInt8 ? 8 : 125;
    const double constant =
        i == 0 ? 100 : std::ldexp(Noise(i)(0), static_cast<int>(random() % (2 * range)) - range);
    const Kind kind = std::array{Kind::kBatch, Kind::kInstance, Kind::kGroup, Kind::kLayer}[i % 4];
    const Dims shape = i == 0 ? Dims{1, 1, 3, 3}
                              : Dims{2, 1 + static_cast<int64_t>(random() % 9),
                                     1 + static_cast<int64_t>(random() % 9000)};
    Example example = MakeExample(
        kind, kLayouts[i / 4 % 2], dtype, shape, [&](int64_t) { return constant; },
        kind == Kind::kGroup ? 1 : 0);
    if (dtype == DType::kInt8) example.spec.norm.output_quant_scale = 1e-9;
    example.Set(kScale,
                {DType::kFloat32,
                 {kind == Kind::kLayer ? example.inputs.at(kX).spec.shape.back() : shape[1]}},
                Noise(5));
    for (const Tensors& outputs : Verify(example)) {
      ASSERT_THAT(outputs.at(kY).Values().values, testing::Each(0.0))
          << constant << " " << example.Describe();
    }
  }
}

TEST_P(HardInputsTest, StatisticsAreNotKeptInSixteenBits) {
  for (const Layout layout : kLayouts) {
    VerifyBothPasses(MakeExample(Kind::kInstance, layout, DType::kFloat16, {1, 2, 4, 4, 4},
                                 [](int64_t i) { return i / 2 % 2 == 0 ? 512 : -512; }));
  }
}

TEST_P(HardInputsTest, AVariancePastFloat32GivesNanOrTheRightValue) {
  for (const int64_t length : {2, 4096}) {
    for (const double size : {1e30, 3e38}) {
      const Example example =
          MakeExample(Kind::kBatch, Layout::kChannelsFirst, DType::kFloat32, {length, 1},
                      [&](int64_t i) { return i % 2 == 0 ? size : -size; });
      for (const Tensors& outputs : RunAll(example)) {
        for (int64_t i = 0; i < length; ++i) {
          ASSERT_THAT(
              outputs.at(kY).Get(i),
              testing::AnyOf(testing::IsNan(), testing::DoubleNear(i % 2 == 0 ? 1 : -1, 1e-5)));
        }
      }
    }
  }
}

TEST_P(HardInputsTest, AVarianceNearEitherEndOfFloat32IsRight) {
  for (const Layout layout : kLayouts) {
    VerifyBothPasses(
        MakeExample(Kind::kBatch, layout, DType::kFloat32, {4, 8, 3000}, Noise(4, 0, 5e18)));
    Example tiny =
        MakeExample(Kind::kBatch, layout, DType::kFloat32, {4, 8, 3000}, Noise(4, 0, 1e-25));
    tiny.spec.norm.epsilon = 0;
    Verify(tiny);
  }
}

TEST_P(HardInputsTest, ACurvedActivationAfterLargeParameters) {
  for (const Activation activation :
       {Activation::kSilu, Activation::kGelu, Activation::kGeluTanh}) {
    for (const Kind kind : {Kind::kBatch, Kind::kGroup, Kind::kLayer}) {
      Example example = MakeExample(kind, Layout::kChannelsLast, DType::kFloat32, {4, 64, 500},
                                    Noise(30), kind == Kind::kGroup ? 4 : 0);
      example.spec.norm.activation = activation;
      example.Set(kScale, {DType::kFloat32, {64}}, Uniform(31, 250, 350));
      VerifyBothPasses(example.Set(kBias, {DType::kFloat32, {64}}, Uniform(32, 250, 350)));
    }
  }
}

TEST_P(HardInputsTest, AGradientWhoseSumsPassFloat32IsNeverAWrongNumber) {
  for (const Kind kind : {Kind::kBatch, Kind::kGroup, Kind::kLayer}) {
    Example example = MakeExample(kind, Layout::kChannelsLast, DType::kFloat32, {4, 64, 500},
                                  Noise(33, 0, 1e10), kind == Kind::kGroup ? 4 : 0);
    example.Set(kScale, {DType::kFloat32, {64}}, Uniform(34, 1e9, 2e9));
    example.Backward(example.inputs.at(kX).spec, Noise(35, 0, 1e30)).spec.outputs = {kDx};
    const reference::Result result = example.Expected();
    const reference::Expectation& expected = result.outputs.at(kDx);
    for (const Tensors& outputs : RunAll(example)) {
      const std::vector<double> dx = outputs.at(kDx).Values().values;
      for (size_t i = 0; i < dx.size(); ++i) {
        if (!std::isfinite(dx[i])) continue;
        ASSERT_NEAR(dx[i], expected.array.values[i], expected.allowance[i]) << Name(kind);
      }
    }
  }
}

TEST_P(HardInputsTest, AFewVeryWideRowsWithTheirFusions) {
  for (const Dims& parameters : {Dims{100003}, Dims{2, 1, 100003}}) {
    Example example = MakeExample(Kind::kLayer, Layout::kChannelsFirst, DType::kBFloat16,
                                  {2, 3, 100003}, Noise(36, 2));
    const TensorSpec x = example.inputs.at(kX).spec;
    VerifyBothPasses(example.Affine(parameters));
    example.spec.norm.activation = Activation::kRelu;
    VerifyBothPasses(example.Set(kResidual, x, Noise(37)).Set(kAddend, x, Noise(38)));
  }
}

TEST_P(HardInputsTest, SettingsPastFloat32) {
  Example example =
      MakeExample(Kind::kBatch, Layout::kChannelsLast, DType::kFloat32, {4, 8, 300}, Noise(4));
  example.spec.norm.epsilon = 1e60;
  Verify(example);
  example.spec.norm = {.layout = Layout::kChannelsLast, .output_quant_scale = 0.05};
  Verify(example.Set(kX, {DType::kInt8, {4, 300, 8}, {}, 1e25}, Noise(5, 0, 3e26)));
}

TEST_P(HardInputsTest, GridLimitsAndOddChannelCounts) {
  for (const Layout layout : kLayouts) {
    for (const auto& [shape, groups] : std::vector<std::pair<Dims, int64_t>>{{{65536, 1, 1, 1}, 0},
                                                                             {{2, 65536}, 0},
                                                                             {{1, 65, 100, 100}, 0},
                                                                             {{1, 48, 32, 32}, 16},
                                                                             {{2, 1152, 8, 8}, 32},
                                                                             {{5, 6, 1001}, 3},
                                                                             {{3, 3, 1297}, 0}}) {
      const Kind kind = groups == 0 ? Kind::kBatch : Kind::kGroup;
      VerifyBothPasses(
          MakeExample(kind, layout, DType::kFloat16, shape, Noise(5), groups).Affine({shape[1]}));
    }
  }
}

TEST_P(HardInputsTest, DyLaidOutUnlikeX) {
  Example example =
      MakeExample(Kind::kBatch, Layout::kChannelsFirst, DType::kFloat32, {2, 3, 4, 1}, Noise(6));
  Verify(example.Affine({3}).Backward({DType::kFloat32, {2, 3, 4, 1}, {12, 1, 3, 3}}, Noise(7)));
}

TEST_P(HardInputsTest, LayerNormOverAnOuterAxisOrAVeryWideRow) {
  for (const Dims& shape : {Dims{2, 96, 49}, Dims{3, 200, 64}, Dims{3, 150000, 1}}) {
    Example example =
        MakeExample(Kind::kLayer, Layout::kChannelsFirst, DType::kFloat32, shape, Noise(19, 1000));
    example.spec.norm.axes = {1};
    example.inputs[kX].Set(0, 1e7);
    VerifyBothPasses(example.Affine({shape[1], 1}));
  }
}

// No order of these axes merges them, so the parameters and statistics are repacked too.
TEST_P(HardInputsTest, ScaleAndBiasThatVaryAlongDifferentAxes) {
  Example example = MakeExample(Kind::kLayer, Layout::kChannelsFirst, DType::kFloat16,
                                {3, 4, 5, 6, 2, 7, 3}, Noise(20));
  example.spec.norm.axes = {1, 3, 5};
  example.Set(kScale, {DType::kFloat32, {3, 4, 1, 1, 2, 7, 1}}, Noise(21));
  VerifyBothPasses(example.Set(kBias, {DType::kFloat64, {5, 6, 1, 1, 1}}, Noise(22)));
}

TEST_P(HardInputsTest, ParametersOfAnotherType) {
  for (const Layout layout : kLayouts) {
    VerifyBothPasses(MakeExample(Kind::kGroup, layout, DType::kFloat16, {2, 16, 24}, Noise(8), 4)
                         .Affine({16}, DType::kBFloat16));
  }
}

Example WithRunning(Example example, const Dims& shape, Mode mode) {
  example.spec.norm.mode = mode;
  example.Set(kRunningMean, {DType::kFloat32, shape}, Noise(9));
  return example.Set(kRunningVariance, {DType::kFloat32, shape}, Uniform(10, 0.5, 9));
}

TEST_P(HardInputsTest, OneValuePerStatisticKeepsTheRunningVarianceFinite) {
  for (const Layout layout : kLayouts) {
    const Example example =
        WithRunning(MakeExample(Kind::kBatch, layout, DType::kFloat32, {1, 8, 1, 1}, Noise(11)),
                    {8}, Mode::kTraining);
    for (const Tensors& outputs : Verify(example)) {
      EXPECT_NEAR(outputs.at(kRunningVarianceOut).Get(5),
                  0.9 * example.inputs.at(kRunningVariance).Get(5), 1e-5);
    }
  }
}

TEST_P(HardInputsTest, EachActivationHasItsOwnRunningVariance) {
  for (const Mode mode : {Mode::kTraining, Mode::kInference}) {
    Verify(WithRunning(MakeExample(Kind::kBatchPerActivation, Layout::kChannelsFirst,
                                   DType::kFloat32, {4, 2, 3, 3}, Noise(12)),
                       {2, 3, 3}, mode));
  }
}

TEST_P(HardInputsTest, FrozenStatisticsAreConstants) {
  Example example = WithRunning(
      MakeExample(Kind::kBatch, Layout::kChannelsFirst, DType::kFloat32, {4, 3}, Noise(13)), {3},
      Mode::kInference);
  const double inv_variance = 1 / std::sqrt(example.inputs.at(kRunningVariance).Get(1) + 1e-5);
  example.Affine({3}).Backward(14);
  for (const Example& form : {example, Example(example).Saved()}) {
    for (const Tensors& outputs : Verify(form)) {
      EXPECT_NEAR(outputs.at(kDx).Get(4),
                  form.inputs.at(kDy).Get(4) * form.inputs.at(kScale).Get(1) * inv_variance, 1e-5);
    }
  }
}

TEST_P(HardInputsTest, FrozenStatisticsFarFromTheData) {
  for (const Activation activation : kActivations) {
    for (const Dims& shape : {Dims{3, 4000}, Dims{2, 3000, 2}, Dims{2, 40, 300}}) {
      Example example =
          MakeExample(Kind::kBatch, Layout::kChannelsFirst, DType::kFloat32, shape, Noise(15, 500));
      example.spec.norm.activation = activation;
      example = WithRunning(example, {shape[1]}, Mode::kInference).Affine({shape[1]});
      Verify(Example(example).Backward(16));
      // This bias brings z back near 0, where the activation's slope depends on every digit of it.
      const Tensors in = example.inputs;
      example.Set(kBias, {DType::kFloat32, {shape[1]}}, [&](int64_t c) {
        return (in.at(kRunningMean).Get(c) - 500) / std::sqrt(in.at(kRunningVariance).Get(c)) *
               in.at(kScale).Get(c);
      });
      Verify(example.Backward(16));
      example.spec.outputs = {kDx};
      Verify(example);
    }
  }
}

TEST_P(HardInputsTest, NanAndInfinityStayInTheirStatisticThroughRelu) {
  for (const Layout layout : kLayouts) {
    for (const double poison : {NAN, INFINITY}) {
      for (const int64_t place : {0, 1110, 2 * 5 * 333 - 1}) {
        Example example =
            MakeExample(Kind::kBatch, layout, DType::kFloat16, {2, 5, 333}, Noise(17)).Affine({5});
        example.spec.norm.activation = Activation::kRelu;
        example.inputs[kX].Set(place, poison);
        for (const Tensors& outputs : Verify(example)) {
          EXPECT_THAT(outputs.at(kY).Values().values,
                      testing::Contains(testing::IsNan()).Times(2 * 333));
        }
        Verify(example.Backward(18));
      }
    }
  }
}

}  // namespace
}  // namespace normd::test
