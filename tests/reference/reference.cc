#include "tests/reference/reference.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <optional>
#include <utility>

namespace normd::reference {
namespace {

using Vector = std::vector<double>;
using Index = std::vector<int32_t>;
using Wide = std::vector<long double>;  // Keeps long sums below float64's bound.

int64_t Product(const Dims& shape) {
  int64_t product = 1;
  for (const int64_t extent : shape) product *= extent;
  return product;
}

// For each element of `shape`, its place in `smaller`, which broadcasts to it.
Index Spread(const Dims& shape, Dims smaller) {
  smaller.insert(smaller.begin(), shape.size() - smaller.size(), 1);
  Index index = {0};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    Index next;
    next.reserve(index.size() * shape[axis]);
    for (const int32_t outer : index) {
      for (int64_t i = 0; i < shape[axis]; ++i) {
        next.push_back(static_cast<int32_t>(outer * smaller[axis] + (smaller[axis] == 1 ? 0 : i)));
      }
    }
    index.swap(next);
  }
  return index;
}

double Round(DType dtype, double value) {
  if (dtype == DType::kFloat64 || !std::isfinite(value)) return value;
  const double ulp = Ulp(dtype, value);
  const double rounded = std::nearbyint(value / ulp) * ulp;
  return std::abs(rounded) < (dtype == DType::kFloat16 ? 0x1p16 : 0x1p128) ? rounded
                                                                           : rounded * INFINITY;
}

// The factor by which a smooth activation multiplies z, and that factor's slope.
std::optional<std::pair<double, double>> Gate(Activation activation, double z) {
  using std::numbers::pi;
  if (activation == Activation::kSilu) {
    const double sigmoid = 1 / (1 + std::exp(-z));
    return std::pair(sigmoid, sigmoid * (1 - sigmoid));
  }
  if (activation == Activation::kHardSwish)
    return std::pair(std::clamp(z + 3, 0.0, 6.0) / 6, std::abs(z) < 3 ? 1.0 / 6 : 0);
  if (activation == Activation::kGelu)
    return std::pair((1 + std::erf(z / std::numbers::sqrt2)) / 2,
                     std::exp(-z * z / 2) / std::sqrt(2 * pi));
  if (activation != Activation::kGeluTanh) return std::nullopt;
  const double tanh = std::tanh(std::sqrt(2 / pi) * (z + 0.044715 * z * z * z));
  return std::pair((1 + tanh) / 2,
                   (1 - tanh * tanh) / 2 * std::sqrt(2 / pi) * (1 + 3 * 0.044715 * z * z));
}

// Where an activation's slope jumps.
Vector Kinks(Activation activation) {
  if (activation == Activation::kRelu || activation == Activation::kLeakyRelu) return {0};
  if (activation == Activation::kRelu6) return {0, 6};
  return activation == Activation::kHardSwish ? Vector{-3, 3} : Vector{};
}

// The larger, ignoring what is not finite.
void Raise(double& most, double value) {
  if (std::isfinite(value)) most = std::max(most, std::abs(value));
}

class Solver {
 public:
  Solver(const ProblemSpec& spec, const Inputs& inputs, bool precise)
      : norm_(spec.norm),
        inputs_(inputs),
        shape_(inputs.at(kX).shape),
        precise_(precise),
        by_axes_(norm_.kind == Kind::kLayer || norm_.kind == Kind::kRms),
        channel_(norm_.layout == Layout::kChannelsLast ? shape_.size() - 1 : 1) {
    FindRealElements();
    AddAddend(spec.inputs);
    NumberStatistics();
    FindStatistics();
    Normalize();
    if (spec.pass == Pass::kForward) {
      Forward();
    } else {
      Backward();
    }
    result_.promised = {spec.outputs.begin(), spec.outputs.end()};
    if (!spec.outputs.empty()) return;
    for (const auto& [output, expectation] : result_.outputs) result_.promised.insert(output);
    if (norm_.kind == Kind::kRms) result_.promised.erase(kSavedMeanOut);
    if (!Has(kResidual)) result_.promised.erase(kDresidual);
    if (Has(kAddend) && inputs.at(kAddend).shape == shape_) result_.promised.erase(kDaddend);
    result_.promised.erase(kSum);
  }

