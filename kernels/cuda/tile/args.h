// The arguments of the tile kernels.

#ifndef KERNELS_CUDA_TILE_ARGS_H_
#define KERNELS_CUDA_TILE_ARGS_H_

#include "kernels/cuda/operation.h"

namespace normd::internal {

// The names are those of TileTiling and Dense. Pitches count elements.
struct TileArgs {
  Divisor team, teams_per_outer, splits, depth, width;
  int32_t groups;       // Of one outer index.
  bool divides_groups;  // A tile is a part of one group.
  // Neighbouring blocks take neighbouring tiles, and not the pieces of one tile.
  bool tiles_first;
  bool residual_on_way_back;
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
    const int64_t* lengths;
    Padding padding;
    ExactDivisor pitch;
    Divisor per_sample, statistics_per_sample;
    int32_t tile_samples;  // The most samples that one block meets.
    bool biased_running_variance;
  } lines;

  const void* dy_on_way_back;
  Operation op;
  double exact_count;
  double exact_alpha;
  double exact_scale_offset;
};

// The shape of a tile kernel in its KernelList.
constexpr int TileShape(TileWalk walk, RegisterCache cache) {
  return 2 * static_cast<int>(cache) + static_cast<int>(walk);
}

}  // namespace normd::internal

#endif  // KERNELS_CUDA_TILE_ARGS_H_
