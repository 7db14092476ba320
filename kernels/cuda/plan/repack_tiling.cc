#include "kernels/cuda/plan/repack_tiling.h"

#include "kernels/cuda/plan/fit.h"

namespace normd::internal {
namespace {

using Order = absl::InlinedVector<int, kMaxAxes>;
using Stride = int64_t Copy::Axis::*;
constexpr Stride kFrom = &Copy::Axis::from;
constexpr Stride kTo = &Copy::Axis::to;

// The numbers of some axes, innermost first. A broadcast axis has no place in memory, and is last.
template <typename Axes>
Order OrderBy(const Axes& axes, Stride stride) {
  Order order(axes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {},
                    [&](int i) { return std::tuple(axes[i].*stride == 0, axes[i].*stride, i); });
  return order;
}

// The extents of a tile, which has at most `volume` elements, and `longest` on any axis.
class Box {
 public:
  Box(const Copy& copy, int64_t volume, int64_t longest)
      : copy_(copy), volume_(volume), longest_(longest), extents_(copy.axes.size(), 1) {
    for (int64_t stretch = 16; stretch < 2 * volume; stretch *= 2) {
      Grow(kTo, stretch);
      Grow(kFrom, stretch);
    }
    // Tiles of one size that just cover an axis repeat the least.
    for (size_t i = 0; i < extents_.size(); ++i) {
      const int64_t extent = copy.axes[i].extent;
      if (extents_[i] < extent)
        extents_[i] =
            RoundUp(CeilDiv(extent, CeilDiv(extent, extents_[i])), std::gcd(extents_[i], 8));
    }
  }

  int64_t operator[](size_t axis) const { return extents_[axis]; }

  bool HasVectors(Stride stride) const {
    const auto order = OrderBy(copy_.axes, stride);
    const Copy::Axis& inner = copy_.axes[order[0]];
    return copy_.element_bytes < 8 && inner.*stride == 1 && inner.extent % kRepackVector == 0 &&
           extents_[order[0]] % kRepackVector == 0 &&
           std::all_of(
               order.begin() + 1, order.end(),
               [&](int i) { return copy_.axes[i].*stride % kRepackVector == 0; });
  }

 private:
  // How far the box can reach on one axis, given the others. Byte offsets within it have 32 bits.
  int64_t Reach(size_t axis) const {
    const auto step = [&](size_t i) {
      return std::max(copy_.axes[i].from, copy_.axes[i].to) * copy_.element_bytes;
    };
    int64_t left = std::numeric_limits<uint32_t>::max() - 64;
    for (size_t i = 0; i < extents_.size(); ++i)
      left -= i == axis ? 0 : (extents_[i] - 1) * step(i);
    // A stride must also fit its own 31 bits.
    return step(axis) > kMaxCount ? 1 : left / step(axis) + 1;
  }

  // Widens the box until `stretch` of its elements lie together in one layout, if there is room.
  void Grow(Stride stride, int64_t stretch) {
    for (const int i : OrderBy(copy_.axes, stride)) {
      const Copy::Axis& axis = copy_.axes[i];
      const int64_t others =
          std::accumulate(extents_.begin(), extents_.end(), int64_t{1}, std::multiplies()) /
          extents_[i];
      const int64_t whole =
          axis.extent <= longest_
              ? axis.extent
              : RoundUp<int64_t>(CeilDiv(axis.extent, CeilDiv(axis.extent, longest_)), 8);
      int64_t wanted = std::min({whole, stretch, volume_ / others, Reach(i)});
      if (wanted < whole && wanted > kRepackVector)
        wanted -= wanted % (wanted > 16 ? 16 : kRepackVector);
      extents_[i] = std::max(extents_[i], wanted);
      if (extents_[i] < whole) return;
      stretch = CeilDiv(stretch, whole);
    }
  }

  const Copy& copy_;
  const int64_t volume_;
  const int64_t longest_;
  absl::InlinedVector<int64_t, kMaxAxes> extents_;
};

// Places a box in shared memory, and finds each side's way through it.
class TileLayout {
 public:
  TileLayout(const Copy& copy, const Box& box, bool reads_vectors, bool writes_vectors)
      : element_bytes_(copy.element_bytes) {
    for (size_t i = 0; i < copy.axes.size(); ++i) {
      Part part{{box[i], copy.axes[i].from, copy.axes[i].to}};
      const bool read_vector = reads_vectors && part.from == 1 && read_vector_ < 0;
      const bool write_vector = writes_vectors && part.to == 1 && write_vector_ < 0;
      if (read_vector) read_vector_ = static_cast<int>(parts_.size());
      if (write_vector) write_vector_ = static_cast<int>(parts_.size());
      if (read_vector || write_vector) {
        parts_.push_back({{kRepackVector, part.from, part.to}});
        part = {{part.extent / kRepackVector, part.from * kRepackVector, part.to * kRepackVector}};
      }
      if (part.extent > 1) parts_.push_back(part);
    }
    if (!Arrange(/*padded=*/true)) Arrange(/*padded=*/false);
  }

