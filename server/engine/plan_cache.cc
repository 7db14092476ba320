#include "server/engine/plan_cache.h"

#include <algorithm>

#include "normd/kernels/status.h"

namespace normd::engine {
namespace {

// The fields of a spec as bytes. The structured bindings stop compiling when a
// field is added, so none can be left out by mistake.
class Key {
 public:
  Key(const ProblemSpec& spec, bool synchronized) {
    bytes.reserve(256);
    const auto& [pass, norm, inputs, outputs, output_strides, running_in_place] = spec;
    const auto& [kind, layout, groups, axes, epsilon, mode, momentum, biased, activation, alpha,
                 dtype, scale, scale_offset] = norm;
    Add(synchronized, pass, outputs, output_strides, running_in_place, kind, layout, groups, axes,
        epsilon, mode, biased, activation, alpha, dtype, scale, scale_offset);
    for (const Operand input : InputOperands()) Add(inputs[input]);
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
  for (const Operand input : InputOperands()) {
    if (Uses(pass, input)) shard.inputs[input] = spec.inputs[input];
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

std::string PlanCache::KeyOf(const ProblemSpec& spec, bool synchronized) {
  return Key(spec, synchronized).bytes;
}

PlanPtr PlanCache::Find(const std::string& key, double momentum) {
  // Planning is what gives the error for such a momentum.
  if (!(momentum >= 0 && momentum <= 1)) return nullptr;
  PlanPtr plan;
  {
    const MutexLock lock(mutex_);
    const auto found = by_key_.find(key);
    if (found == by_key_.end()) return nullptr;
    recent_.splice(recent_.begin(), recent_, found->second);
    plan = found->second->second;
  }
  if (plan->momentum == momentum) return plan;
  auto changed = std::make_shared<Plan>(Plan{
      .workspace_bytes = plan->workspace_bytes, .momentum = momentum, .run_time = plan->run_time});
  for (const Problem& phase : plan->phases) changed->phases.push_back(phase.WithMomentum(momentum));
  for (const auto& kernel : plan->kernels)
    changed->kernels.push_back(kernel->WithMomentum(momentum));
  return changed;
}

absl::StatusOr<PlanPtr> PlanCache::FindOrMake(const ProblemSpec& spec, bool synchronized) {
  std::string key = KeyOf(spec, synchronized);
  if (PlanPtr found = Find(key, spec.norm.momentum)) return found;
  auto plan = std::make_shared<Plan>(Plan{.momentum = spec.norm.momentum});
  NORMD_RETURN_IF_ERROR(AddPhases(spec, synchronized, plan->phases));
  for (const Problem& problem : plan->phases) {
    NORMD_ASSIGN_OR_RETURN(auto kernel, device_.Plan(problem));
    plan->workspace_bytes =
        std::max(plan->workspace_bytes, device::Pool::Padded(kernel->workspace_bytes));
    plan->kernels.push_back(std::move(kernel));
  }
  // A valid list of outputs may repeat itself at any length.
  const MutexLock lock(mutex_);
  if (key.size() > 4096 || by_key_.contains(key)) return plan;
  if (recent_.size() == kMostPlans) {
    by_key_.erase(recent_.back().first);
    recent_.pop_back();
  }
  recent_.emplace_front(std::move(key), plan);
  by_key_.emplace(recent_.front().first, recent_.begin());
  return plan;
}

}  // namespace normd::engine
