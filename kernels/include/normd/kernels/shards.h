// The exchange of a synchronized norm: what ranks do with one another's
// kShardOut before passing it on as kGlobalMoments or kGlobalSums.

#ifndef NORMD_KERNELS_SHARDS_H_
#define NORMD_KERNELS_SHARDS_H_

#include <cstdint>

#include "absl/types/span.h"
#include "normd/kernels/tensor_spec.h"
#include "normd/kernels/types.h"

namespace normd {

// The spec of kShardOut, kGlobalMoments and kGlobalSums.
TensorSpec ShardSpec(int64_t statistics);

// Adds one rank's result of `pass` (kMoments or kGradientSums) to `total`,
// which starts as zeros and has the same length. Ranks that merge in the same
// order get the same bits.
void MergeShard(Pass pass, absl::Span<const Partial> shard, absl::Span<Partial> total);

}  // namespace normd

#endif  // NORMD_KERNELS_SHARDS_H_
