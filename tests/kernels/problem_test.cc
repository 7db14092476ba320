#include "normd/kernels/problem.h"

#include <cmath>

#include "tests/support/backends.h"

namespace normd::test {
namespace {

TensorSpec Floats(Dims shape, Dims strides = {}) {
  return {DType::kFloat32, std::move(shape), std::move(strides)};
}

ProblemSpec SpecOf(Kind kind, const TensorSpec& x) {
  ProblemSpec spec{.norm = {.kind = kind}};
  spec.inputs[kX] = x;
  return spec;
}

void MakeBackward(ProblemSpec& spec) {
  spec.pass = Pass::kBackward;
  spec.inputs[kDy] = Floats({2, 6, 4});
}

TEST(ProblemTest, ARefusalNamesTheFieldAndWhatItHeld) {
  using S = ProblemSpec;
  const std::vector<std::pair<const char*, void (*)(S&)>> cases = {
      {"x is missing", [](S& s) { s.inputs[kX].reset(); }},
      {"x.shape has rank 0", [](S& s) { s.inputs[kX] = Floats({}); }},
      {"x.shape has rank 9", [](S& s) { s.inputs[kX] = Floats(Dims(9, 1)); }},
      {"x.shape is [6]; batch norm needs", [](S& s) { s.inputs[kX] = Floats({6}); }},
      {"x.shape is [2, -1]", [](S& s) { s.inputs[kX] = Floats({2, -1}); }},
      {"expected a product of at most",
       [](S& s) { s.inputs[kX] = Floats({1LL << 32, 1LL << 32}); }},
      {"expected a product of at most",
       [](S& s) { s.inputs[kX] = Floats({0, 1LL << 40, 1LL << 40}); }},
      {"x.strides is [1]", [](S& s) { s.inputs[kX] = Floats({2, 2}, {1}); }},
      {"x.strides is [-1, 1]", [](S& s) { s.inputs[kX] = Floats({2, 2}, {-1, 1}); }},
      {"offsets below 2^48", [](S& s) { s.inputs[kX] = Floats({3, 2}, {1LL << 62, 1}); }},
      {"x.quant_scale is 0", [](S& s) { s.inputs[kX] = {DType::kInt8, {2, 2}}; }},
      {"x.quant_scale is 2", [](S& s) { s.inputs[kX] = {DType::kFloat32, {2, 2}, {}, 2}; }},
      {"norm.groups is 0", [](S& s) { s.norm.kind = Kind::kGroup; }},
      {"norm.groups is 4; expected a divisor of the 6",
       [](S& s) { s.norm = {.kind = Kind::kGroup, .groups = 4}; }},
      {"norm.groups is 2; expected none", [](S& s) { s.norm.groups = 2; }},
      {"norm.axes is [1]; expected none", [](S& s) { s.norm.axes = {1}; }},
      {"norm.axes holds 3", [](S& s) { s.norm = {.kind = Kind::kLayer, .axes = {3}}; }},
      {"expected each axis once", [](S& s) { s.norm = {.kind = Kind::kRms, .axes = {2, -1}}; }},
      {"norm.epsilon is -1", [](S& s) { s.norm.epsilon = -1; }},
      {"norm.momentum is nan", [](S& s) { s.norm.momentum = NAN; }},
      {"norm.activation_alpha is 0.2", [](S& s) { s.norm.activation_alpha = 0.2; }},
      {"norm.output_quant_scale is missing", [](S& s) { s.norm.output_dtype = DType::kInt8; }},
      {"norm.output_quant_scale is 1; expected none", [](S& s) { s.norm.output_quant_scale = 1; }},
      {"scale.shape is [4]; expected [6]", [](S& s) { s.inputs[kScale] = Floats({4}); }},
      {"scale.shape is [2, 3]; expected [6]", [](S& s) { s.inputs[kScale] = Floats({2, 3}); }},
      {"bias.dtype is int8", [](S& s) { s.inputs[kBias] = {DType::kInt8, {6}, {}, 1}; }},
      {"residual.shape is [6, 4]", [](S& s) { s.inputs[kResidual] = Floats({6, 4}); }},
      {"running_variance is missing", [](S& s) { s.inputs[kRunningMean] = Floats({6}); }},
      {"running_mean is missing and norm.mode is MODE_INFERENCE",
       [](S& s) { s.norm.mode = Mode::kInference; }},
      {"MODE_TRAINING to update them, or MODE_INFERENCE",
       [](S& s) { s.inputs[kRunningMean] = s.inputs[kRunningVariance] = Floats({6}); }},
      {"layer norm does not use it",
       [](S& s) { s.norm.kind = Kind::kLayer, s.inputs[kRunningMean] = Floats({6}); }},
      {"a shape that broadcasts to",
       [](S& s) { s.norm.kind = Kind::kLayer, s.inputs[kBias] = Floats({6}); }},
      {"outputs lists running_mean", [](S& s) { s.outputs = {kRunningMeanOut}; }},
      {"may overlap", [](S& s) { s.output_strides = {24, 3, 1}; }},
      {"dy is missing", [](S& s) { s.pass = Pass::kBackward; }},
      {"dy.shape is [0, 128]", [](S& s) { MakeBackward(s), s.inputs[kDy] = Floats({0, 128}); }},
      {"saved_inv_variance is missing",
       [](S& s) { MakeBackward(s), s.inputs[kSavedMean] = Floats({6}); }},
      {"forward only",
       [](S& s) { MakeBackward(s), s.inputs[kX] = {DType::kInt8, {2, 6, 4}, {}, 1}; }},
      {"only batch, group and instance norm can be synchronized",
       [](S& s) { s.pass = Pass::kMoments, s.norm.kind = Kind::kLayer; }},
      {"a synchronized instance norm takes none",
       [](S& s) {
         s.pass = Pass::kMoments, s.norm.kind = Kind::kInstance;
         s.inputs[kLengths] = {DType::kInt64, {2}};
       }},
      {"a row for each of N and of norm.groups: [6, 3]",
       [](S& s) {
         s.norm.kind = Kind::kGroup, s.norm.groups = 3;
         s.inputs[kGlobalMoments] = {DType::kFloat64, {3, 3}};
       }},
      {"scale.shape is [2, 6]; expected [6]", [](S& s) { s.inputs[kScale] = Floats({2, 6}); }},
      {"scale.shape is [6, 2]; expected [6] or [2, 6]",
       [](S& s) { s.norm.kind = Kind::kInstance, s.inputs[kScale] = Floats({6, 2}); }},
      {"does not show the slope of norm.activation silu",
       [](S& s) {
         MakeBackward(s), s.norm.activation = Activation::kSilu;
         s.inputs[kSavedY] = s.inputs[kX];
       }},
      {"saved_y and residual were both sent",
       [](S& s) { MakeBackward(s), s.inputs[kSavedY] = s.inputs[kResidual] = s.inputs[kX]; }},
  };
  for (const auto& [text, spoil] : cases) {
    ProblemSpec spec = SpecOf(Kind::kBatch, Floats({2, 6, 4}));
    spoil(spec);
    EXPECT_THAT(Problem::Create(spec).status(), FailsWith(absl::StatusCode::kInvalidArgument, text))
        << text;
  }
}

TEST(ProblemTest, YIsDenseInTheStrideOrderOfX) {
  const auto strides = [](const TensorSpec& x) {
    return Problem::Create(SpecOf(Kind::kBatch, x))->spec(kY).strides;
  };
  EXPECT_EQ(strides(Floats({2, 3, 4}, {40, 1, 5})), (Dims{12, 1, 3}));
  EXPECT_EQ(strides(Floats({2, 3, 4}, {100, 10, 2})), Dims{});
  EXPECT_EQ(strides(Floats({2, 3, 4}, {0, 1, 3})), Dims{});
}

TEST(ProblemTest, GradientsTakeTheShapeThatWasSentOrTheUsualOne) {
  ProblemSpec spec = SpecOf(Kind::kInstance, Floats({2, 6, 4}));
  MakeBackward(spec);
  spec.outputs = {kDbias};
  EXPECT_EQ(Problem::Create(spec)->spec(kDbias).shape, Dims{6});
  spec.inputs[kBias] = Floats({1, 6, 1});
  EXPECT_EQ(Problem::Create(spec)->spec(kDbias).shape, (Dims{1, 6, 1}));
}

TEST(ProblemTest, LayerBackwardTakesSavedStatisticsInThreeShapes) {
  Example example =
      MakeExample(Kind::kLayer, Layout::kChannelsFirst, DType::kFloat32, {2, 6, 4}, Noise(1));
  example.spec.norm.axes = {1};
  example.Backward(2).Saved();
  const Tensors expected = *test::Run({}, example);
  for (const TensorSpec& shape : {Floats({2, 4}), Floats({2, 6, 4}, {4, 0, 1})}) {
    example.spec.inputs[kSavedMean] = example.spec.inputs[kSavedInvVariance] = shape;
    EXPECT_OK(CheckSameBits(expected, *test::Run({}, example)));
  }
}

}  // namespace
}  // namespace normd::test
