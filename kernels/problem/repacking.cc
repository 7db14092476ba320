#include "kernels/problem/repacking.h"

#include <algorithm>
#include <tuple>

#include "kernels/general/formulas.h"
#include "kernels/problem/collapse.h"
#include "kernels/problem/layouts.h"

namespace normd::internal {
namespace {

// Whether a packed copy of `operand` has this axis.
bool Spans(Operand operand, const Axis& axis) {
  switch (ShapeOf(operand)) {
    case OperandShape::kLikeX:
    case OperandShape::kBroadcast:
      return true;
    case OperandShape::kSample:
      return axis.stride[operand] != 0;
    case OperandShape::kParameter:
      return VariesParameters(axis);
    case OperandShape::kStatistic:
    case OperandShape::kRunning:
    case OperandShape::kShard:
      break;
  }
  return !axis.reduced;
}

// The copy that packs `operand` in the order of the form's axes.
Copy PackingCopy(const Form& form, Operand operand) {
  Copy copy{.operand = operand, .element_bytes = SizeOf(form.dtype[operand])};
  int64_t packed = 1;
  for (int i = form.rank; i-- > 0;) {
    const Axis& axis = form.axes[i];
    if (!Spans(operand, axis)) continue;
    Copy::Axis next{axis.extent, axis.stride[operand], packed};
    if (!IsInput(operand)) std::swap(next.from, next.to);
    packed *= axis.extent;
    Copy::Axis* last = copy.axes.empty() ? nullptr : &copy.axes.back();
    if (last != nullptr && last->from * last->extent == next.from &&
        last->to * last->extent == next.to) {
      last->extent *= next.extent;
    } else {
      copy.axes.push_back(next);
    }
  }
  if (copy.axes.empty()) copy.axes.push_back({1, 1, 1});
  return copy;
}

bool ChangesNothing(const Copy& copy) {
  return copy.axes.size() == 1 && copy.axes[0].from == copy.axes[0].to;
}

bool HasAlignedRows(const Form& form, Operand operand, int alignment) {
  const Axis* const row = form.axes + form.rank - 1;
  return form.rank > 0 && row->stride[operand] == 1 && row->extent % alignment == 0 &&
         std::all_of(form.axes, row,
                     [&](const Axis& axis) { return axis.stride[operand] % alignment == 0; });
}

// Packs each of `operands` that is not packed already.
Repacking Pack(const Form& ordered, OperandSet operands) {
  Repacking repacking{ordered};
  Form& form = repacking.form;
  for (const Operand operand : operands) {
    Copy copy = PackingCopy(ordered, operand);
    if (ChangesNothing(copy)) continue;
    copy.offset = repacking.bytes;
    repacking.bytes += RoundUp<size_t>(copy.elements() * copy.element_bytes, 256);
    repacking.copies.push_back(copy);
    int64_t packed = 1;
    for (int i = form.rank; i-- > 0;) {
      const bool spans = Spans(operand, ordered.axes[i]);
      form.axes[i].stride[operand] = spans ? packed : 0;
      if (spans) packed *= form.axes[i].extent;
    }
  }
  MergeAxes(form);
  return repacking;
}

Form InMemoryOrderOf(Form form, Operand operand) {
  // A broadcast axis says nothing about the order, and is best outermost.
  const auto key = [&](const Axis& axis) {
    return std::pair(axis.stride[operand] == 0, axis.stride[operand]);
  };
  SortAxes(form, [&](const Axis& a, const Axis& b) { return key(a) > key(b); });
  return form;
}

// Puts the kept axes outside the reduced ones, which any problem's tensors can be packed to fit.
// Within each sort of axis the order is that of the small operands, so that neighbours can merge.
Form KeptAxesFirst(Form form, bool parameters_innermost) {
  const auto key = [&](const Axis& axis) {
    int64_t small_stride = 0;
    for (const Operand operand : OperandSet(form.present) - kElementwiseSet)
      small_stride = std::max(small_stride, axis.stride[operand]);
    const bool outward = VariesParameters(axis) != (axis.reduced && parameters_innermost);
    return std::tuple(!axis.reduced, outward, small_stride);
  };
  SortAxes(form, [&](const Axis& a, const Axis& b) { return key(a) > key(b); });
  return form;
}

// Puts the samples outermost and their positions innermost, as padded tensors need.
Form SamplesFirst(Form form) {
  const auto key = [](const Axis& axis) {
    const int64_t position = axis.stride[kPosition];
    return std::tuple(axis.stride[kLengths], position == 0, position, !axis.reduced);
  };
  SortAxes(form, [&](const Axis& a, const Axis& b) { return key(a) > key(b); });
  return form;
}

// A tensor that is never read must not keep axes from merging.
Form WithoutUnreadTensors(Form form) {
  const OperandSet unread = OperandsOf(OperandShape::kLikeX) - MovedTensors(form);
  form.present &= ~unread.bits();
  for (const Operand operand : unread) {
    for (int i = 0; i < form.rank; ++i) form.axes[i].stride[operand] = 0;
  }
  return form;
}

bool SameAxes(const Form& a, const Form& b) {
  return std::equal(
      a.axes, a.axes + a.rank, b.axes, b.axes + b.rank, [](const Axis& one, const Axis& other) {
        return one.extent == other.extent && std::ranges::equal(one.stride, other.stride);
      });
}

}  // namespace

int64_t Copy::elements() const {
  int64_t product = 1;
  for (const Axis& axis : axes) product *= axis.extent;
  return product;
}

bool Copy::sums() const {
  return std::ranges::any_of(axes, [](const Axis& axis) { return axis.to == 0; });
}

Buffers Redirect(Buffers buffers, const std::vector<Copy>& copies, void* workspace) {
  for (const Copy& copy : copies)
    buffers.Set(copy.operand, static_cast<char*>(workspace) + copy.offset);
  return buffers;
}

std::vector<Repacking> ListRepackings(const Form& given, int row_alignment) {
  std::vector<Repacking> found;
  if (given.elements() == 0 || !SuitsFloat32(given)) return found;
  const auto offer = [&](Repacking repacking) {
    const auto same = [&](const Repacking& other) {
      return other.bytes <= repacking.bytes && SameAxes(other.form, repacking.form);
    };
    if (repacking.bytes <= static_cast<size_t>(given.most_repacked_bytes) &&
        std::ranges::none_of(found, same) && FindLayouts(repacking.form).any()) {
      found.push_back(std::move(repacking));
    }
  };
  const Form form = WithoutUnreadTensors(given);
  const OperandSet tensors = MovedTensors(form);
  const OperandSet parameters = OperandSet(form.present) & OperandsOf(OperandShape::kParameter);
  const auto try_order = [&](const Form& ordered) {
    OperandSet scattered;
    for (const Operand operand : tensors) {
      if (!HasAlignedRows(ordered, operand, row_alignment)) scattered.insert(operand);
    }
    // Parameters in another order can keep axes apart, and are far cheaper to move than x.
    for (const OperandSet small : {OperandSet(), parameters}) {
      if (scattered != tensors) offer(Pack(ordered, scattered | small));
      if (form.has(kAddend)) offer(Pack(ordered, (tensors - kBroadcastSet) | small));
      offer(Pack(ordered, tensors | small));
    }
  };
  for (const Operand operand : tensors) try_order(InMemoryOrderOf(form, operand));
  const Form last_resort = form.has(kLengths) ? SamplesFirst(form) : KeptAxesFirst(form, false);
  try_order(last_resort);
  try_order(KeptAxesFirst(form, true));
  // What is left are parameters or statistics whose own strides keep too many axes apart.
  if (found.empty())
    offer(Pack(last_resort, OperandSet(form.present) - OperandsOf(OperandShape::kShard)));
  return found;
}

}  // namespace normd::internal
