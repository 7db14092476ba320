#include "kernels/cuda/plan/sequence.h"

#include <algorithm>

#include "kernels/general/formulas.h"

namespace normd::internal {
namespace {

using cuda::Tier;

// Every launch that reads x needs these.
constexpr OperandSet kMakingX = {kX, kAddend, kLengths};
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
         (tiling.defers() || tiling.one_pass() || tiling.As<TileTiling>() == nullptr ||
          !form.settings.uniform_scale || !ParametersMatchStatistics(form));
}

bool StoresGradient(const Task& task, const Tiling& tiling) {
  const Form& form = task.form;
  return tiling.As<TileTiling>() != nullptr && !tiling.one_pass() && task.reduces &&
         task.reads.has(kResidual) && form.has(kDx) && DresidualHoldsGradient(form);
}

// The blocks leave their parameter sums as [copies][kept axes][depth]. They have already summed
// over the innermost `summed` statistics, and so lack those kept axes.
struct ParameterSums {
  int64_t copies;
  int64_t summed;
  int64_t depth;
};

ParameterSums ParameterSumsOf(const Form& form, const Tiling& tiling) {
  if (const auto* tile = tiling.As<TileTiling>()) return {tile->splits, 1, tile->dense.depth};
  if (const auto* rows = tiling.As<RowsTiling>())
    return {rows->splits, rows->rows.rows_per_set, form.count};
  return {tiling.grid.blocks, form.statistics, form.count};
}

// Adds the blocks' parameter sums up into the shape of `like`.
SumShape ShapeSums(const Form& form, const Tiling& tiling, Operand like) {
  const SmallAxes& axes = tiling.axes();
  auto [copies, summed, depth] = ParameterSumsOf(form, tiling);
  SumShape shape{};
  shape.AddAxis(depth, StrideOn(form, axes.depth, like));
  for (int i = kMaxKeptAxes; i-- > 0;) {
    const int axis = axes.kept[i];
    if (summed > 1) {
      summed /= ExtentOf(form, axis);
    } else {
      shape.AddAxis(ExtentOf(form, axis), StrideOn(form, axis, like));
    }
  }
  shape.AddAxis(copies, 0);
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
    // With given moments, only an update of the running pair takes a launch of its own.
    const Source source = form_.settings.source;
    if (source == Source::kRunning || (source == Source::kGlobal && !form_.has(kRunningMean))) {
      walk.operands |= kRunning | kSavedOut | OperandSet{kGlobalMoments};
      return Add(walk);
    }
    if (!task_.reduces || tiling_.defers()) {
      if (task_.reduces) Add(Moments(tiling_));
      CombineMoments(tiling_.team());
      walk.reduces = false;
      walk.reads_combined_statistics = true;
      if (task_.applies) Add(walk);
      return;
    }
    if (tiling_.collects()) {
      Add(Moments(tiling_));
      walk.reduces = false;
      walk.exchange = Exchange::kCollect;
    }
    // An average over samples needs all of them, so a later step has to take it.
    walk.writes_partials = form_.settings.averages_running;
    if (!walk.writes_partials) walk.operands |= kSavedOut | kRunning | kRunningOut;
    Add(walk);
    if (walk.writes_partials) CombineMoments(1);
  }

  void Backward(const std::optional<Tiling>& statistics) {
    WalkLaunch walk = Whole();
    if (statistics) Add(Moments(*statistics));
    if (statistics) {
      CombineMoments(statistics->team());
      walk.reads_combined_statistics = true;
    } else {
      walk.operands |= form_.settings.source == Source::kRunning ? kRunning : kSaved;
    }
    walk.operands |= {kGlobalMoments, kGlobalSums};
    // The frozen kernel does all its work on the way down.
    walk.reduces |= tiling_.frozen();
    walk.stores_gradient = StoresGradient(task_, tiling_);
    const bool leaves_sums = LeavesParameterSums(task_, tiling_);
    walk.writes_parameter_sums = leaves_sums;
    if (task_.reduces && (tiling_.defers() || tiling_.collects())) {
      Add(ReducingHalf(walk));
      walk.reduces = walk.writes_parameter_sums = false;
      walk.reads_combined_sums = tiling_.defers() && form_.sums_gradients();
      if (walk.reads_combined_sums)
        launches_.emplace_back(StepLaunch{Step::kCombineGradients, tiling_.team()});
      if (tiling_.collects()) walk.exchange = Exchange::kCollect;
      if (walk.stores_gradient) walk.operands -= {kResidual};
    }
    if (!leaves_sums && !Rereads(tiling_)) walk.operands |= kParameterGradients;
    if (walk.reduces || walk.applies) Add(walk);
    if (Rereads(tiling_)) {
      walk.operands =
          ((walk.operands - task_.writes) | kParameterGradients) & OperandSet(form_.present);
      launches_.emplace_back(ColumnSumLaunch{walk});
    }
    if (leaves_sums) SumParameters();
    if (!task_.sums_addend()) return;
    const Summation sum{ShapeSums(form_, tiling_, kDaddend), SumTerm::kFloat, kDaddend};
    if (leaves_sums) {
      std::get<SumLaunch>(launches_.back()).beside = sum;
    } else {
      launches_.emplace_back(SumLaunch{sum});
    }
  }

 private:
  WalkLaunch Whole() const {
    return {tiling_,
            task_.backward,
            task_.reduces,
            task_.applies,
            ExchangeOf(tiling_.tier),
            task_.reads | task_.writes | kMakingX | kParameters | OperandSet{kDaddend, kShardOut}};
  }

  // The same launch, made to end once each block has left its partials.
  WalkLaunch ReducingHalf(WalkLaunch walk) const {
    walk.reduces = true;
    walk.applies = false;
    walk.writes_partials = !walk.tiling.collects();
    walk.exchange = walk.writes_partials ? Exchange::kDeferred : Exchange::kPost;
    walk.operands -= task_.writes | OperandSet{kDsum, kDaddend};
    if (walk.stores_gradient) walk.operands.insert(kDresidual);
    return walk;
  }

  WalkLaunch Moments(const Tiling& tiling) const {
    return ReducingHalf({.tiling = tiling, .operands = kMakingX});
  }

  void Add(WalkLaunch walk) {
    walk.operands = walk.operands & OperandSet(form_.present);
    walk.features = task_.FeaturesOf(walk.operands) | walk.tiling.features();
    walk.features.Set(kStoresGradient, walk.stores_gradient);
    walk.features.Set(kPartOfCall, !walk.reduces || !walk.applies);
    if (walk.reads_combined_statistics) walk.features.Set(kOddStatistics);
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
      Summation sum{.shape = ShapeSums(form_, tiling_, out),
                    .term = tiling_.frozen() ? SumTerm::kDoublePair : SumTerm::kFloatPair,
                    .offset = tiling_.family_bytes()};
      if (together || out == kDbias) sum.firsts = kDbias;
      if (together || out == kDscale) sum.seconds = kDscale;
      launches_.emplace_back(SumLaunch{sum});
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
  const auto [copies, summed, depth] = ParameterSumsOf(task.form, tiling);
  return copies * (task.form.statistics / summed) * depth * 2 *
         (tiling.frozen() ? sizeof(double) : sizeof(float));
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
  s.family_memory = borrows ? WorkspaceBytes(s.program) : 0;
  s.parameter_sums = s.family_memory + tiling.family_bytes();
  s.workspace_bytes = s.parameter_sums + ParameterSumBytes(task, tiling);
  return s;
}

}  // namespace normd::internal
