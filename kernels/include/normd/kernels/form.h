// The form that every kind reduces to. Problem holds one, which is why this
// header is installed; it is not part of the stable API.

#ifndef NORMD_KERNELS_FORM_H_
#define NORMD_KERNELS_FORM_H_

#include <cstdint>

#include "normd/kernels/types.h"

namespace normd::internal {

// Group norm splits the channel axis in two.
inline constexpr int kMaxAxes = kMaxRank + 1;

// A pseudo-operand whose "offset" numbers the statistics in memory order.
inline constexpr int kStatisticId = kNumOperands;
// Under kLengths, this one numbers a sample's spatial positions in row-major order.
inline constexpr int kPosition = kNumOperands + 1;
inline constexpr int kNumStrides = kNumOperands + 2;

struct Axis {
  int64_t extent;
  // In elements. 0 where an operand is absent or does not vary on this axis.
  int64_t stride[kNumStrides];
  // Whether one statistic spans this axis.
  bool reduced;
};

// Where the mean and variance that normalize x come from.
enum class Source : uint8_t { kData, kRunning, kSaved, kGlobal };

// The arithmetic of a problem, apart from its shape.
struct Settings {
  double epsilon;
  double momentum;
  double alpha;
  double scale_offset;
  double x_quant_scale;    // 1 unless x is int8.
  double out_quant_scale;  // 1 unless y is int8.
  Pass pass;
  Source source;
  Activation activation;
  bool centered;  // False for RMS.
  bool frozen;    // Backward: the statistics are constants.
  bool biased_running_variance;
  // One running statistic follows the average of several saved ones.
  bool averages_running;
  // One scale serves a whole statistic, so gradient sums leave it out.
  bool uniform_scale;
  // Ranks exchange a group norm's sums, which then always include the scale.
  bool shares_scaled_sums;
  // kSavedY has taken the place of kResidual, and the activation's slope is read from it alone.
  bool slope_from_y;
};

// How kLengths cuts samples short. A step is one index of the first spatial axis.
struct Padding {
  int64_t samples;
  int64_t extent;  // The steps of a whole sample.
  int64_t positions_per_step;
  int64_t count_per_step;  // What one step of one sample adds to the count of a statistic.
  bool spans_samples;      // Whether each statistic covers all samples.

  NORMD_HOST_DEVICE bool Allows(int64_t length) const { return length >= 0 && length <= extent; }
  // A sample with a bad length counts as whole, and its x and dy as NaN.
  NORMD_HOST_DEVICE int64_t Steps(int64_t length) const { return Allows(length) ? length : extent; }
  NORMD_HOST_DEVICE int64_t Positions(int64_t length) const {
    return Steps(length) * positions_per_step;
  }
};

// Axes are in the memory order of x, outermost first, with those of extent 1
// dropped and neighbours merged where every operand allows it.
struct Form {
  Settings settings;
  uint32_t present;  // One bit per Operand.
  DType dtype[kNumOperands];
  int rank;
  int64_t statistics;  // How many there are,
  int64_t count;       // and how many elements each covers, with any padding.
  int64_t most_repacked_bytes;
  Padding padding;
  Axis axes[kMaxAxes];

  NORMD_HOST_DEVICE bool has(Operand operand) const { return ((present >> operand) & 1U) != 0; }
  NORMD_HOST_DEVICE int64_t elements() const { return statistics * count; }
  NORMD_HOST_DEVICE bool backward() const {
    return settings.pass == Pass::kBackward || settings.pass == Pass::kGradientSums;
  }
  // The caller's buffers, under the names that the form has for them.
  Buffers Rename(Buffers buffers) const {
    return settings.slope_from_y ? buffers.Set(kResidual, buffers[kSavedY]) : buffers;
  }
  // The output that has the shape of x.
  NORMD_HOST_DEVICE Operand out() const { return backward() ? kDx : kY; }
  // Whether the call works out the gradient of x, which daddend is made of too.
  NORMD_HOST_DEVICE bool finds_dx() const { return has(kDx) || has(kDaddend); }
  NORMD_HOST_DEVICE bool applies() const {
    return has(kY) || has(kSum) || finds_dx() || has(kDresidual);
  }
  NORMD_HOST_DEVICE bool has_parameter_gradients() const { return has(kDscale) || has(kDbias); }
  // Whether dx or the shard needs this call's own sums over dy.
  NORMD_HOST_DEVICE bool sums_gradients() const {
    return settings.pass == Pass::kGradientSums ||
           (finds_dx() && !settings.frozen && !has(kGlobalSums));
  }
};

}  // namespace normd::internal

#endif  // NORMD_KERNELS_FORM_H_
