#include "tests/reference/reference.h"

#include <algorithm>
#include <cmath>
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
        x_(inputs.at(kX).values),
        precise_(precise),
        by_axes_(norm_.kind == Kind::kLayer || norm_.kind == Kind::kRms),
        channel_(norm_.layout == Layout::kChannelsLast ? shape_.size() - 1 : 1) {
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
  }

  Result Take() { return std::move(result_); }

 private:
  bool Has(Operand operand) const { return inputs_.contains(operand); }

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
    id_ = Spread(shape_, kept);
    if (norm_.kind == Kind::kGroup) {
      for (int32_t& id : id_) id /= static_cast<int32_t>(shape_[channel_] / norm_.groups);
    }
    statistics_ = Product(statistic_shape_);
    count_ =
        statistics_ == 0 ? 0 : static_cast<double>(x_.size()) / static_cast<double>(statistics_);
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
    const double divisor = std::max(count_, 1.0);
    for (size_t s = 0; s < statistics_; ++s)
      sum[s] = norm_.kind == Kind::kRms ? 0 : first[s] + sum[s] / divisor;
    for (size_t i = 0; i < x_.size(); ++i)
      squares[id_[i]] += (x_[i] - sum[id_[i]]) * (x_[i] - sum[id_[i]]);

    const bool running = norm_.mode == Mode::kInference && Has(kRunningMean);
    const bool saved = Has(kSavedInvVariance);
    frozen_ = norm_.mode == Mode::kInference && (running || saved) && !by_axes_ &&
              norm_.kind != Kind::kGroup;
    for (size_t s = 0; s < statistics_; ++s) {
      mean_.push_back(running ? Sent(kRunningMean, s) : static_cast<double>(sum[s]));
      variance_.push_back(running ? Sent(kRunningVariance, s)
                                  : static_cast<double>(squares[s] / divisor));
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
    return Spread(shape_, by_axes_ ? inputs_.at(operand).shape : ChannelShape());
  }

  Vector Expand(Operand operand, double absent) const {
    Vector values(x_.size(), absent);
    if (!Has(operand)) return values;
    if (operand == kResidual) return inputs_.at(operand).values;
    const Index index = ParameterIndex(operand);
    const Vector& sent = inputs_.at(operand).values;
    for (size_t i = 0; i < values.size(); ++i) values[i] = sent[index[i]];
    return values;
  }

  double Hat(size_t i) const { return (x_[i] - mean_[id_[i]]) * inv_[id_[i]]; }

  void Normalize() {
    scale_ = Expand(kScale, 1);
    z_ = Expand(kBias, 0);
    const Vector residual = Expand(kResidual, 0);
    z_size_.assign(statistics_, 0);
    for (size_t i = 0; i < x_.size(); ++i) {
      Raise(z_size_[id_[i]],
            (1 + std::abs(Hat(i))) * std::abs(scale_[i]) + std::abs(z_[i]) + std::abs(residual[i]));
      z_[i] += Hat(i) * scale_[i] + residual[i];
    }
    if (norm_.activation != Activation::kRelu && norm_.activation != Activation::kLeakyRelu) return;
    for (size_t i = 0; i < x_.size(); ++i) {
      if (std::abs(z_[i]) <= tolerance_[id_[i]] * z_size_[id_[i]])
        result_.near_kink.push_back(static_cast<int64_t>(i));
    }
  }

  // An output with the shape of x, whose S is at least `size` by statistic.
  void Emit(Operand operand, Vector values, Vector size) {
    for (size_t i = 0; i < values.size(); ++i) Raise(size[id_[i]], values[i]);
    Vector allowance(values.size());
    for (size_t i = 0; i < values.size(); ++i) allowance[i] = tolerance_[id_[i]] * size[id_[i]];
    result_.outputs[operand] = {{shape_, std::move(values)}, std::move(allowance)};
  }

  double Leak() const {
    return norm_.activation == Activation::kRelu ? 0 : norm_.activation_alpha.value_or(0.01);
  }

  void Forward() {
    for (double& z : z_) {
      if (norm_.activation == Activation::kSilu) {
        z /= 1 + std::exp(-z);
      } else if (norm_.activation != Activation::kNone && z < 0) {
        z = Leak() == 0 ? 0 : z * Leak();
      }
    }
    Emit(kY, std::move(z_), z_size_);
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
        if (!norm_.biased_running_variance && count_ > 1) target[s] *= count_ / (count_ - 1);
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
    if (!x_.empty()) {
      const double samples =
          static_cast<double>(statistics_) / static_cast<double>(old.values.size());
      for (size_t i = 0; i < old.values.size(); ++i) {
        updated.array.values[i] *= 1 - norm_.momentum;
        updated.allowance[i] = tolerance_[i] * std::abs(updated.array.values[i]);
      }
      for (size_t s = 0; s < statistics_; ++s) {
        updated.array.values[s % old.values.size()] += norm_.momentum * target[s] / samples;
        updated.allowance[s % old.values.size()] += norm_.momentum * allowance[s] / samples;
      }
    }
    result_.outputs[out] = std::move(updated);
  }

  void Backward() {
    const Vector& dy = inputs_.at(kDy).values;
    Vector gradient = dy;
    Wide sum(statistics_), moment(statistics_);
    Vector dx_size(statistics_), dy_size(statistics_);
    for (size_t i = 0; i < x_.size(); ++i) {
      if (norm_.activation == Activation::kSilu) {
        const double sigmoid = 1 / (1 + std::exp(-z_[i]));
        gradient[i] *= sigmoid + z_[i] * sigmoid * (1 - sigmoid);
      } else if (norm_.activation != Activation::kNone && z_[i] <= 0) {
        gradient[i] = Leak() == 0 ? 0 : gradient[i] * Leak();
      }
      sum[id_[i]] += gradient[i] * scale_[i];
      moment[id_[i]] += gradient[i] * scale_[i] * Hat(i);
      Raise(dx_size[id_[i]], dy[i] * scale_[i] * inv_[id_[i]]);
      Raise(dy_size[id_[i]], dy[i]);
    }
    Vector dx(x_.size());
    for (size_t i = 0; i < x_.size(); ++i) {
      const long double pull =
          ((norm_.kind == Kind::kRms ? 0 : sum[id_[i]]) + Hat(i) * moment[id_[i]]) / count_;
      dx[i] = static_cast<double>(gradient[i] * scale_[i] - (frozen_ ? 0 : pull)) * inv_[id_[i]];
    }
    Emit(kDx, std::move(dx), dx_size);
    if (Has(kScale)) SumParameter(kScale, kDscale, gradient);
    if (Has(kBias)) SumParameter(kBias, kDbias, gradient);
    Emit(kDresidual, std::move(gradient), dy_size);
  }

  // Each statistic that an output spans adds its own allowance.
  void SumParameter(Operand in, Operand out, const Vector& gradient) {
    struct Share {
      long double value = 0;
      double sum = 0;
      double squares = 0;
    };
    const Vector& dy = inputs_.at(kDy).values;
    const Index index = ParameterIndex(in);
    const size_t outputs = inputs_.at(in).values.size();
    // Elements in order of their statistic, by a counting sort.
    const auto count = static_cast<size_t>(count_);
    Index order(x_.size());
    Index filled(statistics_);
    for (size_t i = 0; i < x_.size(); ++i)
      order[id_[i] * count + filled[id_[i]]++] = static_cast<int32_t>(i);
    Wide total(outputs);
    Vector allowance(outputs);
    std::vector<Share> shares(outputs);
    for (size_t s = 0; s < statistics_; ++s) {
      for (size_t k = s * count; k < (s + 1) * count; ++k) {
        const int32_t i = order[k];
        Share& share = shares[index[i]];
        share = {share.value + gradient[i] * (out == kDscale ? Hat(i) : 1), share.sum + dy[i],
                 share.squares + dy[i] * dy[i]};
      }
      for (size_t k = s * count; k < (s + 1) * count; ++k) {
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
  const Vector& x_;
  const bool precise_;
  const bool by_axes_;
  const size_t channel_;
  Dims statistic_shape_;
  size_t statistics_ = 0;
  double count_ = 0;
  bool frozen_ = false;
  Index id_;                                           // By element,
  Vector scale_, z_;                                   // likewise.
  Vector mean_, variance_, inv_, tolerance_, z_size_;  // By statistic.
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