  Result Take() { return std::move(result_); }

 private:
  bool Has(Operand operand) const { return inputs_.contains(operand); }

  // All that follows leaves padding out, and Emit puts zeros in its place.
  void FindRealElements() {
    const int64_t elements = Product(shape_);
    if (!Has(kLengths)) {
      real_.resize(elements);
      std::iota(real_.begin(), real_.end(), 0);
      return;
    }
    const size_t axis = channel_ == 1 ? 2 : 1;
    Dims only(shape_.size(), 1);
    only[axis] = shape_[axis];
    const Index step = Spread(shape_, only);
    for (int32_t i = 0; i < elements; ++i) {
      if (step[i] < inputs_.at(kLengths).values[i / (elements / shape_[0])]) real_.push_back(i);
    }
  }

  template <typename List>
  List Real(const List& all) const {
    List list(real_.size());
    for (size_t i = 0; i < list.size(); ++i) list[i] = all[real_[i]];
    return list;
  }

  void AddAddend(const decltype(ProblemSpec::inputs)& specs) {
    x_ = Real(inputs_.at(kX).values);
    if (!Has(kAddend)) return;
    const DType dtype = specs[kX].value_or(TensorSpec{}).dtype;
    const bool wide = precise_ || specs[kAddend].value_or(TensorSpec{}).dtype == DType::kFloat64;
    const Vector addend = Expand(kAddend, 0);
    for (size_t i = 0; i < x_.size(); ++i)
      x_[i] = Round(dtype, Round(wide ? DType::kFloat64 : DType::kFloat32, x_[i] + addend[i]));
  }

  // The shape of x with only the axes of a per-channel parameter left.
  Dims ChannelShape() const {
    Dims kept = norm_.kind == Kind::kBatchPerActivation ? shape_ : Dims(shape_.size(), 1);
    kept[0] = 1;
    kept[channel_] = shape_[channel_];
    return kept;
  }

  void NumberStatistics() {
    Dims kept = by_axes_ ? shape_ : ChannelShape();
    if (by_axes_) {
      for (const int64_t axis : norm_.axes.empty() ? Dims{-1} : norm_.axes) {
        kept[axis < 0 ? axis + shape_.size() : axis] = 1;
      }
      statistic_shape_ = kept;
    } else if (norm_.kind == Kind::kBatch) {
      statistic_shape_ = {shape_[channel_]};
    } else if (norm_.kind == Kind::kBatchPerActivation) {
      statistic_shape_.assign(shape_.begin() + 1, shape_.end());
    } else {
      kept[0] = shape_[0];
      statistic_shape_ = {shape_[0], norm_.kind == Kind::kGroup ? norm_.groups : shape_[channel_]};
    }
    id_ = Real(Spread(shape_, kept));
    if (norm_.kind == Kind::kGroup) {
      for (int32_t& id : id_) id /= static_cast<int32_t>(shape_[channel_] / norm_.groups);
    }
    statistics_ = Product(statistic_shape_);
    count_.assign(statistics_, 0);
    for (const int32_t id : id_) ++count_[id];
  }

  // A sent statistic for statistic s; instance norm's may be per channel.
  double Sent(Operand operand, size_t s) const {
    const Vector& values = inputs_.at(operand).values;
    return values[s % values.size()];
  }

