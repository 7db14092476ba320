#include "kernels/cuda/plan/repack_tiling.h"

#include "kernels/cuda/plan/fit.h"

namespace normd::internal {
namespace {

constexpr int64_t kVolume = kRepackThreads * kRepackElementsPerThread;

using Order = absl::InlinedVector<int, kMaxAxes>;
using Stride = int64_t Copy::Axis::*;

class RepackPlanner {
 public:
  explicit RepackPlanner(const Copy& copy)
      : axes_(copy.axes),
        reading_(OrderBy(&Copy::Axis::from)),
        writing_(OrderBy(&Copy::Axis::to)),
        tile_(axes_.size(), 1) {
    for (int64_t stretch = 16; stretch <= kVolume; stretch *= 2) {
      Grow(writing_, stretch);
      Grow(reading_, stretch);
    }
    // Tiles of one size that just cover an axis repeat the least.
    for (size_t i = 0; i < axes_.size(); ++i) {
      const int64_t extent = axes_[i].extent;
      tile_[i] = RoundUp(CeilDiv(extent, CeilDiv(extent, tile_[i])),
                         std::gcd(std::gcd(extent, tile_[i]), 16));
    }
  }

  bool ReadsVectors() const { return HasVectors(reading_, &Copy::Axis::from); }
  bool WritesVectors() const { return HasVectors(writing_, &Copy::Axis::to); }

  std::optional<RepackShape> Shape() const {
    RepackShape shape{.volume = 1};
    absl::InlinedVector<int32_t, kMaxAxes> shared_stride(axes_.size());
    int64_t tiles = 1;
    for (const int i : reading_) {
      const Copy::Axis& axis = axes_[i];
      const auto extent = static_cast<int32_t>(tile_[i]);
      shared_stride[i] = std::exchange(shape.volume, shape.volume * extent);
      if (extent > 1)
        shape.reading[shape.tile_rank++] = {Divisor::Of(extent), static_cast<int32_t>(axis.from),
                                            shared_stride[i]};
      const int64_t count = CeilDiv(axis.extent, tile_[i]);
      if ((tiles *= count) > kMaxCount) return std::nullopt;
      if (count > 1)
        shape.grid[shape.grid_rank++] = {Divisor::Of(count), extent, axis.extent - extent,
                                         axis.from, axis.to};
    }
    int rank = 0;
    for (const int i : writing_) {
      if (tile_[i] > 1)
        shape.writing[rank++] = {Divisor::Of(tile_[i]), static_cast<int32_t>(axes_[i].to),
                                 shared_stride[i]};
    }
    shape.tiles = static_cast<int32_t>(tiles);
    return shape;
  }

 private:
  // Innermost first. A broadcast axis has no place in memory, and comes last.
  Order OrderBy(Stride stride) const {
    Order order(axes_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(
        order, {}, [&](int i) { return std::tuple(axes_[i].*stride == 0, axes_[i].*stride, i); });
    return order;
  }

  // Widens the tile until `stretch` of its elements lie together in `order`, if there is room.
  void Grow(const Order& order, int64_t stretch) {
    for (const int i : order) {
      const Copy::Axis& axis = axes_[i];
      const int64_t others =
          std::accumulate(tile_.begin(), tile_.end(), int64_t{1}, std::multiplies()) / tile_[i];
      // Offsets within a tile have 32 bits.
      const int64_t reach = kMaxCount / kMaxAxes / std::max(axis.from, axis.to) + 1;
      int64_t wanted = std::min({axis.extent, stretch, kVolume / others, reach});
      if (wanted < axis.extent && wanted > kRepackVector)
        wanted -= wanted % (wanted > 16 ? 16 : kRepackVector);
      tile_[i] = std::max(tile_[i], wanted);
      if (tile_[i] < axis.extent) return;
      stretch = CeilDiv(stretch, axis.extent);
    }
  }

  bool HasVectors(const Order& order, Stride stride) const {
    const Copy::Axis& inner = axes_[order[0]];
    return inner.*stride == 1 && inner.extent % kRepackVector == 0 &&
           tile_[order[0]] % kRepackVector == 0 &&
           std::all_of(order.begin() + 1, order.end(),
                       [&](int i) { return axes_[i].*stride % kRepackVector == 0; });
  }

  const absl::InlinedVector<Copy::Axis, kMaxAxes>& axes_;
  const Order reading_;
  const Order writing_;
  absl::InlinedVector<int64_t, kMaxAxes> tile_;
};

}  // namespace

std::optional<RepackLaunch> PlanRepack(const Copy& copy, const cuda::DeviceInfo& device) {
  const RepackPlanner planner(copy);
  const std::optional<RepackShape> shape = planner.Shape();
  if (!shape) return std::nullopt;
  RepackLaunch launch{copy.operand,
                      copy.offset,
                      copy.element_bytes,
                      planner.ReadsVectors(),
                      planner.WritesVectors(),
                      *shape};
  // A block works out its threads' places once, and then takes tiles in turn.
  const int places =
      device.multiprocessors * RepackResidentBlocks(launch.reads_vectors, launch.writes_vectors);
  constexpr int kTilesPerBlock = 8;
  launch.blocks =
      std::min(shape->tiles, places * std::max(1, shape->tiles / (places * kTilesPerBlock)));
  return launch;
}

}  // namespace normd::internal
