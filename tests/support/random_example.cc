#include "tests/support/random_example.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace normd::test {
namespace {

class Generator {
 public:
  Generator(uint64_t seed, int64_t elements, bool packed)
      : random_(seed), elements_(elements), packed_(packed), fuses_(seed % 3 == 2) {}

  Example Run() {
    backward_ = OneIn(2);
    norm_.kind = Pick({Kind::kBatch, Kind::kBatch, Kind::kBatchPerActivation, Kind::kGroup,
                       Kind::kGroup, Kind::kInstance, Kind::kLayer, Kind::kRms});
    norm_.layout = Pick({Layout::kChannelsFirst, Layout::kChannelsLast});
    norm_.activation = Pick({Activation::kNone, Activation::kNone, Activation::kRelu,
                             Activation::kLeakyRelu, Activation::kSilu});
    if (norm_.activation == Activation::kLeakyRelu && OneIn(2))
      norm_.activation_alpha = Pick({0.2, -0.5, 1.5});
    norm_.epsilon = Pick({1e-5, 1e-5, 1e-3, 1e-12});
    norm_.momentum = Pick({0.1, 0.0, 0.9, 1.0});
    norm_.mode = Pick({Mode::kTraining, Mode::kTraining, Mode::kInference});
    ChooseShapes();
    ChooseX();
    if (!OneIn(5)) example_.Set(kScale, Small(ParameterShape()), Noise(random_(), 1, 0.7));
    if (!OneIn(4)) example_.Set(kBias, Small(ParameterShape()), Noise(random_()));
    if (OneIn(4)) example_.Set(kResidual, Like(), Noise(random_()));
    ChooseRunning();
    if (fuses_) ChooseFusions();
    if (backward_) {
      if (OneIn(2)) example_.Saved();
      example_.Backward(Like(), Noise(random_(), Pick({0.0, 0.5})));
      if (fuses_ && OneIn(3)) example_.Set(kDsum, Like(), Noise(random_()));
      if (fuses_ && OneIn(2)) SendY();
      if (!lengths_.empty()) example_.Pad(lengths_);
    }
    ChooseOutputs();
    return example_;
  }

 private:
  bool OneIn(int n) { return random_() % n == 0; }
  int64_t UpTo(int64_t most) {
    return 1 + static_cast<int64_t>(random_() % std::max<int64_t>(most, 1));
  }

  template <typename T>
  T Pick(std::initializer_list<T> options) {
    return options.begin()[random_() % options.size()];
  }

  bool by_axes() const { return norm_.kind == Kind::kLayer || norm_.kind == Kind::kRms; }

  void ChooseShapes() {
    const auto rank = static_cast<int>(OneIn(10) ? 1 + UpTo(7) : 1 + UpTo(3));
    std::vector<double> weights(rank);
    for (double& weight : weights) weight = static_cast<double>(UpTo(10));
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    const auto size = static_cast<double>(UpTo(elements_));
    for (const double weight : weights) {
      int64_t extent = std::llround(std::pow(size, weight / total));
      if (extent > 8 && OneIn(2)) extent -= extent % 8;
      shape_.push_back(OneIn(12) ? 1 : extent);
    }
    if (!packed_ && OneIn(40)) shape_[UpTo(rank) - 1] = 0;
    const int64_t channels = shape_[norm_.layout == Layout::kChannelsLast ? rank - 1 : 1];
    parameter_shape_ = {channels};
    if (norm_.kind == Kind::kBatchPerActivation)
      parameter_shape_.assign(shape_.begin() + 1, shape_.end());
    if (norm_.kind == Kind::kGroup)
      norm_.groups = channels == 0 ? 1 : std::gcd(channels, Pick<int64_t>({1, 2, 6, 32, 420}));
    if (!by_axes()) return;
    if (packed_ && rank > 2 && OneIn(3)) {
      norm_.axes = {1};
      parameter_shape_ = {shape_[1]};
      parameter_shape_.resize(rank - 1, 1);
      return;
    }
    if (packed_ || OneIn(2)) {
      const int64_t last = UpTo(rank - 1);
      for (int64_t i = 1; i <= last; ++i) norm_.axes.push_back(-i);
      parameter_shape_.assign(shape_.end() - last, shape_.end());
      return;
    }
    for (int axis = 0; axis < rank; ++axis) {
      if (OneIn(2)) norm_.axes.push_back(OneIn(2) ? axis : axis - rank);
    }
    parameter_shape_.clear();
  }

