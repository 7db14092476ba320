#include "kernels/cuda/plan/sequence.h"

#include <algorithm>

#include "kernels/general/formulas.h"

namespace normd::internal {
namespace {

using cuda::Tier;

constexpr OperandSet kParameters = {kScale, kBias};
constexpr OperandSet kParameterGradients = {kDscale, kDbias};
constexpr OperandSet kSaved = {kSavedMean, kSavedInvVariance};
constexpr OperandSet kSavedOut = {kSavedMeanOut, kSavedInvVarianceOut};
constexpr OperandSet kRunning = {kRunningMean, kRunningVariance};
constexpr OperandSet kRunningOut = {kRunningMeanOut, kRunningVarianceOut};

bool Rereads(const Tiling& tiling) {
  return tiling.As<RowsTiling>() != nullptr && tiling.As<RowsTiling>()->rereads;
}

// Whether the block that finishes a statistic also has its whole dscale.
bool ParametersMatchStatistics(const Form& form) {
  return std::all_of(form.axes, form.axes + form.rank, [&](const Axis& axis) {
    const auto matches = [&](Operand out) {
      return !form.has(out) || (axis.stride[out] == 0) == axis.reduced;
    };
    return matches(kDscale) && matches(kDbias);
  });
}

bool LeavesParameterSums(const Task& task, const Tiling& tiling) {
  const Form& form = task.form;
  return task.backward && form.has_parameter_gradients() && !Rereads(tiling) &&
         (tiling.tier == Tier::kSplit || tiling.As<TileTiling>() == nullptr ||
          !form.settings.uniform_scale || !ParametersMatchStatistics(form));
}

// How many blocks leave a sum for each channel of each outer index.
int64_t SumsPerChannel(const Tiling& tiling) {
  if (const auto* tile = tiling.As<TileTiling>()) return tile->splits;
  return tiling.As<RowsTiling>()->splits;
}

// Adds the blocks' parameter sums up into the shape of `like`.
SumShape ShapeSums(const Form& form, const Tiling& tiling, Operand like) {
  const Dense& dense = tiling.dense();
  SumShape shape{};
  shape.AddAxis(dense.depth, StrideOn(form, dense.depth_axis, like));
  // The rows walk has already summed over its innermost kept axes.
  int64_t summed = tiling.As<RowsTiling>() != nullptr ? dense.rows : 1;
  for (int i = kMaxKeptAxes; i-- > 0;) {
    const int axis = dense.kept_axes[i];
    if (summed > 1) {
      summed /= ExtentOf(form, axis);
    } else {
      shape.AddAxis(ExtentOf(form, axis), StrideOn(form, axis, like));
    }
  }
  shape.AddAxis(SumsPerChannel(tiling), 0);
  return shape;
}

Exchange ExchangeOf(Tier tier) {
  if (tier == Tier::kCluster) return Exchange::kCluster;
  return tier == Tier::kGrid ? Exchange::kGrid : Exchange::kNone;
}

class Sequencer {
 public:
  Sequencer(const Task& task, const Tiling& tiling, std::vector<Launch>& launches)
      : task_(task), form_(task.form), tiling_(tiling), launches_(launches) {}

  void Forward() {
    WalkLaunch walk = Whole();
    const bool averages = form_.settings.averages_running;
    if (form_.settings.source == Source::kRunning) {
      walk.operands |= kRunning | kSavedOut;
    } else if (!task_.reduces || tiling_.tier == Tier::kSplit) {
      if (task_.reduces) Add(Moments(tiling_));
      CombineMoments(tiling_.team());
      if (!task_.applies) return;
      walk.reduces = false;
      walk.reads_combined_statistics = true;
    } else if (averages) {
      walk.writes_partials = true;
      Add(walk);
      return CombineMoments(1);
    } else {
      walk.operands |= kSavedOut | kRunning | kRunningOut;
    }
    Add(walk);
  }

