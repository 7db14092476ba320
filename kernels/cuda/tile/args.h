// The arguments of the tile kernels.

#ifndef KERNELS_CUDA_TILE_ARGS_H_
#define KERNELS_CUDA_TILE_ARGS_H_

#include "kernels/cuda/operation.h"

namespace normd::internal {

// How much a tile kernel leaves out. All give the same bits.
enum class TileCode : uint8_t {
  kPlain,  // There are no edges and no misaligned addresses.
  kEdges,
  // These two add a small addend to backward. Every forward kernel can take one.
  kPlainWithAddend,
  kEdgesWithAddend,
  // This also has padding, and the tensors of the shape of x that come with an addend.
  kExtended,
};

template <TileCode kCode>
struct TileFeatures {
  static constexpr bool kPlain = kCode == TileCode::kPlain || kCode == TileCode::kPlainWithAddend;
  static constexpr bool kExtended = kCode == TileCode::kExtended;
  static constexpr bool kAddsBackward = kCode != TileCode::kPlain && kCode != TileCode::kEdges;
};

// The names are those of TileTiling and Dense. Pitches count elements.
struct TileArgs {
  Divisor team, teams_per_outer, splits, depth, width;
  int32_t groups;       // Of one outer index.
  bool divides_groups;  // A tile is a part of one group.
  // Neighbouring blocks take neighbouring tiles, and not the pieces of one tile.
  bool tiles_first;
  // Under ReLU the gradient is exact in the type of dy. The way down then writes it to dresidual,
  // and the way back reads that in place of dy and the residual.
  bool stores_gradient;
  bool residual_on_way_back;
  // There is no residual, y or dx is the only large output, dx needs its sums, and any addend has
  // the type of x. For an extended kernel, there is also padding and no addend.
  bool usual;
  int32_t slots;
  int32_t held;
  int64_t outer_pitch;
  int64_t row_pitch;   // After folding.
  int64_t step_pitch;  // The whole rows that one step moves on.

  struct Runs {
    Divisor threads_per_channel, packets_per_run;
    int32_t packets;  // Of one channel.
    int32_t packets_per_split;
    int32_t packets_per_step;  // What one step moves on, besides whole rows.
    int64_t length;
  };
  struct Interleaved {
    Divisor threads_per_row, rows_per_step, channel_packets;
    int32_t rows;  // After folding.
    int32_t rows_per_split;
    int32_t fold;
  };
  union {
    Runs runs;
    Interleaved interleaved;
  };

  Divisor slices;
  // The logarithms of the lanes that share a merge of a channel's, a group's and a team's partials.
  int32_t channel_shift, group_shift, team_shift;
  TileShared shared;
  void* exchange_pairs;    // [statistic][member]
  float* exchange_counts;  // [statistic][member]
  float* addend_sums;      // [split][outer][channel], the terms of a small daddend.
  int64_t all_channels;    // Of all outer indices.
  int32_t addend_shift;    // As channel_shift, for the terms of a small daddend.

  struct Lines {
    const int64_t* lengths;  // Null if there is no padding.
    Padding padding;
    ExactDivisor pitch;
    Divisor per_sample, statistics_per_sample;
    int32_t tile_samples;  // The most samples that one block meets.
    bool biased_running_variance;
  } lines;

  FullOperand dy_on_way_back;
  Operation op;
  double exact_epsilon;
  double exact_alpha;
  double exact_scale_offset;
};

// These give null for a kernel that is not built. Only plain kernels hold packets in registers.
const void* TileForwardKernel(TileWalk walk, Types types, TileCode code, RegisterCache cache);
const void* TileBackwardKernel(TileWalk walk, Types types, TileCode code, RegisterCache cache);
const void* TileFrozenKernel(TileWalk walk, Types types, TileCode code);

}  // namespace normd::internal

#endif  // KERNELS_CUDA_TILE_ARGS_H_
