// A block's share of a tiling, and the combine step: from the partials of its
// channels to the totals of its statistics.

#ifndef KERNELS_CUDA_TILE_TILE_CUH_
#define KERNELS_CUDA_TILE_TILE_CUH_

#include <cooperative_groups.h>

#include "kernels/cuda/cluster.cuh"
#include "kernels/cuda/element.cuh"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/small_operands.cuh"
#include "kernels/cuda/tile/args.h"

namespace normd::internal {

struct Tile {
  struct Channel {
    int index;  // Within the tile,
    int group;  // likewise.
    int depth;
  };

  const TileArgs& args;
  const Operation& op;
  int outer;
  int member;  // Of the team.
  int split;
  int first_channel;
  int first_depth;
  int first_statistic;
  int width;
  int groups;

  NORMD_DEVICE explicit Tile(const TileArgs& tile_args) : args(tile_args), op(tile_args.op) {
    int block = static_cast<int>(blockIdx.x);
    int unit;
    if (args.tiles_first) {
      unit = args.teams_per_outer.Peel(block);
      member = args.team.Peel(block);
    } else {
      member = args.team.Peel(block);
      unit = args.teams_per_outer.Peel(block);
    }
    outer = block;
    int part = member;
    split = args.splits.Peel(part);
    const int depth = args.depth.value;
    first_depth = part * args.width.value;
    first_channel = args.divides_groups ? unit * depth + first_depth : unit * args.width.value;
    width = min(args.width.value,
                args.divides_groups ? depth - first_depth : args.groups * depth - first_channel);
    groups = args.divides_groups ? 1 : args.depth.Divide(width);
    first_statistic = outer * args.groups + args.depth.Divide(first_channel);
  }

  // Comes before any read or write of global memory.
  NORMD_DEVICE void Enter() const {
    if (op.exchange == Exchange::kCluster) {
      inbox().Open();
      Inbox::AnnounceOpen();
    }
    internal::Enter(op);
  }

  template <typename Visit>
  NORMD_DEVICE void ForEachChannel(Visit visit) const {
#pragma unroll 1
    for (int index = static_cast<int>(threadIdx.x); index < width; index += Threads())
      visit(ChannelAt(index));
  }

  // Calls keep(channel, pending) for each channel. Every thread calls start() once, after it has
  // asked for its first channel, so that these small loads do not queue behind the large ones.
  template <typename Start, typename Keep>
  NORMD_DEVICE void LoadChannels(bool needed, Start start, Keep keep) const {
    const int end = needed ? width : 0;
    int index = static_cast<int>(threadIdx.x);
    const auto ask = [&] {
      return index < end ? PendingChannel::Ask(op, PositionOf(ChannelAt(index))) : PendingChannel();
    };
    PendingChannel pending = ask();
    start();
#pragma unroll 1
    while (index < end) {
      keep(ChannelAt(index), pending);
      index += Threads();
      pending = ask();
    }
  }

  NORMD_DEVICE Channel ChannelAt(int index) const {
    int group = first_depth + index;
    const int depth = args.depth.Peel(group);
    return {index, group, depth};
  }

  NORMD_DEVICE Position PositionOf(const Channel& channel) const {
    return {op, first_statistic + channel.group, channel.depth};
  }

  // Calls visit(first channel) for each statistic that this block reports. The
  // last threads do it, since they have the fewest steps.
  template <typename Visit>
  NORMD_DEVICE void ForEachOwnStatistic(Visit visit) const {
    if (member != 0) return;
#pragma unroll 1
    for (int group = Threads() - 1 - static_cast<int>(threadIdx.x); group < groups;
         group += Threads()) {
      visit(Channel{group * args.depth.value, group, 0});
    }
  }

  // Where this block's first channel lies in op.parameter_sums.
  NORMD_DEVICE int64_t FirstParameterSum() const {
    return split * args.all_channels + outer * args.groups * args.depth.value + first_channel;
  }

  // Whether this launch learns the totals of its statistics.
  NORMD_DEVICE bool Pools() const {
    if (op.exchange == Exchange::kCollect) return true;
    return op.reduces && op.exchange != Exchange::kDeferred && op.exchange != Exchange::kPost;
  }

  // Merges load(channel * slices + slice) into groups, and passes each on to the team.
  // `counts_vary` says whether a tile's groups can differ in their counts.
  template <typename P, typename Load>
  NORMD_DEVICE void Post(bool counts_vary, Load load) const {
    const int64_t first = FirstExchanged();
    const int inputs = min(width, args.depth.value) * args.slices.value;
    if (op.exchange == Exchange::kCluster) Inbox::AwaitOpen();
    __syncthreads();
    MergeMany<P>(
        args.group_shift, groups, inputs,
        [&](int group, int i) { return load(group * inputs + i); },
        [&](int group, int lane, const P& own) {
          const int index = group * team() + member;
          if (op.exchange == Exchange::kCluster) {
#pragma unroll 1
            for (int to = lane; to < team(); to += 1 << args.group_shift)
              inbox().Send(to, index, {own.Pair().x, own.Pair().y, own.Count(), 0});
          } else if (lane != 0) {
            return;
          } else if (op.exchange == Exchange::kNone) {
            SharedAt<P>(args.shared.totals)[group] = own;
          } else if (op.exchange == Exchange::kDeferred) {
            op.partials[first + index] = own.Widen(op.x_quant_scale);
          } else {
            static_cast<float2*>(args.exchange_pairs)[first + index] = own.Pair();
            if (counts_vary || group == 0) args.exchange_counts[first + index] = own.Count();
          }
        });
  }

  // Merges what the team has posted, and returns the totals by group. It needs Pools().
  template <typename P>
  NORMD_DEVICE const P* Collect(bool counts_vary) const {
    P* totals = SharedAt<P>(args.shared.totals);
    const auto keep = [&](int group, int lane, const P& total) {
      if (lane == 0) totals[group] = total;
    };
    if (op.exchange == Exchange::kCluster) {
      const float4* messages = inbox().Receive(groups * team());
      MergeMany<P>(
          args.team_shift, groups, team(),
          [&](int group, int i) {
            const float4 message = messages[group * team() + i];
            return P::FromPair(message.z, {message.x, message.y});
          },
          keep);
    } else if (op.exchange != Exchange::kNone) {
      const float2* pairs = static_cast<const float2*>(args.exchange_pairs) + FirstExchanged();
      const float* counts = args.exchange_counts + FirstExchanged();
      const int count_stride = counts_vary ? team() : 0;
      if (op.exchange == Exchange::kGrid) cooperative_groups::this_grid().sync();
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

  // Ends a launch that does not apply. `totals` is null if a later launch finds them.
  template <typename P>
  NORMD_DEVICE void WriteShard(const P* totals) const {
    if (totals == nullptr) return;
    ForEachOwnStatistic([&](const Channel& channel) {
      const Partial total = totals[channel.group].Widen(op.x_quant_scale);
      ShardOf(op, first_statistic + channel.group) = {args.exact_count, total.first, total.second};
    });
  }

 private:
  NORMD_DEVICE int64_t FirstExchanged() const { return int64_t{first_statistic} * team(); }
  NORMD_DEVICE int team() const { return args.team.value; }
  NORMD_DEVICE Inbox inbox() const { return {args.shared.inbox, args.shared.arrivals}; }
};

}  // namespace normd::internal

#endif  // KERNELS_CUDA_TILE_TILE_CUH_
