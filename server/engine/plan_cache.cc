#include "server/engine/plan_cache.h"

#include <algorithm>

#include "normd/kernels/status.h"

namespace normd::engine {
namespace {

// About 15 MiB of them.
constexpr size_t kMostPlans = 1024;

// Every field of a spec as bytes. The structured bindings stop compiling when a
// field is added, so none can be left out.
class Key {
 public:
  Key(const ProblemSpec& spec, bool synchronized) {
    bytes.reserve(256);
    const auto& [pass, norm, inputs, outputs, output_strides, running_in_place] = spec;
    const auto& [kind, layout, groups, axes, epsilon, mode, momentum, biased, activation, alpha,
                 dtype, scale] = norm;
    Add(synchronized, pass, outputs, output_strides, running_in_place, kind, layout, groups, axes,
        epsilon, mode, momentum, biased, activation, alpha, dtype, scale);
    for (const auto& input : inputs) Add(input);
  }

  std::string bytes;

 private:
  template <typename... Values>
  void Add(const Values&... values) {
    (AddOne(values), ...);
  }

  template <typename Value>
  void AddOne(const Value& value) {
    if constexpr (std::is_same_v<Value, TensorSpec>) {
      const auto& [dtype, shape, strides, quant_scale] = value;
      Add(dtype, shape, strides, quant_scale);
    } else if constexpr (requires { value.has_value(); }) {
      Add(value.has_value());
      if (value) Add(*value);
    } else if constexpr (requires { value.size(); }) {
      Add(value.size());
      for (const auto& element : value) Add(element);
    } else {
      bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
    }
  }
};

// The shard pass over the same inputs as `spec`.
ProblemSpec ShardPass(const ProblemSpec& spec, Pass pass) {
  ProblemSpec shard{.pass = pass, .norm = spec.norm};
  shard.inputs[kX] = spec.inputs[kX];
  if (pass == Pass::kGradientSums) {
    shard.inputs = spec.inputs;
    for (const Operand unused : {kRunningMean, kRunningVariance, kGlobalSums})
      shard.inputs[unused].reset();
  }
  return shard;
}

// Repacking must not push a call past the default pools, where it could not run at all. The limit
// is a constant so that neither the flags nor the transport can change a call's bits.
Problem WithinDefaultPools(const Problem& problem) {
  constexpr int64_t kMostBytes = int64_t{1792} << 20;
  return problem.WithRepackLimit(kMostBytes - problem.bytes());
}

absl::Status AddPhases(ProblemSpec spec, bool synchronized, std::vector<Problem>& phases) {
  const auto add = [&](const ProblemSpec& phase) -> absl::Status {
    NORMD_ASSIGN_OR_RETURN(Problem problem, Problem::Create(phase));
    phases.push_back(WithinDefaultPools(problem));
    return absl::OkStatus();
  };
  if (!synchronized) return add(spec);

  if (spec.inputs[kGlobalMoments] || spec.inputs[kGlobalSums]) {
    return Invalid(
        "sync was sent beside moments or gradient_sums; expected one way to synchronize");
  }
  NORMD_ASSIGN_OR_RETURN(const Problem moments, Problem::Create(ShardPass(spec, Pass::kMoments)));
  const TensorSpec& shard = moments.spec(kShardOut);
  if (!spec.inputs[kSavedMean]) {
    phases.push_back(WithinDefaultPools(moments));
    spec.inputs[kGlobalMoments] = shard;
  }
  if (spec.pass == Pass::kBackward) {
    NORMD_RETURN_IF_ERROR(add(ShardPass(spec, Pass::kGradientSums)));
    spec.inputs[kGlobalSums] = shard;
  }
  return add(spec);
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Plan>> PlanCache::Find(const ProblemSpec& spec,
                                                            bool synchronized) {
  Key key(spec, synchronized);
  {
    const MutexLock lock(mutex_);
    if (const auto found = plans_.find(key.bytes); found != plans_.end()) return found->second;
  }
  auto plan = std::make_shared<Plan>();
  NORMD_RETURN_IF_ERROR(AddPhases(spec, synchronized, plan->phases));
  for (const Problem& problem : plan->phases) {
    NORMD_ASSIGN_OR_RETURN(auto kernel, device_.Plan(problem));
    plan->workspace_bytes =
        std::max(plan->workspace_bytes, device::Pool::Padded(kernel->workspace_bytes));
    plan->kernels.push_back(std::move(kernel));
  }
  // A valid list of outputs may repeat itself at any length.
  if (key.bytes.size() > 4096) return plan;
  const MutexLock lock(mutex_);
  if (plans_.size() >= kMostPlans) plans_.clear();
  return plans_[std::move(key.bytes)] = plan;
}

}  // namespace normd::engine
