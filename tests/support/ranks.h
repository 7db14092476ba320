// A norm cut into uneven ranks, one of them empty: batch norm along N, and others along their first
// spatial axis.

#ifndef TESTS_SUPPORT_RANKS_H_
#define TESTS_SUPPORT_RANKS_H_

#include <algorithm>
#include <random>
#include <vector>

#include "tests/support/example.h"

namespace normd::test {

class Ranks {
 public:
  // The axis that is cut must have an extent of at least 2.
  explicit Ranks(const Example& joined, uint64_t seed = 0) : joined_(joined) {
    const Descriptor& norm = joined.spec.norm;
    axis_ = norm.kind == Kind::kBatch ? 0 : norm.layout == Layout::kChannelsLast ? 1 : 2;
    const int64_t extent = joined.inputs.at(kX).spec.shape[axis_];
    const int64_t cut =
        seed == 0 ? 1 : 1 + static_cast<int64_t>(std::mt19937_64(seed)() % (extent - 1));
    starts_ = {0, cut, cut, extent};
    for (size_t rank = 0; rank < 3; ++rank) {
      Example& own = examples.emplace_back(joined);
      for (const auto& [operand, whole] : joined.inputs) {
        if (ShapeOf(operand) != OperandShape::kLikeX && operand != kLengths) continue;
        TensorSpec part = whole.spec;
        part.shape[axis_] = starts_[rank + 1] - starts_[rank];
        own.Set(operand, part,
                [&, &whole = whole](int64_t i) { return whole.Get(InWhole(rank, part, i)); });
      }
    }
  }

  // Whether the ranks' outputs together are those of the joined problem, with
  // the same statistics, bit for bit, on every rank.
  absl::Status Check(const std::vector<Tensors>& outputs) const {
    Tensors whole = outputs.at(0);
    for (auto& [operand, tensor] : whole) {
      const bool like_x = ShapeOf(operand) == OperandShape::kLikeX;
      if (like_x)
        tensor = HostTensor::Make({tensor.spec.dtype, joined_.inputs.at(kX).spec.shape}, Noise(0));
      for (size_t rank = like_x ? 0 : 1; rank < examples.size(); ++rank) {
        const HostTensor& part = outputs.at(rank).at(operand);
        const int64_t elements = part.spec.Elements();
        if (like_x) {
          for (int64_t i = 0; i < elements; ++i)
            tensor.Set(InWhole(rank, part.spec, i), part.Get(i));
        } else if (ShapeOf(operand) == OperandShape::kParameter || operand == kDaddend) {
          for (int64_t c = 0; c < elements; ++c) tensor.Set(c, tensor.Get(c) + part.Get(c));
        } else if (part.bytes != tensor.bytes) {
          return absl::InternalError(std::string(Name(operand)) + " differs between ranks");
        }
      }
    }
    return test::Check(joined_.Expected(), whole);
  }

  // Forward with running statistics, then backward with and without saved ones. Then the same
  // with an addend and with padding, which leaves the first rank no element.
  static std::vector<Example> Passes(Layout layout, int64_t side) {
    Example example = MakeExample(
        Kind::kBatch, layout, DType::kFloat32, {4, 3, side, side},
        [noise = Noise(1, 5)](int64_t i) { return noise(i) + static_cast<double>(i) * 1e-5; });
    example.spec.norm.activation = Activation::kRelu;
    example.spec.norm.mode = Mode::kTraining;
    example.Affine({3}).Set(kResidual, example.inputs.at(kX).spec, Noise(2));
    example.Set(kRunningMean, {DType::kFloat32, {3}}, Noise(3))
        .Set(kRunningVariance, {DType::kFloat32, {3}}, Uniform(4, 1, 2));
    Example padded = example;
    padded
        .Set(kAddend,
             {DType::kFloat32,
              layout == Layout::kChannelsLast ? Dims{1, 1, 1, 3} : Dims{1, 3, 1, 1}},
             Noise(6))
        .Pad({0, side, 3, side - 1});
    padded.spec.norm.scale_offset = 1;
    const TensorSpec& x = example.inputs.at(kX).spec;
    return {example, Example(example).Backward(5), Example(example).Backward(5).Saved(), padded,
            Example(padded).Backward(5).Set(kDsum, x, Noise(7))};
  }

  // A group or instance norm with random sizes, strides and fusions, and either pass.
  static Example PerSample(uint64_t seed) {
    std::mt19937_64 random(seed);
    const auto up_to = [&](int most) { return 1 + static_cast<int64_t>(random() % most); };
    const int64_t samples = up_to(3), groups = up_to(4),
                  channels = groups * (up_to(2) == 1 ? 1 : 8);
    const bool grouped = up_to(2) == 1;
    Example example = MakeExample(grouped ? Kind::kGroup : Kind::kInstance,
                                  up_to(2) == 1 ? Layout::kChannelsFirst : Layout::kChannelsLast,
                                  up_to(2) == 1 ? DType::kFloat32 : DType::kBFloat16,
                                  {samples, channels, 1 + up_to(40), up_to(48)}, Noise(seed, 3),
                                  grouped ? groups : 0);
    TensorSpec x = example.inputs.at(kX).spec;
    if (up_to(3) == 1) {
      // The samples are innermost, so the statistics lie in another order than a shard's entries.
      x.strides = x.EffectiveStrides();
      for (int64_t& stride : x.strides) stride *= samples;
      x.strides[0] = 1;
      example.Set(kX, x, Noise(seed, 3));
    }
    example.Affine(up_to(2) == 1 ? Dims{channels} : Dims{samples, channels});
    example.spec.norm.activation = kActivations[random() % kActivations.size()];
    if (up_to(3) == 1) example.Set(kResidual, x, Noise(seed + 1));
    if (!grouped && up_to(2) == 1) {
      example.spec.norm.mode = Mode::kTraining;
      example.Set(kRunningMean, {DType::kFloat32, {channels}}, Noise(3))
          .Set(kRunningVariance, {DType::kFloat32, {channels}}, Uniform(4, 1, 2));
    }
    if (up_to(4) == 1) {
      const bool last = example.spec.norm.layout == Layout::kChannelsLast;
      example.Set(kAddend, {x.dtype, last ? Dims{1, 1, 1, channels} : Dims{1, channels, 1, 1}},
                  Noise(seed + 3));
    }
    if (up_to(2) == 1) return example;
    if (up_to(2) == 1) example.Saved();
    return example.Backward(seed + 2);
  }

  std::vector<Example> examples;

 private:
  // Where an element of a rank's tensor lies in the joined one.
  int64_t InWhole(size_t rank, const TensorSpec& part, int64_t index) const {
    int64_t inner = 1;
    for (size_t i = axis_ + 1; i < part.shape.size(); ++i) inner *= part.shape[i];
    const int64_t span = part.shape[axis_] * inner;
    return (index / span * starts_.back() + starts_[rank]) * inner + index % span;
  }

  Example joined_;
  size_t axis_;
  std::vector<int64_t> starts_;
};

}  // namespace normd::test

#endif  // TESTS_SUPPORT_RANKS_H_
