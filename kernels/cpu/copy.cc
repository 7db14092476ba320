#include "kernels/cpu/copy.h"

#include <algorithm>
#include <array>
#include <utility>

#include "kernels/cpu/host.h"

namespace normd::internal {
namespace {

using Axes = absl::InlinedVector<Copy::Axis, kMaxAxes>;

// The offsets of the index-th position on `axes`, in the source and in the destination.
std::pair<int64_t, int64_t> Locate(const Axes& axes, int64_t index) {
  int64_t from = 0, to = 0;
  for (const Copy::Axis& axis : axes) {
    from += index % axis.extent * axis.from;
    to += index % axis.extent * axis.to;
    index /= axis.extent;
  }
  return {from, to};
}

int64_t Positions(const Axes& axes) {
  int64_t product = 1;
  for (const Copy::Axis& axis : axes) product *= axis.extent;
  return product;
}

// Removes the axis with the least stride, not counting a broadcast one.
Copy::Axis TakeInnermost(Axes& axes, int64_t Copy::Axis::* stride) {
  if (axes.empty()) return {1, 0, 0};
  auto* found = std::ranges::min_element(
      axes, {}, [&](const Copy::Axis& axis) { return std::pair(axis.*stride == 0, axis.*stride); });
  const Copy::Axis axis = *found;
  axes.erase(found);
  return axis;
}

constexpr int kTileSide = 64;
template <typename Bits>
constexpr int kSide = 16 / sizeof(Bits);

// Transposes a square whose rows fill one vector each. A perfect shuffle rotates the bits of each
// index by one place, so a round for each bit of the side swaps the row with the column.
template <typename Bits>
void TransposeSquare(const Bits* from, Bits* to) {
  constexpr int kHalf = kSide<Bits> * kSide<Bits> / 2;
  std::array<Bits, size_t{2} * kHalf> square;
  for (int row = 0; row < kSide<Bits>; ++row)
    std::copy_n(from + row * kTileSide, kSide<Bits>, &square[row * kSide<Bits>]);
  for (int bit = 1; bit < kSide<Bits>; bit *= 2) {
    const auto before = square;
    for (int i = 0; i < kHalf; ++i) {
      square[2 * i] = before[i];
      square[2 * i + 1] = before[kHalf + i];
    }
  }
  for (int row = 0; row < kSide<Bits>; ++row)
    std::copy_n(&square[row * kSide<Bits>], kSide<Bits>, to + row * kTileSide);
}

// Both tensors are touched in whole runs only, since their rows may compete for one set of L1.
template <typename Bits>
void TransposeTile(const Bits* from, int64_t from_pitch, int64_t rows, int64_t columns, Bits* to,
                   int64_t to_pitch) {
  alignas(64) Bits in[kTileSide * kTileSide] = {};
  alignas(64) Bits out[kTileSide * kTileSide];
  for (int row = 0; row < rows; ++row)
    std::copy_n(from + row * from_pitch, columns, in + row * kTileSide);
  for (int row = 0; row < rows; row += kSide<Bits>) {
    for (int column = 0; column < columns; column += kSide<Bits>)
      TransposeSquare(in + row * kTileSide + column, out + column * kTileSide + row);
  }
  for (int column = 0; column < columns; ++column)
    std::copy_n(out + column * kTileSide, rows, to + column * to_pitch);
}

// Goes in tiles over the destination's innermost axis and the source's, which fit L1.
template <typename Bits>
void Move(Axes rest, const Bits* from, Bits* to, Threads threads) {
  const Copy::Axis along = TakeInnermost(rest, &Copy::Axis::to);
  const Copy::Axis across = TakeInnermost(rest, &Copy::Axis::from);
  const bool whole_runs = along.from == 1 && along.to == 1;
  const bool transposes = !whole_runs && along.to == 1 && across.from == 1 &&
                          std::min(along.extent, across.extent) >= 16;
  const int64_t length = whole_runs ? 4096 : kTileSide;
  const int64_t breadth = transposes ? kTileSide : 4096 / std::min(length, along.extent);
  const int64_t tiles_along = CeilDiv(along.extent, length);
  const int64_t tiles = tiles_along * CeilDiv(across.extent, breadth);
  ParallelFor(threads, Positions(rest) * tiles, [&](int64_t item) {
    const auto [from_start, to_start] = Locate(rest, item / tiles);
    const int64_t first = item % tiles % tiles_along * length;
    const int64_t count = std::min(length, along.extent - first);
    const int64_t begin = item % tiles / tiles_along * breadth;
    const int64_t rows = std::min(breadth, across.extent - begin);
    const Bits* source = from + from_start + begin * across.from + first * along.from;
    Bits* target = to + to_start + begin * across.to + first * along.to;
    if (transposes) return TransposeTile(source, along.from, count, rows, target, across.to);
    for (int64_t row = 0; row < rows; ++row) {
      if (whole_runs) {
        std::copy_n(source + row * across.from, count, target + row * across.to);
      } else {
        for (int64_t i = 0; i < count; ++i)
          target[row * across.to + i * along.to] = source[row * across.from + i * along.from];
      }
    }
  });
}

void AddUp(const Axes& axes, const float* from, float* to, Threads threads) {
  Axes kept, summed;
  for (const Copy::Axis& axis : axes) (axis.to == 0 ? summed : kept).push_back(axis);
  const int64_t terms = Positions(summed);
  ParallelFor(threads, Positions(kept), [&](int64_t output) {
    const auto [start, place] = Locate(kept, output);
    double sum = 0;
    for (int64_t term = 0; term < terms; ++term) sum += from[start + Locate(summed, term).first];
    to[place] = static_cast<float>(sum);
  });
}

}  // namespace

void RunCopy(const Copy& copy, const void* from, void* to, Threads threads) {
  if (copy.sums())
    return AddUp(copy.axes, static_cast<const float*>(from), static_cast<float*>(to), threads);
  const auto move = [&]<typename Bits>(Bits) {
    if (copy.element_bytes == sizeof(Bits))
      Move(copy.axes, static_cast<const Bits*>(from), static_cast<Bits*>(to), threads);
  };
  move(uint8_t());
  move(uint16_t());
  move(uint32_t());
  move(uint64_t());
}

}  // namespace normd::internal
