#include "kernels/problem/layouts.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "kernels/op/activations.h"

namespace normd::internal {
namespace {

constexpr int64_t kMaxIndex = std::numeric_limits<int32_t>::max();

bool IsPacked(const Form& form, Operand operand) {
  int64_t packed = 1;
  for (int i = form.rank; i-- > 0;) {
    if (form.axes[i].stride[operand] != packed) return false;
    packed *= form.axes[i].extent;
  }
  return true;
}

bool ArePacked(const Form& form, OperandSet operands) {
  for (const Operand operand : operands) {
    if (!IsPacked(form, operand)) return false;
  }
  return true;
}

// Parameters and statistics get 32-bit offsets.
bool OffsetsFit(const Form& form, OperandSet operands) {
  return std::ranges::all_of(AllOperands(), [&](Operand operand) {
    if (!form.has(operand) || !operands.has(operand)) return true;
    int64_t furthest = 0;
    for (int i = 0; i < form.rank; ++i)
      furthest += (form.axes[i].extent - 1) * form.axes[i].stride[operand];
    return furthest <= kMaxIndex;
  });
}

// Takes a form's axes from the innermost outward.
class AxisReader {
 public:
  explicit AxisReader(const Form& form, bool small_addend = false)
      : form_(form), small_addend_(small_addend), next_(form.rank - 1) {}

  // Each of these returns the extent that it took, which is 1 if the next axis does not suit it.

  int64_t TakeUniform() { return NextIsReduced() && !NextHasChannels() ? Take() : 1; }

  int64_t TakeDepth() { return NextIsReduced() && NextHasChannels() ? TakeReduced() : 1; }

  int64_t TakeReduced() {
    if (!NextIsReduced()) return 1;
    axes_.depth = next_;
    return Take();
  }

  // With `shared`, it stops at an axis along which parameters vary.
  int64_t TakeKept(bool shared = false) {
    int64_t extent = 1;
    while (next_ >= 0 && !Next().reduced && kept_ > 0 && !(shared && VariesParameters(Next()))) {
      axes_.kept[--kept_] = next_;
      extent *= Take();
    }
    return extent;
  }

  bool done() const { return next_ < 0; }
  const SmallAxes& axes() const { return axes_; }

 private:
  const Axis& Next() const { return form_.axes[next_]; }
  bool NextIsReduced() const { return next_ >= 0 && Next().reduced; }
  bool NextHasChannels() const {
    const auto& stride = Next().stride;
    // A line of a padded tensor must not take in a group's channels.
    if (form_.has(kLengths) && stride[kLengths] == 0 && stride[kPosition] == 0) return true;
    return VariesParameters(Next()) ||
           (small_addend_ && (stride[kAddend] != 0 || stride[kDaddend] != 0));
  }
  int64_t Take() { return form_.axes[next_--].extent; }

