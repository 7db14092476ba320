// A block's share of a tiling, and the combine step: from the partials of its
// channels to the totals of its statistics.

#ifndef KERNELS_CUDA_TILE_TILE_CUH_
#define KERNELS_CUDA_TILE_TILE_CUH_

#include <cooperative_groups.h>

#include "kernels/cuda/cluster.cuh"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/small_operands.cuh"

namespace normd::internal {

struct Tile {
  struct Channel {
    int index;  // Within the tile,
    int group;  // likewise.
    int depth;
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

  NORMD_DEVICE Tile(const WalkArgs& walk_args, Walk walk) : args(walk_args) {
    const Tiling& t = args.tiling;
    int block = static_cast<int>(blockIdx.x);
    int unit;
    if (walk == Walk::kInterleaved && t.tier == cuda::Tier::kSplit) {
      // Blocks that run together should share DRAM pages.
      unit = args.units.Peel(block);
      member = args.team.Peel(block);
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

  // Comes before any read or write of global memory.
  NORMD_DEVICE void Enter() const {
    if (args.exchange == Exchange::kCluster) inbox().Open();
    AwaitPredecessor();
    if (args.tiling.admits_early) AdmitSuccessor();
  }

  template <typename Visit>
  NORMD_DEVICE void ForEachChannel(Visit visit) const {
#pragma unroll 1
    for (int index = static_cast<int>(threadIdx.x); index < width; index += args.tiling.threads) {
      int group = first_depth + index;
      const int depth = args.depth.Peel(group);
      visit(Channel{index, group, depth});
    }
  }

  NORMD_DEVICE Position PositionOf(const Channel& channel) const {
    return {args, first_statistic + channel.group, channel.depth};
  }

  // Calls visit(first channel) for each statistic that this block reports. The
  // last threads do it, since they have the fewest steps.
  template <typename Visit>
  NORMD_DEVICE void ForEachOwnStatistic(Visit visit) const {
    if (member != 0) return;
#pragma unroll 1
    for (int group = args.tiling.threads - 1 - static_cast<int>(threadIdx.x); group < groups;
         group += args.tiling.threads) {
      visit(Channel{group * static_cast<int>(args.depth.value), group, 0});
    }
  }

  // Merges load(channel * slices + slice) into groups, then across the team.
  // Returns the totals by group, or null if a later launch is to merge them.
  // `counts_vary` says whether a tile's groups can differ in their counts.
  template <typename P, typename Load>
  NORMD_DEVICE const P* Combine(bool counts_vary, Load load) const {
    P* totals = SharedAt<P>(args.tiling.shared.totals);
    const auto keep = [&](int group, int lane, const P& total) {
      if (lane == 0) totals[group] = total;
    };
    const int64_t first = int64_t{first_statistic} * team();
    float2* pairs = static_cast<float2*>(args.exchange_pairs) + first;
    float* counts = args.exchange_counts + first;
    const int count_stride = counts_vary ? team() : 0;
    const int inputs = min(width, static_cast<int>(args.depth.value)) * args.tiling.slices;

    if (args.exchange == Exchange::kCluster) inbox().AwaitOpen();
    __syncthreads();
    MergeMany<P>(
        args.group_shift, groups, inputs,
        [&](int group, int i) { return load(group * inputs + i); },
        [&](int group, int lane, const P& own) {
          const int index = group * team() + member;
          if (args.exchange == Exchange::kNone) {
            keep(group, lane, own);
          } else if (args.exchange == Exchange::kCluster) {
#pragma unroll 1
            for (int to = lane; to < team(); to += 1 << args.group_shift) {
              inbox().Send(to, index, {own.Pair().x, own.Pair().y, own.Count(), 0});
            }
          } else if (lane == 0 && args.exchange == Exchange::kGrid) {
            pairs[index] = own.Pair();
            if (counts_vary || group == 0) counts[index] = own.Count();
          } else if (lane == 0) {
            args.partials[first + index] = own.Widen(args.x_quant_scale);
          }
        });
    if (args.exchange == Exchange::kDeferred) return nullptr;
    if (args.exchange == Exchange::kCluster) {
      const float4* letters = inbox().Receive(groups * team());
      MergeMany<P>(
          args.team_shift, groups, team(),
          [&](int group, int i) {
            const float4 letter = letters[group * team() + i];
            return P::FromPair(letter.z, {letter.x, letter.y});
          },
          keep);
    } else if (args.exchange == Exchange::kGrid) {
      cooperative_groups::this_grid().sync();
      MergeMany<P>(
          args.team_shift, groups, team(),
          [&](int group, int i) {
            return P::FromPair(counts[group * count_stride + i], pairs[group * team() + i]);
          },
          keep);
    }
    __syncthreads();
    return totals;
  }

 private:
  NORMD_DEVICE int team() const { return static_cast<int>(args.team.value); }
  NORMD_DEVICE Inbox inbox() const {
    return {args.tiling.shared.inbox, args.tiling.shared.arrivals};
  }
};

}  // namespace normd::internal

#endif  // KERNELS_CUDA_TILE_TILE_CUH_
