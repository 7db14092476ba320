#include "wire/shards.h"

#include <optional>
#include <tuple>

#include "normd/kernels/shards.h"
#include "normd/kernels/status.h"

namespace normd::wire {
namespace {

using Doubles = google::protobuf::RepeatedField<double>;

absl::StatusOr<std::vector<Partial>> Zip(int64_t count, const Doubles& firsts,
                                         const Doubles& seconds, absl::string_view name) {
  if (count < 0) return Invalid(name, ".count is ", count, "; expected at least 0");
  if (firsts.size() != seconds.size()) {
    return Invalid(name, " has lists of ", firsts.size(), " and ", seconds.size(),
                   " values; expected one for each statistic in both");
  }
  std::vector<Partial> partials(firsts.size());
  for (int c = 0; c < firsts.size(); ++c)
    partials[c] = {static_cast<double>(count), firsts[c], seconds[c]};
  return partials;
}

int64_t Unzip(absl::Span<const Partial> partials, Doubles& firsts, Doubles& seconds) {
  for (const Partial& partial : partials) {
    firsts.Add(partial.first);
    seconds.Add(partial.second);
  }
  return partials.empty() ? 0 : static_cast<int64_t>(partials[0].count);
}

// A batch norm's entries say all that its ranks must have in common.
template <typename Shard>
void SetExtents(const ShardExtents& extents, Shard& shard) {
  if (extents.samples == 0) return;
  shard.mutable_extents()->set_samples(extents.samples);
  shard.mutable_extents()->set_channels(extents.channels);
  shard.mutable_extents()->set_groups(extents.groups);
}

absl::Status CheckExtents(const ShardExtents& given, const ShardExtents& wanted,
                          absl::string_view name) {
  for (const auto& [field, theirs, ours] :
       {std::tuple("N in x.shape", given.samples, wanted.samples),
        std::tuple("C in x.shape", given.channels, wanted.channels),
        std::tuple("norm.groups", given.groups, wanted.groups)}) {
    if (theirs != ours)
      return Invalid(name, " is from a rank whose ", field, " is ", theirs, "; expected ", ours);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<Partial>> FromProto(const v1::Moments& shard, absl::string_view name) {
  for (const double squares : shard.centered_sum_of_squares()) {
    if (squares < 0)
      return Invalid(name, ".centered_sum_of_squares holds ", squares, "; expected at least 0");
  }
  return Zip(shard.count(), shard.mean(), shard.centered_sum_of_squares(), name);
}

absl::StatusOr<std::vector<Partial>> FromProto(const v1::GradientSums& shard,
                                               absl::string_view name) {
  return Zip(shard.count(), shard.sum_dy(), shard.sum_dy_x_hat(), name);
}

void ToProto(absl::Span<const Partial> partials, v1::Moments& shard, ShardExtents extents) {
  shard.set_count(Unzip(partials, *shard.mutable_mean(), *shard.mutable_centered_sum_of_squares()));
  SetExtents(extents, shard);
}

void ToProto(absl::Span<const Partial> partials, v1::GradientSums& shard, ShardExtents extents) {
  shard.set_count(Unzip(partials, *shard.mutable_sum_dy(), *shard.mutable_sum_dy_x_hat()));
  SetExtents(extents, shard);
}

template <typename Shard>
absl::StatusOr<std::vector<Partial>> Merge(const google::protobuf::RepeatedPtrField<Shard>& shards,
                                           const TensorSpec& x, const Descriptor& norm) {
  constexpr bool kMoments = std::is_same_v<Shard, v1::Moments>;
  const char* field = Name(kMoments ? kGlobalMoments : kGlobalSums);
  // A handle's shape is not known yet. The ranks must then agree with the first.
  std::optional<ShardExtents> wanted;
  if (x.shape.size() >= 2) wanted = ShardExtents::Of(norm, x.shape);
  const bool by_channel = norm.kind == Kind::kBatch;
  std::vector<Partial> total;
  for (int rank = 0; rank < shards.size(); ++rank) {
    const std::string name = absl::StrCat(field, "[", rank, "]");
    if (const v1::ShardExtents& sent = shards[rank].extents(); shards[rank].has_extents()) {
      const ShardExtents given{sent.samples(), sent.channels(), sent.groups()};
      if (!wanted) wanted = given;
      NORMD_RETURN_IF_ERROR(CheckExtents(given, *wanted, name));
    }
    NORMD_ASSIGN_OR_RETURN(const std::vector<Partial> shard, FromProto(shards[rank], name));
    if (rank == 0) total.resize(shard.size());
    if (shard.size() != total.size()) {
      return Invalid(
          name, " has ", shard.size(),
          by_channel ? " channels" : " entries, one for each of N and of norm.groups or C",
          "; expected the ", total.size(), " of rank 0");
    }
    MergeShard(kMoments ? Pass::kMoments : Pass::kGradientSums, shard, absl::MakeSpan(total));
  }
  if (by_channel && wanted && std::ssize(total) != wanted->channels) {
    return Invalid(field, " has ", total.size(), " channels; expected the ", wanted->channels,
                   " of x");
  }
  return total;
}

template absl::StatusOr<std::vector<Partial>> Merge(
    const google::protobuf::RepeatedPtrField<v1::Moments>&, const TensorSpec&, const Descriptor&);
template absl::StatusOr<std::vector<Partial>> Merge(
    const google::protobuf::RepeatedPtrField<v1::GradientSums>&, const TensorSpec&,
    const Descriptor&);

}  // namespace normd::wire
