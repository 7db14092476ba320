#include "kernels/problem/binder.h"

#include <algorithm>
#include <numeric>

#include "normd/kernels/shards.h"
#include "normd/kernels/status.h"

namespace normd::internal {
namespace {

// Axes from the smallest stride to the largest; ties keep row-major order.
Dims InnermostFirst(const Dims& strides) {
  Dims order(strides.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
    return strides[a] != strides[b] ? strides[a] < strides[b] : a > b;
  });
  return order;
}

bool IsRowMajor(const Dims& shape, const Dims& strides) {
  int64_t expected = 1;
  for (size_t i = shape.size(); i-- > 0;) {
    if (shape[i] != 1 && strides[i] != expected) return false;
    expected *= shape[i];
  }
  return true;
}

Dims DenseInOrderOf(const TensorSpec& x) {
  if (x.strides.empty() || x.Elements() == 0) return {};
  Dims dense(x.shape.size());
  int64_t stride = 1;
  for (const int64_t axis : InnermostFirst(x.strides)) {
    if (x.strides[axis] == 0 && x.shape[axis] > 1) return {};
    dense[axis] = stride;
    stride *= x.shape[axis];
  }
  return dense;
}

bool MayOverlapItself(const TensorSpec& tensor) {
  if (tensor.Elements() == 0) return false;
  int64_t covered = 1;
  for (const int64_t axis : InnermostFirst(tensor.strides)) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] < covered) return true;
    covered += (tensor.shape[axis] - 1) * tensor.strides[axis];
  }
  return false;
}

absl::Status CheckOutputStrides(const TensorSpec& out) {
  if (out.strides.size() != out.shape.size() || !out.Validate("").ok()) {
    return Invalid("output_strides is ", ToString(out.strides),
                   "; expected a stride for each axis of ", ToString(out.shape),
                   ", none negative, with offsets below 2^48");
  }
  if (!MayOverlapItself(out)) return absl::OkStatus();
  return Invalid("output_strides is ", ToString(out.strides), ", which may overlap for shape ",
                 ToString(out.shape), "; expected each stride to step over the axes inside it");
}

class Binder {
 public:
  Binder(const ProblemSpec& spec, std::array<TensorSpec, kNumOperands>& specs, Form& form)
      : spec_(spec), kind_(spec.norm.kind), specs_(specs), x_(specs[kX]), form_(form) {}

  absl::Status Run() {
    for (const Operand operand : InputOperands()) {
      if (const auto& input = spec_.inputs[operand]) specs_[operand] = *input;
    }
    rank_ = static_cast<int>(x_.shape.size());
    form_.rank = rank_;
    for (int i = 0; i < rank_; ++i) form_.axes[i].extent = x_.shape[i];
    NORMD_RETURN_IF_ERROR(by_axes() ? ReduceListedAxes() : ReduceByKind());
    NORMD_RETURN_IF_ERROR(DescribeOutputs());
    for (const Operand operand : AllOperands()) {
      if (!form_.has(operand)) continue;
      form_.dtype[operand] = specs_[operand].dtype;
      NORMD_RETURN_IF_ERROR(Bind(operand));
    }
    if (form_.has(kLengths)) DescribePadding();
    if (kind_ == Kind::kGroup) SplitChannelsIntoGroups();
    return absl::OkStatus();
  }

 private:
  bool by_axes() const { return kind_ == Kind::kLayer || kind_ == Kind::kRms; }
  bool per_sample() const { return kind_ == Kind::kGroup || kind_ == Kind::kInstance; }

  absl::Status ReduceListedAxes() {
    const Dims axes = spec_.norm.axes.empty() ? Dims{-1} : spec_.norm.axes;
    for (const int64_t axis : axes) {
      if (axis < -rank_ || axis >= rank_) {
        return Invalid("norm.axes holds ", axis, "; expected ", -rank_, " to ", rank_ - 1,
                       " for x of shape ", ToString(x_.shape));
      }
      bool& reduced = form_.axes[axis < 0 ? axis + rank_ : axis].reduced;
      if (reduced) return Invalid("norm.axes is ", ToString(axes), "; expected each axis once");
      reduced = true;
    }
    for (int i = 0; i < rank_; ++i) {
      const bool reduced = form_.axes[i].reduced;
      statistic_shape_.push_back(reduced ? 1 : x_.shape[i]);
      if (!reduced) statistic_axes_.push_back(i);
      if (reduced || !parameter_shape_.empty())
        parameter_shape_.push_back(reduced ? x_.shape[i] : 1);
    }
    return absl::OkStatus();
  }

