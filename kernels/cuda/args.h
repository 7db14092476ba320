// What the host passes to the tuned kernels, and how it finds them.

#ifndef KERNELS_CUDA_ARGS_H_
#define KERNELS_CUDA_ARGS_H_

#include <cstdint>

#include "kernels/cuda/plan/tiling.h"

namespace normd::internal {

// Divides numbers below 2^31 by a fixed divisor, with a multiply and a shift.
struct Divisor {
  uint32_t value;
  uint32_t multiplier;
  uint32_t shift;

  static Divisor Of(int64_t divisor) {
    uint32_t shift = 0;
    while ((int64_t{1} << shift) < divisor) ++shift;
    const int64_t multiplier = (((int64_t{1} << shift) - divisor) << 32) / divisor + 1;
    return {static_cast<uint32_t>(divisor), static_cast<uint32_t>(multiplier), shift};
  }

  NORMD_HOST_DEVICE int Divide(int n) const {
    const auto u = static_cast<uint32_t>(n);
    return static_cast<int>((static_cast<uint32_t>((uint64_t{u} * multiplier) >> 32) + u) >> shift);
  }

  // Returns the remainder, and leaves the quotient in `n`.
  NORMD_HOST_DEVICE int Peel(int& n) const {
    const int whole = n;
    n = Divide(whole);
    return whole - n * static_cast<int>(value);
  }
};

// A parameter or a statistic: any float type, any strides. Absent if null.
struct SmallOperand {
  void* data;
  int32_t kept_stride[kMaxKeptAxes];
  int32_t depth_stride;
  int32_t element_bytes;  // 0 if absent.
  DType dtype;
};

// How the blocks of a team pool their sums.
enum class Exchange : uint8_t { kNone, kCluster, kGrid, kDeferred };

struct WalkArgs {
  Tiling tiling;
  Divisor team, splits, units, lanes, rows_per_step, depth, width, slices, packets_per_run,
      kept_middle, kept_inner;
  int64_t pitch;         // Elements from one row to the next, after folding.
  int64_t step_pitch;    // And from one step to the next, in whole rows;
  int32_t step_packets;  // for runs, this many packets on top. Rows: those of a thread.
  int32_t total;         // Rows, or for runs packets, that a team shares out.
  int64_t elements;
  // Packets that start past here are moved element by element: the tensor's
  // last, or all of them if an address is misaligned.
  int64_t last_whole_packet;

  // How many lanes share each merge: of a channel's partials, a group's, and a
  // team's. The rows walk uses the last two within a warp and across warps.
  int32_t channel_shift, group_shift, team_shift;

  bool reduces;
  bool applies;
  Exchange exchange;
  Activation activation;
  bool centered;
  bool frozen;
  bool uniform_scale;
  bool spread_is_variance;
  float alpha;
  float epsilon;
  float keep;
  float momentum;
  float share;   // Of one element in its statistic.
  float unbias;  // Turns a variance into the running one's target.
  float out_multiplier;
  double x_quant_scale;

  const void* x;
  const void* dy;
  const void* residual;
  void* out;
  void* dresidual;
  SmallOperand scale, bias;
  // The statistics to use or, in a forward launch that reduces, to update.
  SmallOperand mean, spread;
  SmallOperand mean_out, inv_variance_out, running_mean_out, running_variance_out;
  SmallOperand dscale, dbias;  // Only if no second kernel adds them up.
  const Partial* given_sums;
  Partial* partials;       // [statistic][member], or [statistic] once pooled.
  void* exchange_pairs;    // [statistic][member]
  float* exchange_counts;  // Likewise.
  void* parameter_sums;    // [split][outer][channel] of (dbias, dscale)
};

// Adds up WalkArgs::parameter_sums.
struct ParameterSumArgs {
  static constexpr int kOutputsPerBlock = 8;
  static constexpr int kMaxAxes = kMaxKeptAxes + 2;

  // Innermost first.
  struct Axis {
    Divisor extent;
    int64_t stride;
    int32_t out_stride;
  };
  Axis kept[kMaxAxes];
  Axis summed[kMaxAxes];
  int kept_rank;
  int summed_rank;
  int outputs;
  int terms;
  const void* sums;
  float* dscale;
  float* dbias;
};

// Entry points for cudaLaunchKernel; null for types that are not built. A plain
// kernel leaves out the code for edges and misaligned addresses, and gives the
// same bits as the other. Only it holds packets in registers.
const void* TileForwardKernel(Walk walk, DType in, DType out, bool plain, Hold hold);
const void* TileBackwardKernel(Walk walk, DType dtype, bool plain, Hold hold);
const void* SlabForwardKernel(DType dtype, bool plain);
const void* RowsForwardKernel(DType dtype, int elements_per_thread, bool plain);
const void* RowsBackwardKernel(DType dtype, int elements_per_thread, bool plain, bool sums_columns);
const void* ColumnSumKernel(DType dtype);
const void* ParameterSumKernel();  // (ParameterSumArgs)
const void* StepKernel();          // (Program, Step)
const void* SmallKernel();         // (Program)
const void* SmallTableKernel();    // (const Program*), a block for each

}  // namespace normd::internal

#endif  // KERNELS_CUDA_ARGS_H_
