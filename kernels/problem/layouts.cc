#include "kernels/problem/layouts.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace normd::internal {
namespace {

constexpr int64_t kMaxIndex = std::numeric_limits<int32_t>::max();

bool VariesParameters(const Axis& axis) {
  return (axis.stride[kScale] | axis.stride[kBias] | axis.stride[kDscale] | axis.stride[kDbias]) !=
         0;
}

// Full-size operands must be packed alike; the rest get 32-bit offsets.
bool StridesFit(const Form& form) {
  for (const Operand operand : AllOperands()) {
    if (!form.has(operand)) continue;
    const bool full_size = ShapeOf(operand) == OperandShape::kLikeX;
    int64_t packed = 1;
    int64_t furthest = 0;
    for (int i = form.rank; i-- > 0;) {
      const Axis& axis = form.axes[i];
      if (full_size && axis.stride[operand] != packed) return false;
      packed *= axis.extent;
      furthest += (axis.extent - 1) * axis.stride[operand];
    }
    if (!full_size && furthest > kMaxIndex) return false;
  }
  return true;
}

// The tuned paths work in float32.
bool NeedsFloat64(const Form& form) {
  const Settings& settings = form.settings;
  // Below this epsilon, squares that underflow would matter. The other limits
  // keep products of the settings within range.
  const auto moderate = [](double scale) { return scale > 1e-15 && scale < 1e15; };
  const bool in_range = settings.epsilon >= 1e-20 && settings.epsilon < 1e30 &&
                        std::abs(settings.alpha) < 1e30 && moderate(settings.x_quant_scale) &&
                        moderate(settings.out_quant_scale);
  // Frozen statistics may lie any distance from the data, and float32's error
  // in dscale grows with that distance.
  return form.dtype[kX] == DType::kFloat64 || !in_range || (settings.frozen && form.has(kDscale));
}

}  // namespace

std::optional<Dense> FindDense(const Form& form) {
  if (form.elements() == 0 || NeedsFloat64(form) || !StridesFit(form)) {
    return std::nullopt;
  }
  Dense dense;
  int next = form.rank - 1;
  int kept = kMaxKeptAxes;
  const auto take_reduced = [&](bool with_parameters, int64_t& extent) {
    if (next < 0 || !form.axes[next].reduced ||
        VariesParameters(form.axes[next]) != with_parameters)
      return false;
    extent = form.axes[next--].extent;
    return true;
  };
  const auto take_kept = [&](int64_t& extent) {
    for (; next >= 0 && !form.axes[next].reduced && kept > 0; --next) {
      extent *= form.axes[next].extent;
      dense.kept_axes[--kept] = next;
    }
  };
  take_reduced(false, dense.length);
  if (take_reduced(true, dense.depth)) dense.depth_axis = next + 1;
  take_kept(dense.groups);
  if (take_reduced(false, dense.rows)) take_kept(dense.outer);
  if (next >= 0 || dense.outer * dense.channels() > kMaxIndex / 2) return std::nullopt;
  return dense;
}

int64_t StatisticsPerParameterSet(const Form& form, const Dense& dense) {
  int64_t count = 1;
  for (int i = kMaxKeptAxes - 1; i >= 0 && dense.kept_axes[i] >= 0; --i) {
    const Axis& axis = form.axes[dense.kept_axes[i]];
    if (VariesParameters(axis)) break;
    count *= axis.extent;
  }
  return count;
}

}  // namespace normd::internal
