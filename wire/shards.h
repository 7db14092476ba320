// The messages in which ranks exchange their shares of the statistics.

#ifndef WIRE_SHARDS_H_
#define WIRE_SHARDS_H_

#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "normd/kernels/problem.h"
#include "normd/v1/norm.pb.h"

namespace normd::wire {

// `name` is the field that errors blame.
absl::StatusOr<std::vector<Partial>> FromProto(const v1::Moments& shard, absl::string_view name);
absl::StatusOr<std::vector<Partial>> FromProto(const v1::GradientSums& shard,
                                               absl::string_view name);
void ToProto(absl::Span<const Partial> partials, v1::Moments& shard, ShardExtents extents = {});
void ToProto(absl::Span<const Partial> partials, v1::GradientSums& shard,
             ShardExtents extents = {});

// Merges all ranks' shards, if they suit each other and the call's x.
template <typename Shard>
absl::StatusOr<std::vector<Partial>> Merge(const google::protobuf::RepeatedPtrField<Shard>& shards,
                                           const TensorSpec& x, const Descriptor& norm);

}  // namespace normd::wire

#endif  // WIRE_SHARDS_H_
