// Translates a problem and its buffers into the tuned kernels' arguments.

#ifndef KERNELS_CUDA_MAKE_ARGS_H_
#define KERNELS_CUDA_MAKE_ARGS_H_

#include "kernels/cuda/args.h"
#include "kernels/general/program.h"

namespace normd::internal {

// The geometry, the settings and x; no other operand, and no phase, is set.
WalkArgs MakeWalkArgs(const Program& program, const Tiling& tiling);

// Absent if the problem lacks `operand`.
SmallOperand MakeSmall(const Program& program, const Tiling& tiling, Operand operand);

// Points the given statistics at the ones that kCombineMoments left.
void UseCombinedStatistics(const Program& program, WalkArgs& args);

// Adds up `sums` into the shape of `like`: kDscale or kDbias.
ParameterSumArgs MakeParameterSumArgs(const Form& form, const Tiling& tiling, Operand like,
                                      const void* sums);

}  // namespace normd::internal

#endif  // KERNELS_CUDA_MAKE_ARGS_H_