  absl::Status ReduceByKind() {
    if (rank_ < 2) {
      return Invalid("x.shape is ", ToString(x_.shape), "; ", Name(kind_),
                     " norm needs at least the axes N and C");
    }
    channel_ = spec_.norm.layout == Layout::kChannelsLast ? rank_ - 1 : 1;
    parameter_axes_ = {channel_};
    if (kind_ == Kind::kBatchPerActivation) {
      parameter_axes_.resize(rank_ - 1);
      std::iota(parameter_axes_.begin(), parameter_axes_.end(), 1);
    }
    statistic_axes_ = per_sample() ? Dims{0, channel_} : parameter_axes_;
    for (int i = 0; i < rank_; ++i) form_.axes[i].reduced = true;
    for (const int64_t axis : statistic_axes_) {
      form_.axes[axis].reduced = false;
      statistic_shape_.push_back(x_.shape[axis]);
    }
    for (const int64_t axis : parameter_axes_) parameter_shape_.push_back(x_.shape[axis]);
    if (kind_ == Kind::kGroup) {
      const int64_t channels = x_.shape[channel_];
      if (channels % spec_.norm.groups != 0 || spec_.norm.groups > std::max<int64_t>(channels, 1)) {
        return Invalid("norm.groups is ", spec_.norm.groups, "; expected a divisor of the ",
                       channels, " channels on axis ", channel_, " of x");
      }
      statistic_shape_[1] = spec_.norm.groups;
    }
    return absl::OkStatus();
  }

  absl::Status DescribeOutputs() {
    TensorSpec out{.shape = x_.shape, .strides = spec_.output_strides};
    if (out.strides.empty()) {
      out.strides = DenseInOrderOf(x_);
    } else {
      NORMD_RETURN_IF_ERROR(CheckOutputStrides(out));
    }
    if (!out.strides.empty() && IsRowMajor(out.shape, out.strides)) out.strides.clear();
    out.dtype = spec_.norm.output_dtype.value_or(x_.dtype);
    out.quant_scale = spec_.norm.output_quant_scale.value_or(0);
    specs_[kY] = specs_[kDx] = specs_[kDresidual] = out;
    specs_[kSum] = {x_.dtype, out.shape, out.strides};

    const DType dtype = x_.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
    // A gradient takes the shape of its parameter, or else of the other one.
    const auto gradient_shape = [&](Operand own, Operand other) {
      if (form_.has(own)) return specs_[own].shape;
      return form_.has(other) ? specs_[other].shape : parameter_shape_;
    };
    specs_[kDscale] = {dtype, gradient_shape(kScale, kBias)};
    specs_[kDbias] = {dtype, gradient_shape(kBias, kScale)};
    const Dims& addend_shape = specs_[kAddend].shape;
    specs_[kDaddend] = {dtype, addend_shape, addend_shape == x_.shape ? out.strides : Dims{}};
    specs_[kSavedMeanOut] = specs_[kSavedInvVarianceOut] = {dtype, statistic_shape_};
    for (const auto& [old, updated] : {std::pair(kRunningMean, kRunningMeanOut),
                                       std::pair(kRunningVariance, kRunningVarianceOut)}) {
      specs_[updated] = spec_.running_in_place ? specs_[old] : TensorSpec{dtype, specs_[old].shape};
      if (form_.has(updated) && MayOverlapItself(specs_[updated])) {
        return Invalid(Name(old), ".strides is ", ToString(specs_[old].strides),
                       "; expected memory for each element, since it is updated in place");
      }
    }
    specs_[kShardOut] = ShardSpec(TensorSpec{.shape = statistic_shape_}.Elements());
    return absl::OkStatus();
  }

