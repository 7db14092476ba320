// A block's share of a tiling, and the combine step: from the partials of its
// channels to the totals of its statistics.

#ifndef KERNELS_CUDA_TILE_CUH_
#define KERNELS_CUDA_TILE_CUH_

#include <cooperative_groups.h>

#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/small_operands.cuh"

namespace normd::internal {

template <typename T>
NORMD_DEVICE T* SharedAt(int offset) {
  return reinterpret_cast<T*>(SharedMemory() + offset);
}

// Per-channel values in shared memory: one thread works each out, and all the
// threads on that channel read it.
template <int kElements>
NORMD_DEVICE float& Table(const WalkArgs& args, int column, int channel) {
  const SharedLayout& layout = args.tiling.shared;
  return SharedAt<float>(layout.table)[column * layout.table_pitch + channel +
                                       static_cast<uint32_t>(channel) / kElements];
}

struct Tile {
  struct Channel {
    int index;  // Within the tile,
    int group;  // likewise.
    int statistic;
    bool leads;  // Whether it is the one that reports for its statistic.
    Position position;
  };

  const WalkArgs& args;
  int outer;
  int member;  // Of the team.
  int split;
  int first_channel;
  int first_depth;
  int first_statistic;
  int width;
  int groups;

  NORMD_DEVICE explicit Tile(const WalkArgs& walk_args) : args(walk_args) {
    const Tiling& t = args.tiling;
    int block = static_cast<int>(blockIdx.x);
    int unit;
    if (t.tier == cuda::Tier::kSplit) {
      // Blocks that run together should share DRAM pages.
      unit = t.walk == Walk::kRuns ? 0 : args.units.Peel(block);
      member = args.team.Peel(block);
      if (t.walk == Walk::kRuns) unit = args.units.Peel(block);
    } else {
      member = args.team.Peel(block);
      unit = args.units.Peel(block);
    }
    outer = block;
    int part = member;
    split = args.splits.Peel(part);
    const int depth = static_cast<int>(args.depth.value);
    const int all_groups = static_cast<int>(t.dense.groups);
    first_depth = part * t.width;
    first_channel = t.parts > 1 ? unit * depth + first_depth : unit * t.width;
    width = min(t.width, t.parts > 1 ? depth - first_depth : all_groups * depth - first_channel);
    groups = t.parts > 1 ? 1 : args.depth.Divide(width);
    first_statistic = outer * all_groups + args.depth.Divide(first_channel);
  }

  template <typename Visit>
  NORMD_DEVICE void ForEachChannel(Visit visit) const {
#pragma unroll 1
    for (int index = static_cast<int>(threadIdx.x); index < width; index += args.tiling.threads) {
      int group = first_depth + index;
      const int depth = args.depth.Peel(group);
      const int statistic = first_statistic + group;
      visit(Channel{index, group, statistic, depth == 0 && split == 0, Position(args, statistic, depth)});
    }
  }

  template <typename P>
  NORMD_DEVICE P* channel_partials() const {
    return SharedAt<P>(args.tiling.shared.channels);
  }

  // Merges channel_partials() into groups, then across the team. Returns the
  // totals by group, or null if they are left for a later launch to merge.
  template <typename P>
  NORMD_DEVICE const P* Combine() const {
    const SharedLayout& layout = args.tiling.shared;
    P* own = SharedAt<P>(layout.groups);
    P* totals = SharedAt<P>(layout.totals);
    const int team = static_cast<int>(args.team.value);
    __syncthreads();
    if (args.depth.value > 1) {
      const int depth = min(width, static_cast<int>(args.depth.value));
      const P* channels = channel_partials<P>();
      MergeMany<P>(
          groups, depth, [&](int group, int i) { return channels[group * depth + i]; },
          [&](int group, const P& total) { own[group] = total; });
      __syncthreads();
    }
    if (args.exchange == Exchange::kNone) return own;

    P* area = static_cast<P*>(args.exchange_area) + int64_t{first_statistic} * team;
    if (args.exchange != Exchange::kCluster) {
      for (int group = static_cast<int>(threadIdx.x); group < groups; group += args.tiling.threads) {
        if (args.exchange == Exchange::kGrid) {
          area[group * team + member] = own[group];
        } else {
          args.partials[int64_t{first_statistic + group} * team + member] = own[group].Widen(args.x_quant_scale);
        }
      }
      if (args.exchange == Exchange::kDeferred) return nullptr;
      cooperative_groups::this_grid().sync();
    }
#if __CUDA_ARCH__ >= 900
    const auto cluster = cooperative_groups::this_cluster();
    if (args.exchange == Exchange::kCluster) cluster.sync();
#endif
    MergeMany<P>(
        groups, team,
        [&](int group, int i) {
          const P* from = area + group * team + i;
#if __CUDA_ARCH__ >= 900
          if (args.exchange == Exchange::kCluster) from = cluster.map_shared_rank(own + group, i);
#endif
          return *from;
        },
        [&](int group, const P& total) { totals[group] = total; });
    __syncthreads();
#if __CUDA_ARCH__ >= 900
    if (args.exchange == Exchange::kCluster) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
    return totals;
  }

  // A block's shared memory must outlive its team's reads of it.
  NORMD_DEVICE void Leave() const {
#if __CUDA_ARCH__ >= 900
    if (args.exchange == Exchange::kCluster) asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
  }
};

}  // namespace normd::internal

#endif  // KERNELS_CUDA_TILE_CUH_