  Dims ParameterShape() {
    Dims shape = parameter_shape_;
    if (!by_axes()) {
      const bool per_sample = norm_.kind == Kind::kGroup || norm_.kind == Kind::kInstance;
      if (per_sample && OneIn(3)) shape.insert(shape.begin(), shape_[0]);
      if (OneIn(5) && shape.size() < kMaxRank) shape.insert(shape.begin(), 1);
    } else if (shape.empty() || OneIn(4)) {
      shape = shape_;
      const size_t free = shape.size() - parameter_shape_.size();
      for (size_t i = 0; i < shape.size(); ++i) {
        if (OneIn(i < free ? 2 : 6)) shape[i] = 1;
      }
    }
    return shape;
  }

  // Any order of axes, with gaps and, if allowed, broadcasts.
  Dims Strides(const Dims& shape, bool gaps, bool broadcasts) {
    Dims order(shape.size());
    std::iota(order.begin(), order.end(), 0);
    for (size_t i = order.size(); i > 1; --i) std::swap(order[i - 1], order[random_() % i]);
    Dims strides(shape.size());
    int64_t stride = gaps && OneIn(3) ? 2 : 1;
    for (const int64_t axis : order) {
      if (broadcasts && OneIn(8)) continue;
      strides[axis] = stride;
      stride = stride * std::max<int64_t>(shape[axis], 1) + (gaps && OneIn(3) ? UpTo(3) : 0);
    }
    return strides;
  }

  DType Float() {
    return Pick({DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat64});
  }

  DType Tuned() { return Pick({DType::kFloat32, DType::kFloat16, DType::kBFloat16}); }

  void ChooseX() {
    x_ = {packed_ || OneIn(2) ? Tuned() : Float(), shape_};
    if (!backward_ && OneIn(8)) x_ = {DType::kInt8, shape_, {}, 0.04};
    if (OneIn(packed_ ? 6 : 2)) x_.strides = Strides(shape_, !packed_, !packed_);
    mixed_ = packed_ && OneIn(4);
    if (!packed_ && OneIn(4)) norm_.output_dtype = Float();
    if (mixed_ && OneIn(2)) norm_.output_dtype = Tuned();
    // Layer norm reads rows of whole packets where they lie.
    if (packed_ && by_axes() && x_.strides.empty() && shape_.back() % 8 == 0 && OneIn(3)) {
      x_.strides = x_.EffectiveStrides();
      for (size_t i = 0; i + 1 < shape_.size(); ++i) x_.strides[i] *= 2;
    }
    if (!backward_ && (x_.dtype == DType::kFloat16 || mixed_ || !packed_) && OneIn(6))
      norm_.output_dtype = DType::kInt8;
    if (norm_.output_dtype.value_or(x_.dtype) == DType::kInt8) norm_.output_quant_scale = 0.025;
    const double mean = Pick({0.0, 0.5, x_.dtype == DType::kInt8 ? -1.0 : -30.0});
    example_.Set(kX, x_, Noise(random_(), mean, Pick({1.0, 0.25, 2.0})));
  }

  TensorSpec Like() {
    if (mixed_ || (packed_ && x_.dtype == DType::kInt8)) return {Tuned(), shape_, x_.strides};
    if (packed_ || (OneIn(2) && x_.dtype != DType::kInt8)) return x_;
    return {OneIn(2) ? Tuned() : Float(), shape_, OneIn(2) ? Dims{} : Strides(shape_, true, true)};
  }

  TensorSpec Small(const Dims& shape) {
    return {OneIn(2) ? DType::kFloat32 : Float(), shape,
            OneIn(5) ? Strides(shape, true, true) : Dims{}};
  }

