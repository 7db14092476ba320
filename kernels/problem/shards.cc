#include "normd/kernels/shards.h"

#include "kernels/general/formulas.h"

namespace normd {

TensorSpec ShardSpec(int64_t statistics) {
  return {.dtype = DType::kFloat64, .shape = {statistics, 3}};
}

void MergeShard(Pass pass, absl::Span<const Partial> shard, absl::Span<Partial> total) {
  for (size_t c = 0; c < total.size(); ++c) {
    total[c] = pass == Pass::kMoments ? internal::MergeMoments(total[c], shard[c])
                                      : internal::MergeSums(total[c], shard[c]);
  }
}

}  // namespace normd