  std::optional<RepackSide> Reading() const { return Side(kFrom, read_vector_); }
  std::optional<RepackSide> Writing() const { return Side(kTo, write_vector_); }

 private:
  // An axis of the box, or one of the two parts of an axis that has vectors.
  struct Part : Copy::Axis {
    int32_t shared;
  };

  // The parts over which a side's threads and steps are spread.
  Order Walked(Stride stride, int vector) const {
    auto order = OrderBy(parts_, stride);
    order.erase(std::remove(order.begin(), order.end(), vector), order.end());
    return order;
  }

  // Neighbouring readers lie side by side, and neighbouring writers an odd number of words apart.
  // Returns whether that fits.
  bool Arrange(bool padded) {
    auto order = Walked(kFrom, read_vector_);
    if (read_vector_ >= 0) order.push_back(read_vector_);
    const auto writing = Walked(kTo, write_vector_);
    const int word = std::max(4 / element_bytes_, 1);
    int32_t size = 1;
    for (const int i : order) {
      if (padded && size >= 8 && !writing.empty() && i == writing[0])
        size = (CeilDiv(size, word) | 1) * word;
      parts_[i].shared = std::exchange(size, size * static_cast<int32_t>(parts_[i].extent));
    }
    return size <= RepackSharedElements(element_bytes_);
  }

  // Empty if every way to cut the box into lines takes too many steps.
  std::optional<RepackSide> Side(Stride stride, int vector) const {
    RepackSide side{.vector_shared_stride = vector < 0 ? 0 : parts_[vector].shared};
    std::vector<int> line_lengths = {1};
    int volume = 1;
    for (const int i : Walked(stride, vector)) {
      const Part& part = parts_[i];
      side.axes[side.rank++] = {Divisor::Of(part.extent), static_cast<int32_t>(part.*stride),
                                part.shared};
      // A line may end inside an axis, if it divides that evenly.
      for (int share = 2; share <= part.extent && volume * share <= kRepackThreads; ++share) {
        if (part.extent % share == 0) line_lengths.push_back(volume * share);
      }
      volume *= static_cast<int>(part.extent);
    }
    const int most_steps =
        RepackElementsPerThread(element_bytes_) / (vector < 0 ? 1 : kRepackVector);
    int fewest_steps = most_steps;
    for (const int length : line_lengths) {
      const int lines_per_step = std::min(kRepackThreads / length, kRepackTablePlaces / most_steps);
      const int steps = CeilDiv(volume / length, lines_per_step);
      if (steps > fewest_steps) continue;
      fewest_steps = steps;
      side.threads_per_line = Divisor::Of(length);
      side.lines = volume / length;
      side.lines_per_step = lines_per_step;
    }
    if (side.lines == 0) return std::nullopt;
    return side;
  }