  absl::Status Bind(Operand operand) {
    const TensorSpec& tensor = specs_[operand];
    switch (ShapeOf(operand)) {
      case OperandShape::kParameter:
        if (!by_axes()) return BindChannels(operand);
        return Expect(Broadcast(operand, AllAxes(), x_.shape), operand, x_.shape,
                      "a shape that broadcasts to ");
      case OperandShape::kStatistic:
        return Expect(by_axes() ? BindLayerStatistic(operand)
                                : Match(operand, statistic_axes_, statistic_shape_),
                      operand, statistic_shape_);
      case OperandShape::kRunning:
        return BindRunning(operand);
      case OperandShape::kShard:
        return BindShard(operand);
      case OperandShape::kBroadcast:
        return Expect(std::ssize(tensor.shape) == rank_ && Broadcast(operand, AllAxes(), x_.shape),
                      operand, x_.shape, "the rank of x, and on each axis 1 or the extent in ");
      case OperandShape::kSample:
        return BindLengths();
      case OperandShape::kLikeX:
        break;
    }
    return Expect(tensor.shape == x_.shape && Broadcast(operand, AllAxes(), x_.shape), operand,
                  x_.shape, "the shape of x, ");
  }

  absl::Status BindChannels(Operand operand) {
    const bool shared = Match(operand, parameter_axes_, parameter_shape_);
    if (!per_sample()) return Expect(shared, operand, parameter_shape_);
    const Dims each = {x_.shape[0], x_.shape[channel_]};
    return Expect(shared || Match(operand, {0, channel_}, each), operand, each,
                  ToString(parameter_shape_) + " or ");
  }

  // A shard's strides count Partials.
  absl::Status BindShard(Operand operand) {
    const TensorSpec& tensor = specs_[operand];
    const Dims& shape = specs_[kShardOut].shape;
    form_.axes[channel_].stride[operand] = 1;
    if (per_sample()) form_.axes[0].stride[operand] = statistic_shape_[1];
    const char* rows = kind_ == Kind::kGroup ? "N and of norm.groups"
                       : per_sample()        ? "N and of C"
                                             : "C";
    return Expect(tensor.dtype == DType::kFloat64 && tensor.shape == shape &&
                      IsRowMajor(tensor.shape, tensor.EffectiveStrides()),
                  operand, shape,
                  absl::StrCat("dense float64 with a row for each of ", rows, ": "));
  }

  absl::Status BindLengths() {
    const TensorSpec& lengths = specs_[kLengths];
    if (rank_ < 3) {
      return Invalid("lengths was sent, and x has shape ", ToString(x_.shape),
                     "; expected a spatial axis besides N and C");
    }
    if (lengths.shape != Dims{x_.shape[0]}) {
      return Invalid("lengths has shape ", ToString(lengths.shape),
                     "; expected one length for each ", "of the ", x_.shape[0], " samples of x");
    }
    if (!IsRowMajor(lengths.shape, lengths.EffectiveStrides()))
      return Invalid("lengths.strides is ", ToString(lengths.strides), "; expected [1]");
    form_.axes[0].stride[kLengths] = 1;
    return absl::OkStatus();
  }

  void DescribePadding() {
    const int first = channel_ == 1 ? 2 : 1;
    int64_t positions = 1;
    for (int i = first + rank_ - 3; i > first; --i) {
      form_.axes[i].stride[kPosition] = positions;
      positions *= x_.shape[i];
    }
    form_.axes[first].stride[kPosition] = positions;
    const int64_t channels = kind_ == Kind::kGroup ? x_.shape[channel_] / spec_.norm.groups : 1;
    form_.padding = {.samples = x_.shape[0],
                     .extent = x_.shape[first],
                     .positions_per_step = positions,
                     .count_per_step = positions * channels,
                     .spans_samples = kind_ == Kind::kBatch};
  }

  absl::Status BindRunning(Operand operand) {
    const bool per_statistic = Match(operand, statistic_axes_, statistic_shape_);
    if (kind_ != Kind::kInstance) return Expect(per_statistic, operand, statistic_shape_);
    if (!per_statistic && !Match(operand, parameter_axes_, parameter_shape_)) {
      return Expect(false, operand, statistic_shape_, ToString(parameter_shape_) + " or ");
    }
    if (operand == kRunningMean) form_.settings.averages_running = !per_statistic;
    return Expect(form_.settings.averages_running != per_statistic, operand,
                  specs_[kRunningMean].shape, "the shape of running_mean, ");
  }

