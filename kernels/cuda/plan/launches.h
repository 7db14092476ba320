// The launches that a schedule is made of. They hold no addresses, so a test with no GPU can read
// them, and the launcher has nothing left to decide.

#ifndef KERNELS_CUDA_PLAN_LAUNCHES_H_
#define KERNELS_CUDA_PLAN_LAUNCHES_H_

#include <optional>
#include <variant>

#include "kernels/cuda/plan/tiling.h"
#include "kernels/cuda/repack/args.h"
#include "kernels/cuda/sum/args.h"
#include "kernels/general/program.h"

namespace normd::internal {

// A kernel of a tuned family.
struct WalkLaunch {
  Tiling tiling;
  bool backward;
  bool reduces;
  bool applies;
  Exchange exchange;
  OperandSet operands;             // All that it reads and writes, apart from the workspace.
  bool reads_combined_statistics;  // From Step::kCombineMoments.
  bool reads_combined_sums;        // From Step::kCombineGradients.
  bool writes_partials;            // For either of those steps.
  bool writes_parameter_sums;      // For a SumLaunch.
  bool stores_gradient;            // As kStoresGradient says.
  Features features;               // A misaligned address adds kEdges.
};

// Finds dscale and dbias of the rows walk from a second reading of x and dy. It needs nothing that
// the WalkLaunch before it writes, and so runs beside it.
struct ColumnSumLaunch {
  WalkLaunch walk;
};

// Adds up the terms that other launches have left in the workspace.
struct Summation {
  SumShape shape;
  SumTerm term;
  // These take the sums of each pair's two values.
  std::optional<Operand> firsts;
  std::optional<Operand> seconds;
  // Where the terms lie, counted from Schedule::family_memory.
  size_t offset;
  // The terms are a repacked output at its Copy's offset, and the sums go to the caller's buffer.
  bool repacked;
};

struct SumLaunch {
  Summation sum;
  // A sum of float terms can share the launch of one of pairs.
  std::optional<Summation> beside;
};

// Copies an input into the workspace, or an output out of it.
struct RepackLaunch {
  Operand operand;
  size_t offset;
  int element_bytes;
  // It follows another copy, which it does not depend on, and which has waited for all before.
  bool runs_beside;
  bool reads_vectors;
  bool writes_vectors;
  RepackShape shape;
  // This takes the place of `shape` if an address turns out not to be aligned to vectors.
  RepackShape scalar_shape;
  int blocks;
};

// One step of the general path.
struct StepLaunch {
  Step step;
  int64_t chunks;  // The partials that there are for each statistic.
};

// All steps of the general path, in one block.
struct SmallLaunch {};

using Launch =
    std::variant<WalkLaunch, ColumnSumLaunch, SumLaunch, RepackLaunch, StepLaunch, SmallLaunch>;

}  // namespace normd::internal

#endif  // KERNELS_CUDA_PLAN_LAUNCHES_H_