  const int element_bytes_;
  absl::InlinedVector<Part, kMaxAxes> parts_;
  int read_vector_ = -1;
  int write_vector_ = -1;
};

// About how many pages are in use at once, in both tensors, if `together` tiles that follow each
// other in `order` run side by side.
double PagesInUse(const Copy& copy, const Box& box, const Order& order, int64_t together) {
  constexpr double kPageBytes = 2 << 20;
  absl::InlinedVector<int64_t, kMaxAxes> extents;
  for (size_t i = 0; i < copy.axes.size(); ++i) extents.push_back(box[i]);
  for (const int i : order) {
    extents[i] = std::min(copy.axes[i].extent, box[i] * together);
    together = CeilDiv(together, CeilDiv(copy.axes[i].extent, box[i]));
  }
  double total = 0;
  for (const Stride stride : {kFrom, kTo}) {
    double pages = 1;
    for (size_t i = 0; i < extents.size(); ++i) {
      const auto step = static_cast<double>(copy.axes[i].*stride * copy.element_bytes);
      pages *= 1 + static_cast<double>(extents[i] - 1) * std::min(step / kPageBytes, 1.0);
    }
    total += pages;
  }
  return total;
}

// Whether two tiles can write parts of one sector. Memory is slow to take such a part by itself, so
// the second tile has to come while L2 still holds the first one's.
bool SplitsSectors(const Copy& copy) {
  constexpr int kSectorBytes = 32;
  return std::ranges::any_of(copy.axes, [&](const Copy::Axis& axis) {
    return axis.to > 1 && axis.to * copy.element_bytes % kSectorBytes != 0;
  });
}

// Tiles that run at the same time should be neighbours in both layouts, so that they share sectors
// and rows of memory. That gives way if it needs more pages than address translation keeps at hand.
Order OrderOfTiles(const Copy& copy, const Box& box, int64_t together) {
  constexpr double kMostPages = 100;
  const auto count = [&](int i) { return CeilDiv(copy.axes[i].extent, box[i]); };
  const auto order_by = [&](Stride stride) {
    Order order = OrderBy(copy.axes, stride);
    order.erase(std::remove_if(order.begin(), order.end(), [&](int i) { return count(i) == 1; }),
                order.end());
    return order;
  };
  if (SplitsSectors(copy)) return order_by(kTo);
  const Order reading = order_by(kFrom), writing = order_by(kTo);
  Order best = writing;
  if (!best.empty() && reading[0] != best[0]) {
    const auto read_next = std::ranges::find(best, reading[0]);
    std::rotate(best.begin() + 1, read_next, read_next + 1);
    if (count(best[1]) < count(best[0])) std::swap(best[0], best[1]);
  }
  for (const Order& other : {writing, reading}) {
    const double pages = PagesInUse(copy, box, best, together);
    if (pages > kMostPages && PagesInUse(copy, box, other, together) < pages / 2) best = other;
  }
  return best;
}

// Returns false if there are too many tiles to count.
bool PlaceTiles(const Copy& copy, const Box& box, int together, RepackShape& shape) {
  const auto count = [&](int i) { return CeilDiv(copy.axes[i].extent, box[i]); };
  int64_t tiles = 1;
  for (const int i : OrderOfTiles(copy, box, together)) {
    const Copy::Axis& axis = copy.axes[i];
    tiles *= count(i);
    if (tiles > kMaxCount) return false;
    shape.grid[shape.grid_rank++] = {Divisor::Of(count(i)), static_cast<int32_t>(box[i]),
                                     axis.extent - box[i], axis.from, axis.to};
  }
  shape.tiles = static_cast<int32_t>(tiles);
  return true;
}

struct Tiles {
  bool reads_vectors;
  bool writes_vectors;
  RepackShape shape;
};

// Takes the largest box that both sides can walk. If whole axes leave only a small one, as a long
// axis with no divisors does, then long axes are cut.
std::optional<Tiles> PlanTiles(const Copy& copy, int64_t most, int places, bool aligned) {
  int64_t longest = most;
  for (int64_t volume = most;; volume = volume * 7 / 8) {
    if (volume < most * 3 / 5 && longest > kRepackThreads) {
      longest = kRepackThreads;
      volume = most;
    }
    const Box box(copy, volume, longest);
    Tiles tiles{aligned && box.HasVectors(kFrom), aligned && box.HasVectors(kTo)};
    const TileLayout layout(copy, box, tiles.reads_vectors, tiles.writes_vectors);
    const auto reading = layout.Reading();
    const auto writing = layout.Writing();
    if (!reading || !writing) continue;
    tiles.shape = {.reading = *reading, .writing = *writing};
    if (!PlaceTiles(copy, box, places, tiles.shape)) return std::nullopt;
    return tiles;
  }
}

// A block works out its threads' places once, and then takes tiles in turn. But blocks drift apart
// as they go, so that neighbouring tiles no longer run together. Narrow elements leave no spare
// instructions for working the places out at every tile.
int32_t CountBlocks(const Copy& copy, int32_t tiles, int places) {
  if (copy.element_bytes >= 4) return tiles;
  const int tiles_per_block = SplitsSectors(copy) ? 2 : 4;
  return places * std::max(1, tiles / (places * tiles_per_block));
}

}  // namespace

std::optional<RepackLaunch> PlanRepack(const Copy& copy, const cuda::DeviceInfo& device) {
  const int places = device.multiprocessors * kRepackResidentBlocks;
  const int64_t most = kRepackThreads * RepackElementsPerThread(copy.element_bytes);
  // A small tensor takes smaller tiles, to keep the chip busy.
  const int64_t volume = copy.elements() < most * places / 2 ? most / 2 : most;
  const std::optional<Tiles> tiles = PlanTiles(copy, volume, places, /*aligned=*/true);
  const std::optional<Tiles> scalar = PlanTiles(copy, volume, places, /*aligned=*/false);
  if (!tiles || !scalar) return std::nullopt;
  return RepackLaunch{.operand = copy.operand,
                      .offset = copy.offset,
                      .element_bytes = copy.element_bytes,
                      .reads_vectors = tiles->reads_vectors,
                      .writes_vectors = tiles->writes_vectors,
                      .shape = tiles->shape,
                      .scalar_shape = scalar->shape,
                      .blocks = CountBlocks(copy, tiles->shape.tiles, places)};
}

}  // namespace normd::internal