  bool BindLayerStatistic(Operand operand) {
    const TensorSpec& tensor = specs_[operand];
    if (tensor.shape.size() == statistic_axes_.size()) {
      Dims kept;
      for (const int64_t axis : statistic_axes_) kept.push_back(x_.shape[axis]);
      if (Broadcast(operand, statistic_axes_, kept)) return true;
    }
    // It may have been expanded to the shape of x, but may not vary there.
    return Broadcast(operand, AllAxes(), x_.shape) &&
           std::none_of(form_.axes, form_.axes + rank_, [&](const Axis& axis) {
             return axis.reduced && axis.stride[operand] != 0;
           });
  }

  // Binds a tensor whose shape is `extents`, give or take axes of size 1.
  bool Match(Operand operand, const Dims& axes, const Dims& extents) {
    const TensorSpec& tensor = specs_[operand];
    const Dims strides = tensor.EffectiveStrides();
    Dims bound(rank_, 0);
    size_t next = 0;
    for (size_t i = 0; i < tensor.shape.size(); ++i) {
      if (tensor.shape[i] == 1) continue;
      while (next < extents.size() && extents[next] == 1) ++next;
      if (next == extents.size() || extents[next] != tensor.shape[i]) return false;
      bound[axes[next++]] = strides[i];
    }
    while (next < extents.size() && extents[next] == 1) ++next;
    return next == extents.size() && Keep(operand, bound);
  }

  // Binds a tensor that broadcasts to `extents` by NumPy's rules.
  bool Broadcast(Operand operand, const Dims& axes, const Dims& extents) {
    const TensorSpec& tensor = specs_[operand];
    if (tensor.shape.size() > extents.size()) return false;
    const size_t skipped = extents.size() - tensor.shape.size();
    const Dims strides = tensor.EffectiveStrides();
    Dims bound(rank_, 0);
    for (size_t i = 0; i < tensor.shape.size(); ++i) {
      if (tensor.shape[i] == 1) continue;
      if (tensor.shape[i] != extents[skipped + i]) return false;
      bound[axes[skipped + i]] = strides[i];
    }
    return Keep(operand, bound);
  }

  bool Keep(Operand operand, const Dims& strides) {
    for (int i = 0; i < rank_; ++i) form_.axes[i].stride[operand] = strides[i];
    return true;
  }

  Dims AllAxes() const {
    Dims axes(rank_);
    std::iota(axes.begin(), axes.end(), 0);
    return axes;
  }

  absl::Status Expect(bool bound, Operand operand, const Dims& shape,
                      absl::string_view prefix = "") const {
    if (bound) return absl::OkStatus();
    return Invalid(Name(operand), ".shape is ", ToString(specs_[operand].shape), "; expected ",
                   prefix, ToString(shape));
  }

  void SplitChannelsIntoGroups() {
    Axis& group = form_.axes[channel_];
    Axis& member = form_.axes[form_.rank++];
    member = group;
    member.reduced = true;
    member.extent = group.extent / spec_.norm.groups;
    group.extent = spec_.norm.groups;
    for (const Operand operand : AllOperands()) {
      // Statistics and shards were bound by group, and everything else by channel.
      if (ShapeOf(operand) == OperandShape::kStatistic ||
          ShapeOf(operand) == OperandShape::kShard) {
        member.stride[operand] = 0;
      } else {
        group.stride[operand] *= std::max<int64_t>(member.extent, 1);
      }
    }
  }

  const ProblemSpec& spec_;
  const Kind kind_;
  std::array<TensorSpec, kNumOperands>& specs_;
  const TensorSpec& x_;
  Form& form_;
  int rank_ = 0;
  int channel_ = 0;
  Dims statistic_axes_;
  Dims statistic_shape_;
  Dims parameter_axes_;
  Dims parameter_shape_;
};

}  // namespace

absl::Status BindOperands(const ProblemSpec& spec, std::array<TensorSpec, kNumOperands>& specs,
                          Form& form) {
  return Binder(spec, specs, form).Run();
}

}  // namespace normd::internal
