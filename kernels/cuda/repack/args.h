// The arguments of the kernel that copies a tensor from one layout to another.

#ifndef KERNELS_CUDA_REPACK_ARGS_H_
#define KERNELS_CUDA_REPACK_ARGS_H_

#include "kernels/cuda/divisor.h"
#include "kernels/cuda/limits.h"
#include "normd/kernels/form.h"

namespace normd::internal {

// How a block goes through a tile in the order of one layout. Its threads lie along a line of the
// tile and step over lines, so a place is the sum of a thread's part and a line's part.
struct RepackSide {
  struct Axis {
    Divisor extent;
    int32_t stride;         // In the source or the destination.
    int32_t shared_stride;  // In the block's copy of the tile.
  };

  Divisor threads_per_line;
  int32_t lines;
  int32_t lines_per_step;
  int32_t vector_shared_stride;  // Between the elements of a vector.
  int32_t rank;
  // These count vectors. Where the other side has vectors, one axis is cut in two.
  Axis axes[kMaxAxes + 1];
};

// A tile is a box of the tensor that has long stretches in both layouts. A block reads one in the
// source's order into shared memory, and writes it in the destination's order. Strides count
// elements, and each list starts with its innermost axis.
struct RepackShape {
  // The last tile on an axis moves back until it is whole, and so repeats some of the one before.
  struct GridAxis {
    Divisor tiles;
    int32_t tile_extent;
    int64_t last_start;
    int64_t from_stride;
    int64_t to_stride;
  };

  int32_t tiles;
  int32_t grid_rank;
  RepackSide reading;
  RepackSide writing;
  GridAxis grid[kMaxAxes];
};

struct RepackArgs {
  const void* from;
  void* to;
  bool runs_beside;  // As in RepackLaunch.
  RepackShape shape;
};

// A side with vectors moves kRepackVector elements at once, and needs an address aligned to them.
const void* RepackKernel(int element_bytes, bool reads_vectors, bool writes_vectors);

}  // namespace normd::internal

#endif  // KERNELS_CUDA_REPACK_ARGS_H_
