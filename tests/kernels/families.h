// Small problems that between them reach every family of GPU kernels, in every tier.

#ifndef TESTS_KERNELS_FAMILIES_H_
#define TESTS_KERNELS_FAMILIES_H_

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/cuda/plan/tiling.h"
#include "tests/support/backends.h"

namespace normd::test {

inline std::string KindOfTiling(const internal::Tiling& t) {
  return absl::StrCat(WalkName(t), " ",
                      t.frozen()     ? "frozen"
                      : t.collects() ? "collect"
                                     : Name(t.tier));
}

// Each starts with its pass.
inline std::vector<std::string> KindsOfTiling(const cuda::DeviceInfo& device) {
  std::vector<std::string> kinds = {"forward slab block", "forward direct block",
                                    "forward across block", "backward runs frozen",
                                    "backward interleaved frozen"};
  for (const std::string pass : {"forward ", "backward "}) {
    kinds.push_back(pass + "columns block");
    for (const std::string walk : {"runs", "interleaved", "rows"}) {
      kinds.push_back(pass + walk + " block");
      kinds.push_back(pass + walk + " split");
      if (device.max_cluster_blocks > 1) kinds.push_back(pass + walk + " cluster");
      if (walk == "rows") continue;
      kinds.push_back(pass + walk + " collect");
      if (device.cooperative_launch) kinds.push_back(pass + walk + " grid");
    }
  }
  return kinds;
}

inline std::vector<Example> ExamplesOfEachFamily() {
  std::vector<Example> forward;
  const auto add = [&](Kind kind, Layout layout, const Dims& shape,
                       const Dims& parameters) -> Example& {
    return forward
        .emplace_back(MakeExample(kind, layout, DType::kFloat16, shape, Noise(forward.size()),
                                  kind == Kind::kGroup ? 2 : 0))
        .Affine(parameters);
  };
  for (const Layout layout : kLayouts) {
    Example& fused = add(Kind::kBatch, layout, {4, 6, 1200}, {6});
    fused.spec.norm.activation = Activation::kRelu;
    fused.Set(kResidual, fused.inputs.at(kX).spec, Noise(20));
    Example& frozen = add(Kind::kBatch, layout, {2, 8, 1100}, {8});
    frozen.spec.norm.mode = Mode::kInference;
    frozen.Set(kRunningMean, {DType::kFloat32, {8}}, Noise(21))
        .Set(kRunningVariance, {DType::kFloat32, {8}}, Uniform(22, 1, 2));
  }
  add(Kind::kGroup, Layout::kChannelsLast, {2, 32, 50}, {32});
  add(Kind::kLayer, Layout::kChannelsFirst, {50, 256}, {256});
  add(Kind::kLayer, Layout::kChannelsFirst, {9, 9001}, {9001}).spec.norm.activation =
      Activation::kSilu;
  add(Kind::kRms, Layout::kChannelsFirst, {4, 40000}, {40000});
  add(Kind::kLayer, Layout::kChannelsFirst, {9, 24, 400}, {24, 1}).spec.norm.axes = {1};
  add(Kind::kRms, Layout::kChannelsFirst, {5, 96, 49}, {96, 1}).spec.norm.axes = {1};
  // Each comes again with an addend: of the shape of x with padding where that can be, and small.
  for (const Example& plain : std::vector(forward)) {
    const TensorSpec& x = plain.inputs.at(kX).spec;
    const Descriptor& norm = plain.spec.norm;
    Example& full = forward.emplace_back(plain).Set(kAddend, x, Noise(24));
    full.spec.outputs = {kY, kSum, kSavedInvVarianceOut};
    if (norm.kind == Kind::kLayer || norm.kind == Kind::kRms) continue;
    const bool last = norm.layout == Layout::kChannelsLast;
    std::vector<int64_t> lengths(x.shape[0], x.shape[last ? 1 : 2] - 7);
    lengths[0] = 3;
    full.Pad(lengths);
    forward.emplace_back(plain).Set(
        kAddend, {x.dtype, last ? Dims{1, 1, x.shape[2]} : Dims{1, x.shape[1], 1}}, Noise(25));
  }
  std::vector<Example> both = forward;
  for (Example& example : forward) {
    const TensorSpec x = example.inputs.at(kX).spec;
    const bool gave_sum = !std::exchange(example.spec.outputs, {}).empty();
    example.Saved().Backward(23);
    if (gave_sum) example.Set(kDsum, x, Noise(26));
    both.push_back(example);
    if (example.inputs.contains(kResidual) && !gave_sum)
      both.push_back(example.Remove(kResidual).Set(kSavedY, x, Noise(27)));
  }
  return both;
}

}  // namespace normd::test

#endif  // TESTS_KERNELS_FAMILIES_H_
