// What random problems do not show of the addend, scale_offset, GELU and lengths.

#include <cmath>

#include "tests/support/backends.h"

namespace normd::test {
namespace {

using FusionsTest = BackendTest;
INSTANTIATE_TEST_SUITE_P(, FusionsTest, testing::Bool(), BackendName);

constexpr int64_t kPaddedChannels = 6;
constexpr int64_t kPaddedSteps = 701;

// Keeps the listed (sample, step) pairs of a row-major [N, C, T] or [N, T, C], as one sample.
std::vector<double> Gathered(const HostTensor& tensor, Layout layout,
                             const std::vector<std::pair<int64_t, int64_t>>& steps) {
  const int64_t count = std::ssize(steps);
  std::vector<double> values(count * kPaddedChannels);
  for (int64_t i = 0; i < count; ++i) {
    const auto [n, t] = steps[i];
    for (int64_t c = 0; c < kPaddedChannels; ++c) {
      if (layout == Layout::kChannelsLast) {
        values[i * kPaddedChannels + c] = tensor.Get((n * kPaddedSteps + t) * kPaddedChannels + c);
      } else {
        values[c * count + i] = tensor.Get((n * kPaddedChannels + c) * kPaddedSteps + t);
      }
    }
  }
  return values;
}

Example PaddedExample(Kind kind, Layout layout, bool backward,
                      const std::vector<int64_t>& lengths) {
  Example example = MakeExample(kind, layout, DType::kFloat32,
                                {std::ssize(lengths), kPaddedChannels, kPaddedSteps}, Noise(1, 3),
                                kind == Kind::kGroup ? 2 : 0);
  example.Affine({kPaddedChannels}).spec.norm.activation = Activation::kGelu;
  if (backward) example.Backward(2);
  return example.Pad(lengths);
}

// The reference is asked only about tensors with no padding, so this does not rest on its lengths.
TEST_P(FusionsTest, APaddedBatchMatchesItsSamplesAloneOrJoined) {
  const std::vector<int64_t> lengths = {0, kPaddedSteps, 9, 350};
  for (const Kind kind : {Kind::kBatch, Kind::kGroup, Kind::kInstance}) {
    std::vector<std::vector<std::pair<int64_t, int64_t>>> parts(1);
    for (int64_t n = 1; n < std::ssize(lengths); ++n) {
      if (kind != Kind::kBatch && n > 1) parts.emplace_back();
      for (int64_t t = 0; t < lengths[n]; ++t) parts.back().emplace_back(n, t);
    }
    for (const Layout layout : kLayouts) {
      for (const Operand out : {kY, kDx}) {
        const Example padded = PaddedExample(kind, layout, out == kDx, lengths);
        const std::vector<Tensors> tiers = Verify(padded);
        for (const auto& steps : parts) {
          const auto cut = [&](const HostTensor& tensor) {
            const std::vector<double> values = Gathered(tensor, layout, steps);
            return MakeExample(kind, layout, DType::kFloat32,
                               {1, kPaddedChannels, std::ssize(steps)},
                               [&](int64_t i) { return values[i]; })
                .inputs.at(kX);
          };
          Example alone = padded;
          alone.Remove(kLengths).Set(kX, cut(padded.inputs.at(kX))).spec.outputs = {out};
          if (out == kDx) alone.Set(kDy, cut(padded.inputs.at(kDy)));
          for (const Tensors& outputs : tiers)
            EXPECT_OK(Check(alone.Expected(), {{out, cut(outputs.at(out))}})) << padded.Describe();
        }
      }
    }
  }
}

TEST_P(FusionsTest, ABadLengthMakesNanOfItsSampleAlone) {
  for (const Layout layout : kLayouts) {
    for (const int64_t bad : {int64_t{-1}, kPaddedSteps + 1, (int64_t{1} << 40) + 5}) {
      for (const Operand out : {kY, kDx}) {
        const Example good = PaddedExample(Kind::kInstance, layout, out == kDx, {kPaddedSteps, 30});
        Example spoiled = good;
        spoiled.inputs[kLengths].Set(0, static_cast<double>(bad));
        reference::Result expected = good.Expected();
        std::fill_n(expected.outputs[out].array.values.begin(), kPaddedChannels * kPaddedSteps,
                    NAN);
        expected.promised = {out};
        spoiled.spec.outputs = {out};
        for (const Tensors& outputs : RunAll(spoiled)) EXPECT_OK(Check(expected, outputs));
      }
    }
  }
}

TEST_P(FusionsTest, ABatchMayHaveMoreSamplesThanABlockHasThreads) {
  std::vector<int64_t> lengths(1100);
  for (int64_t n = 0; n < std::ssize(lengths); ++n) lengths[n] = n * 7 % 13;
  for (const Layout layout : kLayouts) {
    Example example =
        MakeExample(Kind::kBatch, layout, DType::kFloat16, {std::ssize(lengths), 3, 12}, Noise(1));
    Verify(Example(example).Pad(lengths));
    Verify(example.Backward(2).Pad(lengths));
  }
}

// With 22 channels last, neighbouring rows start at different places in a packet.
TEST_P(FusionsTest, AnEmbeddingOfAnyTypeReachesEveryRowOfItsChannel) {
  for (const Layout layout : kLayouts) {
    for (const int64_t channels : {22, 24}) {
      for (const DType dtype : {DType::kFloat16, DType::kFloat32}) {
        Example example =
            MakeExample(Kind::kGroup, layout, DType::kFloat16, {2, channels, 203}, Noise(1), 2);
        const Dims shape =
            layout == Layout::kChannelsLast ? Dims{2, 1, channels} : Dims{2, channels, 1};
        example.Affine({channels}).Set(kAddend, {dtype, shape}, Noise(3));
        Verify(example);
        Verify(example.Backward(2));
      }
    }
  }
}

TEST_P(FusionsTest, TheSumIsRoundedOnceToTheTypeOfX) {
  // The first sum lies just above a tie of float16, and float32 cannot tell it from that tie.
  const std::pair<DType, double> cases[] = {{DType::kFloat64, 1 + 0x1p-10}, {DType::kFloat32, 1}};
  for (const auto& [dtype, sum] : cases) {
    Example example = MakeExample(Kind::kRms, Layout::kChannelsFirst, DType::kFloat16, {40, 256},
                                  [](int64_t) { return 1; });
    example.Set(kAddend, {dtype, {1, 256}}, [](int64_t) { return 0x1p-11 + 0x1p-30; });
    example.spec.outputs = {kY, kSum};
    for (const Tensors& outputs : Verify(example))
      EXPECT_THAT(outputs.at(kSum).Values().values, testing::Each(sum));
  }
}

TEST_P(FusionsTest, GeluIsRightFromTheMiddleToFarOut) {
  for (const Activation activation : {Activation::kGelu, Activation::kGeluTanh}) {
    for (const double scale : {0.01, 3.0, 30.0, 1e25}) {
      Example example =
          MakeExample(Kind::kLayer, Layout::kChannelsFirst, DType::kFloat32, {8, 1024}, Noise(3));
      example.Set(kScale, {DType::kFloat32, {1024}}, [&](int64_t) { return scale; });
      example.spec.norm.activation = activation;
      Verify(example);
      Verify(example.Backward(4));
    }
  }
}

TEST(FusionsProblemTest, BadFieldsAreNamed) {
  const auto refusal = [](Kind kind, const Dims& x, Operand operand, const TensorSpec& tensor) {
    ProblemSpec spec{.norm = {.kind = kind}};
    spec.inputs[kX] = {DType::kFloat32, x};
    spec.inputs[operand] = tensor;
    return Problem::Create(spec).status();
  };
  const auto names = [](const char* text) {
    return FailsWith(absl::StatusCode::kInvalidArgument, text);
  };
  const TensorSpec two{DType::kInt64, {2}};
  EXPECT_THAT(refusal(Kind::kBatch, {2, 3, 4}, kAddend, {.shape = {3, 1}}), names("addend.shape"));
  EXPECT_THAT(refusal(Kind::kBatch, {2, 3, 4}, kAddend, {.shape = {2, 2, 1}}),
              names("addend.shape"));
  EXPECT_THAT(refusal(Kind::kBatch, {2, 3, 4}, kDsum, {.shape = {2, 3, 4}}),
              names("dsum was sent"));
  EXPECT_THAT(refusal(Kind::kBatch, {3, 3, 4}, kLengths, two), names("lengths has shape [2]"));
  EXPECT_THAT(refusal(Kind::kBatch, {2, 3}, kLengths, two), names("lengths was sent, and x"));
  EXPECT_THAT(refusal(Kind::kLayer, {2, 3, 4}, kLengths, two), names("lengths was sent; layer"));
  EXPECT_THAT(refusal(Kind::kBatch, {2, 3, 4}, kLengths, {.shape = {2}}), names("lengths.dtype"));
  EXPECT_THAT(refusal(Kind::kBatch, {2, 2, 4}, kScale, two), names("scale.dtype is int64"));

  ProblemSpec spec{.norm = {.scale_offset = 1}};
  spec.inputs[kX] = {DType::kFloat32, {2, 3, 4}};
  EXPECT_THAT(Problem::Create(spec).status(), names("norm.scale_offset is 1 and scale is missing"));
  spec.norm.scale_offset = NAN;
  EXPECT_THAT(Problem::Create(spec).status(), names("norm.scale_offset is nan"));
  spec.norm.scale_offset = 0;
  spec.inputs[kLengths] = two;
  EXPECT_OK(Problem::Create(spec)->CheckLengths(std::array<int64_t, 2>{0, 4}));
  EXPECT_THAT(Problem::Create(spec)->CheckLengths(std::array<int64_t, 2>{4, 5}),
              names("lengths[1] is 5"));
  spec.outputs = {kSum};
  EXPECT_THAT(Problem::Create(spec).status(), names("outputs lists sum"));
  spec.inputs[kAddend] = spec.inputs[kX];
  spec.inputs[kX] = {DType::kInt8, {2, 3, 4}, {}, 1};
  EXPECT_THAT(Problem::Create(spec).status(), names("addend was sent with an int8 x"));
}

}  // namespace
}  // namespace normd::test