  void FindStatistics() {
    Wide first(statistics_), sum(statistics_), squares(statistics_);
    for (size_t i = x_.size(); i-- > 0;) first[id_[i]] = x_[i];
    for (size_t i = 0; i < x_.size(); ++i) sum[id_[i]] += x_[i] - first[id_[i]];
    const auto divisor = [&](size_t s) { return std::max(count_[s], 1.0); };
    for (size_t s = 0; s < statistics_; ++s)
      sum[s] = norm_.kind == Kind::kRms ? 0 : first[s] + sum[s] / divisor(s);
    for (size_t i = 0; i < x_.size(); ++i)
      squares[id_[i]] += (x_[i] - sum[id_[i]]) * (x_[i] - sum[id_[i]]);

    const bool running = norm_.mode == Mode::kInference && Has(kRunningMean);
    const bool saved = Has(kSavedInvVariance);
    frozen_ = norm_.mode == Mode::kInference && (running || saved) && !by_axes_ &&
              norm_.kind != Kind::kGroup;
    for (size_t s = 0; s < statistics_; ++s) {
      mean_.push_back(running ? Sent(kRunningMean, s) : static_cast<double>(sum[s]));
      variance_.push_back(running ? Sent(kRunningVariance, s)
                                  : static_cast<double>(squares[s] / divisor(s)));
      const double spread = variance_[s] + norm_.epsilon;
      inv_.push_back(spread > 0 && std::isfinite(spread) ? 1 / std::sqrt(spread) : NAN);
      if (saved) inv_[s] = Sent(kSavedInvVariance, s);
      if (Has(kSavedMean)) mean_[s] = Sent(kSavedMean, s);
      double k = 0;
      Raise(k, mean_[s] * inv_[s]);
      tolerance_.push_back(precise_ ? 1e-13 + std::ldexp(k, -50) : 1e-5 + std::ldexp(k, -21));
    }
  }

  Index ParameterIndex(Operand operand) const {
    const bool own_shape = by_axes_ || operand == kAddend;
    if (own_shape) return Real(Spread(shape_, inputs_.at(operand).shape));
    Dims channels = ChannelShape();
    if (std::ssize(inputs_.at(operand).values) != Product(channels)) channels[0] = shape_[0];
    return Real(Spread(shape_, channels));
  }

  Vector Expand(Operand operand, double absent) const {
    Vector values(x_.size(), absent);
    if (!Has(operand)) return values;
    if (ShapeOf(operand) == OperandShape::kLikeX) return Real(inputs_.at(operand).values);
    const Index index = ParameterIndex(operand);
    const Vector& sent = inputs_.at(operand).values;
    for (size_t i = 0; i < values.size(); ++i) values[i] = sent[index[i]];
    return values;
  }

  double Hat(size_t i) const { return (x_[i] - mean_[id_[i]]) * inv_[id_[i]]; }

  void Normalize() {
    scale_size_ = scale_ = Expand(kScale, 1);
    for (double& size : scale_size_) size = std::abs(size) + std::abs(norm_.scale_offset);
    for (double& scale : scale_) scale += norm_.scale_offset;
    z_ = Expand(kBias, 0);
    const Vector residual = Expand(kResidual, 0);
    z_size_.assign(statistics_, 0);
    for (size_t i = 0; i < x_.size(); ++i) {
      Raise(z_size_[id_[i]],
            (1 + std::abs(Hat(i))) * scale_size_[i] + std::abs(z_[i]) + std::abs(residual[i]));
      z_[i] += Hat(i) * scale_[i] + residual[i];
    }
    if (Has(kSavedY)) {
      z_ = Expand(kSavedY, 0);
      return;
    }
    for (const double kink : Kinks(norm_.activation)) {
      for (size_t i = 0; i < x_.size(); ++i) {
        if (std::abs(z_[i] - kink) <= tolerance_[id_[i]] * z_size_[id_[i]])
          result_.near_kink.push_back(real_[i]);
      }
    }
  }

  // An output with the shape of x, whose S is at least `size` by statistic.
  void Emit(Operand operand, const Vector& values, Vector size) {
    for (size_t i = 0; i < values.size(); ++i) Raise(size[id_[i]], values[i]);
    Expectation whole{{shape_, Vector(Product(shape_))}, Vector(Product(shape_))};
    for (size_t i = 0; i < values.size(); ++i) {
      whole.array.values[real_[i]] = values[i];
      whole.allowance[real_[i]] = tolerance_[id_[i]] * size[id_[i]];
    }
    result_.outputs[operand] = std::move(whole);
  }

  double Leak() const {
    return norm_.activation == Activation::kLeakyRelu ? norm_.activation_alpha.value_or(0.01) : 0;
  }

