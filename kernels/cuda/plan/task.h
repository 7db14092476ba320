#ifndef KERNELS_CUDA_PLAN_TASK_H_
#define KERNELS_CUDA_PLAN_TASK_H_

#include <optional>

#include "kernels/cuda/variants.h"
#include "kernels/problem/layouts.h"

namespace normd::internal {

// What one tiling has to do.
struct Task {
  const Form& form;
  Layouts layouts;
  bool backward;
  bool reduces;
  bool applies;
  // The tensors of the shape of x that it moves.
  OperandSet reads;
  OperandSet writes;

  bool small_addend() const { return layouts.dense && layouts.dense->small_addend; }
  bool sums_addend() const { return backward && small_addend() && form.has(kDaddend); }
  Features features() const { return FeaturesOf(reads | writes); }
  // Those of a launch that has only these of the task's tensors.
  Features FeaturesOf(OperandSet operands) const;

  // The bytes of one element of each of `operands`, together.
  int Bytes(OperandSet operands) const;
  int x_bytes() const { return Bytes({kX}); }
  // The kernels to use in the tile family, which has some for int8, and in any other.
  Types tile_types() const;
  Types types() const;
  std::span<const Variant> tile_variants() const {
    return TileVariants(backward, needs_frozen_kernel());
  }
  // Whether frozen statistics call for float64, in the sums or in an activation's gradient.
  bool needs_frozen_kernel() const;
  bool has_given_sums() const { return backward && reduces && applies && form.has(kGlobalSums); }
  // Whether a tile kernel can write the shard itself. Under padding it lacks an exact count.
  bool writes_shard() const {
    return form.has(kShardOut) && backward == form.backward() && !form.has(kLengths);
  }
};

// Empty if no tuned kernel can take the form as it is laid out.
std::optional<Task> FindTask(const Form& form);

// The task that finds the statistics of `task`'s x again, for a backward pass without them.
Task StatisticsTask(const Task& task);

}  // namespace normd::internal

#endif  // KERNELS_CUDA_PLAN_TASK_H_