  void ChooseRunning() {
    if (by_axes() || norm_.kind == Kind::kGroup) return;
    const bool needed = norm_.mode == Mode::kInference && norm_.kind != Kind::kInstance;
    if (OneIn(3) && !needed) return;
    norm_.biased_running_variance = OneIn(3);
    Dims shape = parameter_shape_;
    if (norm_.kind == Kind::kInstance && OneIn(2)) shape.insert(shape.begin(), shape_[0]);
    example_.Set(kRunningMean, Small(shape), Noise(random_()));
    example_.Set(kRunningVariance, Small(shape), Uniform(random_(), 0.2, 3));
  }

  void ChooseFusions() {
    if (!norm_.activation_alpha && OneIn(2)) {
      norm_.activation = Pick(
          {Activation::kGelu, Activation::kGeluTanh, Activation::kRelu6, Activation::kHardSwish});
    }
    if (example_.inputs.contains(kScale) && OneIn(3)) norm_.scale_offset = Pick({1.0, -0.3});
    if (x_.dtype != DType::kInt8 && !OneIn(4)) example_.Set(kAddend, Addend(), Noise(random_(), 1));
    if (by_axes() || norm_.kind == Kind::kBatchPerActivation || shape_.size() < 3 ||
        shape_[0] == 0 || OneIn(2)) {
      return;
    }
    const int64_t extent = shape_[norm_.layout == Layout::kChannelsLast ? 1 : 2];
    for (int64_t n = 0; n < shape_[0]; ++n)
      lengths_.push_back(OneIn(3) ? Pick<int64_t>({0, extent}) : UpTo(extent + 1) - 1);
    example_.Pad(lengths_);
  }

  void SendY() {
    const auto activation = norm_.activation;
    const bool leaks = activation == Activation::kLeakyRelu && norm_.activation_alpha != -0.5;
    if (!leaks && activation != Activation::kRelu && activation != Activation::kRelu6) return;
    example_.Remove(kResidual).Set(kSavedY, Like(), [noise = Noise(random_(), 2, 4)](int64_t i) {
      return std::clamp(noise(i), 0.0, 6.0);
    });
  }

  TensorSpec Addend() {
    if (OneIn(by_axes() ? 2 : 4)) return Like();
    const bool last = by_axes() || norm_.layout == Layout::kChannelsLast;
    const bool any_axes = OneIn(packed_ ? 6 : 2);
    Dims shape(shape_.size(), 1);
    for (size_t i = 0; i < shape.size(); ++i) {
      const bool channels = i == (last ? shape.size() - 1 : 1);
      if (any_axes || i == 0 ? OneIn(2) : channels) shape[i] = shape_[i];
    }
    return {Like().dtype, shape, OneIn(5) ? Strides(shape, true, !packed_) : Dims{}};
  }

  void ChooseOutputs() {
    if (!packed_ && OneIn(5)) example_.spec.output_strides = Strides(shape_, true, false);
    const bool adds = example_.inputs.contains(kAddend);
    if (!OneIn(adds ? 2 : 4)) return;
    const auto usual = Problem::Create(example_.spec);
    if (!usual.ok()) return;
    for (const Operand output : OutputOperands()) {
      const bool if_listed =
          backward_ ? output == kDresidual || (adds && output == kDaddend) : adds && output == kSum;
      if ((usual->has(output) || if_listed) && (adds ? !OneIn(4) : OneIn(2)))
        example_.spec.outputs.push_back(output);
    }
  }

  std::mt19937_64 random_;
  const int64_t elements_;
  const bool packed_;
  const bool fuses_;
  Example example_;
  Descriptor& norm_ = example_.spec.norm;
  bool backward_ = false;
  bool mixed_ = false;
  Dims shape_;
  Dims parameter_shape_;
  std::vector<int64_t> lengths_;
  TensorSpec x_;
};

}  // namespace

Example RandomExample(uint64_t seed, int64_t elements, bool packed) {
  return Generator(seed, elements, packed).Run();
}

}  // namespace normd::test