  void Forward() {
    for (double& z : z_) {
      if (const auto gate = Gate(norm_.activation, z)) {
        z *= gate->first;
      } else if (norm_.activation != Activation::kNone && z < 0) {
        z = Leak() == 0 ? 0 : z * Leak();
      } else if (norm_.activation == Activation::kRelu6 && z > 6) {
        z = 6;
      }
    }
    Emit(kY, z_, z_size_);
    if (Has(kAddend)) {
      Emit(kSum, x_, z_size_);
      std::ranges::fill(result_.outputs[kSum].allowance, 0);
    }
    Expectation mean{{statistic_shape_, mean_}};
    Expectation inv{{statistic_shape_, inv_}};
    for (size_t s = 0; s < statistics_; ++s) {
      mean.allowance.push_back(tolerance_[s] *
                               std::max(std::abs(mean_[s]), std::sqrt(variance_[s])));
      inv.allowance.push_back(tolerance_[s] * inv_[s]);
    }
    if (norm_.mode == Mode::kTraining && Has(kRunningMean)) {
      Vector target = variance_;
      Vector allowance(statistics_);
      for (size_t s = 0; s < statistics_; ++s) {
        if (!norm_.biased_running_variance && count_[s] > 1)
          target[s] *= count_[s] / (count_[s] - 1);
        allowance[s] = tolerance_[s] * target[s];
      }
      Update(kRunningMean, kRunningMeanOut, mean_, mean.allowance);
      Update(kRunningVariance, kRunningVarianceOut, target, allowance);
    }
    result_.outputs[kSavedMeanOut] = std::move(mean);
    result_.outputs[kSavedInvVarianceOut] = std::move(inv);
  }

  void Update(Operand in, Operand out, const Vector& target, const Vector& allowance) {
    const Array& old = inputs_.at(in);
    Expectation updated{old, Vector(old.values.size())};
    const size_t channels = old.values.size();
    Vector samples(channels);
    for (size_t s = 0; s < statistics_; ++s) samples[s % channels] += count_[s] > 0 ? 1 : 0;
    for (size_t i = 0; i < channels; ++i) {
      if (samples[i] == 0) continue;
      updated.array.values[i] *= 1 - norm_.momentum;
      updated.allowance[i] = tolerance_[i] * std::abs(updated.array.values[i]);
    }
    for (size_t s = 0; s < statistics_; ++s) {
      if (count_[s] == 0) continue;
      updated.array.values[s % channels] += norm_.momentum * target[s] / samples[s % channels];
      updated.allowance[s % channels] += norm_.momentum * allowance[s] / samples[s % channels];
    }
    result_.outputs[out] = std::move(updated);
  }

  // Where the activation is curved, a rounding error in a large z moves its slope.
  Vector SizeOfDy() const {
    Vector dy = Expand(kDy, 0);
    if (!Gate(norm_.activation, 0)) return dy;
    for (size_t i = 0; i < dy.size(); ++i) dy[i] *= std::max(1.0, z_size_[id_[i]] / 16);
    return dy;
  }

  void Backward() {
    const Vector dy = SizeOfDy();
    const Vector dsum = Expand(kDsum, 0);
    Vector gradient = Expand(kDy, 0);
    Wide sum(statistics_), moment(statistics_);
    Vector dx_size(statistics_), dy_size(statistics_);
    for (size_t i = 0; i < x_.size(); ++i) {
      if (const auto gate = Gate(norm_.activation, z_[i])) {
        gradient[i] *= gate->first + z_[i] * gate->second;
      } else if (norm_.activation != Activation::kNone && z_[i] <= 0) {
        gradient[i] = Leak() == 0 ? 0 : gradient[i] * Leak();
      } else if (norm_.activation == Activation::kRelu6 && z_[i] >= 6) {
        gradient[i] = 0;
      }
      sum[id_[i]] += gradient[i] * scale_[i];
      moment[id_[i]] += gradient[i] * scale_[i] * Hat(i);
      Raise(dx_size[id_[i]], dy[i] * scale_size_[i] * inv_[id_[i]]);
      Raise(dx_size[id_[i]], dsum[i]);
      Raise(dy_size[id_[i]], dy[i]);
    }
    Vector dx(x_.size());
    for (size_t i = 0; i < x_.size(); ++i) {
      const long double pull =
          ((norm_.kind == Kind::kRms ? 0 : sum[id_[i]]) + Hat(i) * moment[id_[i]]) / count_[id_[i]];
      dx[i] = static_cast<double>(gradient[i] * scale_[i] - (frozen_ ? 0 : pull)) * inv_[id_[i]] +
              dsum[i];
    }
    Emit(kDx, dx, dx_size);
    if (Has(kAddend)) SumAddend(result_.outputs.at(kDx));
    if (Has(kScale)) SumParameter(kScale, kDscale, gradient);
    if (Has(kBias)) SumParameter(kBias, kDbias, gradient);
    Emit(kDresidual, gradient, dy_size);
  }

