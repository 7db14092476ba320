// A batch norm cut along N into uneven ranks, one of them empty.

#ifndef TESTS_SUPPORT_RANKS_H_
#define TESTS_SUPPORT_RANKS_H_

#include <vector>

#include "tests/support/example.h"

namespace normd::test {

class Ranks {
 public:
  // `joined` is [N, C, ...] in either layout, float32 and row-major, with N at least 3.
  explicit Ranks(const Example& joined) : joined_(joined) {
    const int64_t samples = joined.inputs.at(kX).spec.shape[0];
    for (const auto& [first, count] :
         {std::pair<int64_t, int64_t>{0, 1}, {1, 0}, {1, samples - 1}}) {
      Example& rank = examples.emplace_back(joined);
      for (const Operand operand : {kX, kDy, kResidual, kDsum, kLengths}) {
        if (!joined.inputs.contains(operand)) continue;
        HostTensor part = joined.inputs.at(operand);
        const size_t sample = part.bytes.size() / samples;
        part.bytes = part.bytes.substr(first * sample, count * sample);
        part.spec.shape[0] = count;
        rank.Set(operand, part);
      }
    }
  }

  // Whether the ranks' outputs together are those of the joined problem, with
  // the same statistics, bit for bit, on every rank.
  absl::Status Check(const std::vector<Tensors>& outputs) const {
    Tensors whole = outputs.at(0);
    for (auto& [operand, tensor] : whole) {
      for (size_t rank = 1; rank < examples.size(); ++rank) {
        const HostTensor& part = outputs.at(rank).at(operand);
        if (ShapeOf(operand) == OperandShape::kLikeX) {
          tensor.bytes += part.bytes;
          tensor.spec.shape[0] += part.spec.shape[0];
        } else if (ShapeOf(operand) == OperandShape::kParameter || operand == kDaddend) {
          for (int64_t c = 0; c < part.spec.Elements(); ++c)
            tensor.Set(c, tensor.Get(c) + part.Get(c));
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

  std::vector<Example> examples;

 private:
  Example joined_;
};

}  // namespace normd::test

#endif  // TESTS_SUPPORT_RANKS_H_