  const Form& form_;
  const bool small_addend_;
  int next_;
  int kept_ = kMaxKeptAxes;
  SmallAxes axes_;
};

// Returns 0 if the lines of `dense` do not line up with the samples and their positions.
int64_t LinesPerSample(const Form& form, const Dense& dense) {
  const Padding& padding = form.padding;
  const int64_t positions = padding.extent * padding.positions_per_step;
  const bool runs = dense.length > 1;
  const int64_t pitch = runs ? 1 : dense.channels();
  const int64_t lines = form.elements() / (runs ? dense.length : pitch);
  const auto holds_all_positions = [&](const Axis& axis) {
    return axis.stride[kPosition] == 1 && axis.extent == positions && axis.stride[kX] == pitch;
  };
  const bool suits =
      (padding.samples == 1 || form.axes[0].stride[kLengths] == 1) &&
      (positions == 1 || std::any_of(form.axes, form.axes + form.rank, holds_all_positions)) &&
      (runs ? dense.length == positions : lines == padding.samples * positions) &&
      std::max(lines, positions) <= kMaxIndex / 2;
  return suits ? lines / padding.samples : 0;
}

std::optional<Dense> FindDense(const Form& form, bool small_addend) {
  AxisReader reader(form, small_addend);
  Dense dense{.small_addend = small_addend};
  dense.length = reader.TakeUniform();
  dense.depth = reader.TakeDepth();
  dense.groups = reader.TakeKept();
  dense.rows = reader.TakeUniform();
  // Lengths keep the samples from merging with their positions.
  if (form.has(kLengths)) dense.rows *= reader.TakeUniform();
  if (dense.rows > 1) dense.outer = reader.TakeKept();
  dense.axes = reader.axes();
  if (!reader.done() || dense.outer * dense.channels() > kMaxIndex / 2) return std::nullopt;
  // Such an addend has as many values as x, or is better read along the rows of a layer norm.
  if (small_addend && dense.rows * dense.length == 1) return std::nullopt;
  if (!form.has(kLengths)) return dense;
  dense.lines_per_sample = LinesPerSample(form, dense);
  return dense.lines_per_sample > 0 ? std::optional(dense) : std::nullopt;
}

// The rows and columns walks keep no running statistics and share none with other ranks. They hold
// a parameter for each element of a statistic, so those must vary there, or be absent.
bool SuitsLayerWalks(const Form& form, const SmallAxes& axes) {
  const OperandSet present(form.present);
  if (axes.depth < 0 || form.settings.frozen || form.has(kLengths) ||
      form.statistics > kMaxIndex / 2 || form.count > kMaxIndex / 2 ||
      present.has_any(OperandsOf(OperandShape::kRunning) | OperandsOf(OperandShape::kShard))) {
    return false;
  }
  return VariesParameters(form.axes[axes.depth]) ||
         !present.has_any(OperandsOf(OperandShape::kParameter));
}

std::optional<Rows> FindRows(const Form& form, bool packed) {
  AxisReader reader(form);
  Rows rows{.gapped = !packed};
  rows.alignment = rows.width = reader.TakeReduced();
  rows.rows_per_set = reader.TakeKept(/*shared=*/true);
  rows.sets = reader.TakeKept();
  rows.axes = reader.axes();
  if (!reader.done() || !SuitsLayerWalks(form, rows.axes) || rows.sets * rows.width > kMaxIndex / 2)
    return std::nullopt;
  for (const Operand operand : MovedTensors(form)) {
    if (StrideOn(form, rows.axes.depth, operand) != 1) return std::nullopt;
    for (const int axis : rows.axes.kept) {
      const int64_t stride = StrideOn(form, axis, operand);
      // Rows may share an addend, but the walk cannot sum their gradients into one.
      if (operand == kDaddend && axis >= 0 && stride == 0) return std::nullopt;
      rows.alignment = std::gcd(rows.alignment, stride);
    }
  }
  return rows;
}

std::optional<Columns> FindColumns(const Form& form) {
  AxisReader reader(form);
  Columns columns{};
  columns.inner = reader.TakeKept(/*shared=*/true);
  columns.depth = reader.TakeReduced();
  columns.outer = reader.TakeKept(/*shared=*/true);
  columns.axes = reader.axes();
  if (!reader.done() || columns.inner == 1 || !SuitsLayerWalks(form, columns.axes))
    return std::nullopt;
  return columns;
}

}  // namespace

bool VariesParameters(const Axis& axis) {
  return std::ranges::any_of(AllOperands(), [&](Operand operand) {
    return axis.stride[operand] != 0 && InfoOf(operand).shape == OperandShape::kParameter;
  });
}

OperandSet MovedTensors(const Form& form) {
  OperandSet tensors = OperandSet(form.present) & kElementwiseSet;
  if (!form.finds_dx()) tensors -= {kDsum};
  // Backward, the residual matters only to undo an activation.
  if (form.backward() ? form.settings.activation == Activation::kNone : !form.applies())
    tensors -= {kResidual};
  return tensors;
}

bool DresidualHoldsGradient(const Form& form) {
  const Activation activation = form.settings.activation;
  return form.has(kDresidual) && form.dtype[kDresidual] == form.dtype[kDy] &&
         activation != Activation::kNone && OnlySelects(activation);
}

bool SuitsFloat32(const Form& form) {
  for (const Operand operand : MovedTensors(form)) {
    if (form.dtype[operand] == DType::kFloat64) return false;
  }
  const Settings& settings = form.settings;
  // Below this epsilon, squares that underflow would matter. The other limits keep products of the
  // settings within range.
  const auto moderate = [](double scale) { return scale > 1e-15 && scale < 1e15; };
  return settings.epsilon >= 1e-20 && settings.epsilon < 1e30 && std::abs(settings.alpha) < 1e30 &&
         std::abs(settings.scale_offset) < 1e30 && moderate(settings.x_quant_scale) &&
         moderate(settings.out_quant_scale);
}

Layouts FindLayouts(const Form& form) {
  const OperandSet small = OperandSet(form.present) - kElementwiseSet;
  // Each of a shard's Partials has three values.
  const bool shards_fit = !small.has(kGlobalMoments) || form.statistics <= kMaxIndex / 3;
  if (form.elements() == 0 || !SuitsFloat32(form) || !OffsetsFit(form, small) || !shards_fit)
    return {};
  const OperandSet tensors = MovedTensors(form);
  if (ArePacked(form, tensors))
    return {FindDense(form, false), FindRows(form, true), FindColumns(form)};
  if (const std::optional<Rows> rows = FindRows(form, false)) return {.rows = rows};
  if (!ArePacked(form, tensors - kBroadcastSet) || !OffsetsFit(form, kBroadcastSet)) return {};
  return {.dense = FindDense(form, true)};
}

}  // namespace normd::internal