  void SumAddend(const Expectation& dx) {
    const Dims& shape = inputs_.at(kAddend).shape;
    const Index index = Spread(shape_, shape);
    Wide total(Product(shape));
    Vector allowance(total.size());
    for (size_t i = 0; i < index.size(); ++i) {
      total[index[i]] += dx.array.values[i];
      allowance[index[i]] += dx.allowance[i];
    }
    result_.outputs[kDaddend] = {{shape, Vector(total.begin(), total.end())}, std::move(allowance)};
  }

  // Each statistic that an output spans adds its own allowance.
  void SumParameter(Operand in, Operand out, const Vector& gradient) {
    struct Share {
      long double value = 0;
      double sum = 0;
      double squares = 0;
    };
    const Vector dy = SizeOfDy();
    const Index index = ParameterIndex(in);
    const size_t outputs = inputs_.at(in).values.size();
    // Elements in order of their statistic, by a counting sort.
    Index start(statistics_ + 1);
    for (size_t s = 0; s < statistics_; ++s)
      start[s + 1] = start[s] + static_cast<int32_t>(count_[s]);
    Index order(x_.size());
    Index next = start;
    for (size_t i = 0; i < x_.size(); ++i) order[next[id_[i]]++] = static_cast<int32_t>(i);
    Wide total(outputs);
    Vector allowance(outputs);
    std::vector<Share> shares(outputs);
    for (size_t s = 0; s < statistics_; ++s) {
      for (int32_t k = start[s]; k < start[s + 1]; ++k) {
        const int32_t i = order[k];
        Share& share = shares[index[i]];
        share = {share.value + gradient[i] * (out == kDscale ? Hat(i) : 1), share.sum + dy[i],
                 share.squares + dy[i] * dy[i]};
      }
      for (int32_t k = start[s]; k < start[s + 1]; ++k) {
        const int32_t output = index[order[k]];
        const Share share = std::exchange(shares[output], {});
        total[output] += share.value;
        allowance[output] +=
            tolerance_[s] * std::max(static_cast<double>(std::abs(share.value)),
                                     std::sqrt(share.squares) + std::abs(share.sum));
      }
    }
    result_.outputs[out] = {{inputs_.at(in).shape, Vector(total.begin(), total.end())},
                            std::move(allowance)};
  }

  const Descriptor& norm_;
  const Inputs& inputs_;
  const Dims& shape_;
  const bool precise_;
  const bool by_axes_;
  const size_t channel_;
  Dims statistic_shape_;
  size_t statistics_ = 0;
  bool frozen_ = false;
  Index real_, id_;                                            // By real element,
  Vector x_, scale_, scale_size_, z_;                          // likewise. The addend is in x_.
  Vector count_, mean_, variance_, inv_, tolerance_, z_size_;  // By statistic.
  Result result_;
};

}  // namespace

Result Compute(const ProblemSpec& spec, const Inputs& inputs, bool precise) {
  return Solver(spec, inputs, precise).Take();
}

double Ulp(DType dtype, double value) {
  const auto spacing = [&](int fraction_bits, int least_exponent) {
    return std::ldexp(
        1.0,
        std::max(value == 0 ? least_exponent : std::ilogb(value), least_exponent) - fraction_bits);
  };
  switch (dtype) {
    case DType::kFloat16:
      return spacing(10, -14);
    case DType::kBFloat16:
      return spacing(7, -126);
    case DType::kFloat32:
      return spacing(23, -126);
    case DType::kFloat64:
      return spacing(52, -1022);
    default:
      return 1;
  }
}

}  // namespace normd::reference
