#include "kernels/problem/layouts.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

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

// Parameters and statistics get 32-bit offsets.
bool SmallOperandsFit(const Form& form) {
  return std::ranges::all_of(AllOperands(), [&](Operand operand) {
    if (!form.has(operand) || ShapeOf(operand) == OperandShape::kLikeX) return true;
    int64_t furthest = 0;
    for (int i = 0; i < form.rank; ++i)
      furthest += (form.axes[i].extent - 1) * form.axes[i].stride[operand];
    return furthest <= kMaxIndex;
  });
}

// Takes a form's axes from the innermost outward.
class AxisReader {
 public:
  explicit AxisReader(const Form& form) : form_(form), next_(form.rank - 1) {}

  // Each of these returns the extent that it took, which is 1 if the next axis does not suit it.

  int64_t TakeUniform() { return NextIsReduced() && !VariesParameters(Next()) ? Take() : 1; }

  int64_t TakeDepth() { return NextIsReduced() && VariesParameters(Next()) ? TakeReduced() : 1; }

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
  int64_t Take() { return form_.axes[next_--].extent; }

  const Form& form_;
  int next_;
  int kept_ = kMaxKeptAxes;
  SmallAxes axes_;
};

std::optional<Dense> FindDense(const Form& form) {
  AxisReader reader(form);
  Dense dense;
  dense.length = reader.TakeUniform();
  dense.depth = reader.TakeDepth();
  dense.groups = reader.TakeKept();
  dense.rows = reader.TakeUniform();
  if (dense.rows > 1) dense.outer = reader.TakeKept();
  dense.axes = reader.axes();
  if (!reader.done() || dense.outer * dense.channels() > kMaxIndex / 2) return std::nullopt;
  return dense;
}

// The rows and columns walks keep no running statistics and share none with other ranks. They hold
// a parameter for each element of a statistic, so those must vary there, or be absent.
bool SuitsLayerWalks(const Form& form, const SmallAxes& axes) {
  const OperandSet present(form.present);
  if (axes.depth < 0 || form.settings.frozen || form.statistics > kMaxIndex / 2 ||
      form.count > kMaxIndex / 2 ||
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
    for (const int axis : rows.axes.kept)
      rows.alignment = std::gcd(rows.alignment, StrideOn(form, axis, operand));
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
  OperandSet tensors = OperandSet(form.present) & OperandsOf(OperandShape::kLikeX);
  // Backward, the residual matters only to undo an activation.
  if (form.backward() ? form.settings.activation == Activation::kNone : !form.applies())
    tensors -= {kResidual};
  return tensors;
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
         moderate(settings.x_quant_scale) && moderate(settings.out_quant_scale);
}

Layouts FindLayouts(const Form& form) {
  if (form.elements() == 0 || !SuitsFloat32(form) || !SmallOperandsFit(form)) return {};
  bool packed = true;
  for (const Operand operand : MovedTensors(form)) packed &= IsPacked(form, operand);
  if (!packed) return {.rows = FindRows(form, false)};
  return {FindDense(form), FindRows(form, true), FindColumns(form)};
}

}  // namespace normd::internal
