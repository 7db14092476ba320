#include "normd/kernels/shards.h"

#include "kernels/general/formulas.h"

namespace normd {

TensorSpec ShardSpec(int64_t channels) {
  return {.dtype = DType::kFloat64, .shape = {channels, 3}};
}

void MergeShard(Pass pass, absl::Span<const Partial> shard, absl::Span<Partial> total) {
  for (size_t c = 0; c < total.size(); ++c) {
    total[c] = pass == Pass::kMoments ? internal::MergeMoments(total[c], shard[c])
                                      : internal::MergeSums(total[c], shard[c]);
  }
}

}  // namespace normd