  void Backward(const std::optional<Tiling>& statistics) {
    WalkLaunch walk = Whole();
    if (statistics) Add(Moments(*statistics));
    if (statistics || form_.settings.source == Source::kGlobal) {
      CombineMoments(statistics ? statistics->team() : 0);
      walk.reads_combined_statistics = true;
    } else {
      walk.operands |= form_.settings.source == Source::kRunning ? kRunning : kSaved;
    }
    walk.operands.insert(kGlobalSums);
    // The rows walk always finds its own sums.
    walk.reduces = task_.reduces || tiling_.As<RowsTiling>() != nullptr;
    const bool leaves_sums = LeavesParameterSums(task_, tiling_);
    walk.writes_parameter_sums = leaves_sums;
    if (!leaves_sums && !Rereads(tiling_)) walk.operands |= kParameterGradients;
    if (tiling_.tier == Tier::kSplit && walk.reduces) {
      Add(Deferred(walk));
      if (form_.sums_gradients())
        launches_.emplace_back(StepLaunch{Step::kCombineGradients, tiling_.team()});
      walk.reads_combined_sums = form_.sums_gradients();
      walk.reduces = walk.writes_parameter_sums = false;
    }
    if (walk.reduces || walk.applies) Add(walk);
    if (Rereads(tiling_)) {
      walk.operands =
          ((walk.operands - task_.writes) | kParameterGradients) & OperandSet(form_.present);
      launches_.emplace_back(ColumnSumLaunch{walk});
    }
    if (leaves_sums) SumParameters();
  }

 private:
  WalkLaunch Whole() const {
    return {tiling_,       task_.backward,           task_.reduces,
            task_.applies, ExchangeOf(tiling_.tier), task_.reads | task_.writes | kParameters};
  }

  // The same launch, made to leave each block's partials for a combining step.
  WalkLaunch Deferred(WalkLaunch walk) const {
    walk.reduces = walk.writes_partials = true;
    walk.applies = false;
    walk.exchange = Exchange::kDeferred;
    walk.operands -= task_.writes;
    return walk;
  }

  WalkLaunch Moments(const Tiling& tiling) const {
    return Deferred({.tiling = tiling, .operands = {kX}});
  }

  void Add(WalkLaunch walk) {
    walk.operands = walk.operands & OperandSet(form_.present);
    launches_.emplace_back(walk);
  }

  void CombineMoments(int64_t chunks) {
    launches_.emplace_back(StepLaunch{Step::kCombineMoments, chunks});
    if (form_.settings.averages_running)
      launches_.emplace_back(StepLaunch{Step::kAverageRunning, chunks});
  }

  void SumParameters() {
    const bool together = form_.has(kDscale) && form_.has(kDbias) &&
                          std::all_of(form_.axes, form_.axes + form_.rank, [](const Axis& axis) {
                            return axis.stride[kDscale] == axis.stride[kDbias];
                          });
    for (const Operand out : {kDscale, kDbias}) {
      if (!form_.has(out)) continue;
      launches_.emplace_back(SumLaunch{ShapeSums(form_, tiling_, out),
                                       together ? kParameterGradients : OperandSet{out}});
      if (together) return;
    }
  }

  const Task& task_;
  const Form& form_;
  const Tiling& tiling_;
  std::vector<Launch>& launches_;
};

}  // namespace

size_t ParameterSumBytes(const Task& task, const Tiling& tiling) {
  if (!LeavesParameterSums(task, tiling)) return 0;
  return SumsPerChannel(tiling) * tiling.dense().outer * tiling.dense().channels() * 2 *
         sizeof(float);
}

Schedule Sequence(const Task& task, const Tiling& tiling, const std::optional<Tiling>& statistics,
                  const cuda::DeviceInfo& device) {
  Schedule s{.tier = tiling.tier, .dependent_launch = device.dependent_launch, .tiling = tiling};
  Sequencer sequencer(task, tiling, s.launches);
  if (task.backward) {
    sequencer.Backward(statistics);
  } else {
    sequencer.Forward();
  }
  int64_t chunks = 0;
  bool borrows = false;
  for (const Launch& launch : s.launches) {
    const auto* walk = std::get_if<WalkLaunch>(&launch);
    if (walk != nullptr && walk->writes_partials)
      chunks = std::max<int64_t>(chunks,
                                 walk->exchange == Exchange::kDeferred ? walk->tiling.team() : 1);
    borrows |= chunks > 0 || std::holds_alternative<StepLaunch>(launch);
  }
  s.program = MakeCombiner(task.form, chunks, kWarp);
  s.exchange = borrows ? WorkspaceBytes(s.program) : 0;
  const size_t exchange_bytes =
      tiling.tier == Tier::kGrid ? task.form.statistics * tiling.team() * 3 * sizeof(float) : 0;
  s.parameter_sums = s.exchange + RoundUp<size_t>(exchange_bytes, 16);
  s.workspace_bytes = s.parameter_sums + ParameterSumBytes(task, tiling);
  return s;
}

}  // namespace normd::internal
