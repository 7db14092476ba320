// The general path: any strides and any types, in float64, as a list of steps
// that run one after another. Each step is a number of independent items. The
// CPU and the GPU run the same steps, and the tuned kernels borrow the ones
// that combine partials.

#ifndef KERNELS_GENERAL_PROGRAM_H_
#define KERNELS_GENERAL_PROGRAM_H_

#include <cstddef>
#include <cstdint>

#include "normd/kernels/form.h"

namespace normd::internal {

enum class Step : uint8_t {
  kReduceMoments,
  kCombineMoments,
  kAverageRunning,
  kReduceGradients,
  kCombineGradients,
  kApply,
  kReduceParameters,
  kCombineParameters,
  // Only for a dbias whose shape differs from that of dscale.
  kReduceBias,
  kCombineBias,
  // Only for a daddend that broadcasts.
  kReduceAddend,
  kCombineAddend,
};
inline constexpr int kMostSteps = 12;

// Sums over some axes, once for each position on the others.
struct Reduction {
  uint32_t kept_axes;  // One bit per axis of the form.
  uint32_t summed_axes;
  int64_t outputs;
  int64_t terms;   // Of each output.
  int64_t chunks;  // Each output's terms are cut into this many Partials.
  int lanes;       // Threads that share a chunk.
  int combine_lanes;
};

// What normalizes one statistic's elements.
struct Statistic {
  double mean;
  double inv_variance;
};

struct Program {
  Form form;
  Step steps[kMostSteps];  // In the order in which they run.
  int step_count;
  bool sums_bias_apart;  // Whether dbias has steps of its own.
  bool sums_addend;      // Likewise for daddend.
  Reduction statistics;
  Reduction parameters;
  Reduction bias;
  Reduction addend;

  // Set by Bind.
  void* data[kNumOperands];
  Partial* partials;     // [outputs][chunks] of the reduction under way.
  Statistic* statistic;  // By kStatisticId.
  Partial* totals;       // Likewise: moments forward, gradient sums backward.

  NORMD_HOST_DEVICE const Reduction& reduction(Step step) const {
    if (step == Step::kReduceBias || step == Step::kCombineBias) return bias;
    if (step == Step::kReduceAddend || step == Step::kCombineAddend) return addend;
    return step == Step::kReduceParameters || step == Step::kCombineParameters ? parameters
                                                                               : statistics;
  }

  NORMD_HOST_DEVICE static bool Reduces(Step step) {
    return step == Step::kReduceMoments || step == Step::kReduceGradients ||
           step == Step::kReduceParameters || step == Step::kReduceBias ||
           step == Step::kReduceAddend;
  }

  NORMD_HOST_DEVICE int64_t items(Step step) const {
    if (step == Step::kApply) return form.elements();
    if (step == Step::kAverageRunning) return parameters.outputs;
    return reduction(step).outputs * (Reduces(step) ? reduction(step).chunks : 1);
  }

  // How many threads share an item: a power of two, at most a warp.
  NORMD_HOST_DEVICE int lanes(Step step) const {
    if (step == Step::kApply) return 1;
    if (step == Step::kAverageRunning) return parameters.combine_lanes;
    return Reduces(step) ? reduction(step).lanes : reduction(step).combine_lanes;
  }
};

// The processor that a program is cut up for. It fixes the order of the sums,
// so it may depend on the device's model but never on its load.
struct Width {
  int64_t threads;
  int max_lanes;
};

// All of the steps that `form` needs.
Program MakeProgram(const Form& form, Width width);

// A program with no steps of its own, for a tuned path that writes `chunks`
// partials for each statistic and then calls for the steps that combine them.
Program MakeCombiner(const Form& form, int64_t chunks, int max_lanes);

size_t WorkspaceBytes(const Program& program);

// `workspace` must be 16-byte aligned.
void Bind(const Buffers& buffers, void* workspace, Program& program);

}  // namespace normd::internal

#endif  // KERNELS_GENERAL_PROGRAM_H_
