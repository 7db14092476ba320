#include "kernels/cuda/plan/schedule.h"

#include <algorithm>
#include <limits>

#include "absl/strings/str_cat.h"
#include "kernels/cuda/plan/cost.h"
#include "kernels/general/formulas.h"

namespace normd::cuda {

const char* Name(Tier tier) {
  constexpr const char* kNames[] = {"block", "cluster", "grid", "split", "general", "small"};
  return kNames[static_cast<int>(tier)];
}

}  // namespace normd::cuda

namespace normd::internal {
namespace {

using cuda::Tier;

// Up to here a launch costs more than the work, so sharing one is what counts.
constexpr int64_t kSmallElements = 4096;

bool TypesAreTuned(const Form& form) {
  const DType in = form.dtype[kX];
  for (const Operand operand : {kDy, kResidual, kDx, kDresidual}) {
    if (form.has(operand) && form.dtype[operand] != in) return false;
  }
  return !form.has(kY) || form.dtype[kY] == in ||
         (in == DType::kFloat16 && form.dtype[kY] == DType::kInt8);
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

bool SumsParameters(const Form& form, const Tiling& t) {
  return form.has_parameter_gradients() && !t.rereads &&
         (t.tier == Tier::kSplit || t.walk == Walk::kRows || !form.settings.uniform_scale ||
          !ParametersMatchStatistics(form));
}

size_t ParameterSumBytes(const Form& form, const Tiling& t) {
  return SumsParameters(form, t) ? t.splits * t.dense.outer * t.dense.channels() * 2 * sizeof(float)
                                 : 0;
}

int64_t Chunks(const Tiling& t) { return t.tier == Tier::kSplit ? t.team() : 1; }

// The workspace that a tiling may use before it is passed over.
bool IsFrugal(const Task& task, const Tiling& t) {
  const Form& form = task.form;
  size_t bytes = task.backward ? ParameterSumBytes(form, t) : 0;
  if (t.tier == Tier::kSplit && task.reduces)
    bytes += form.statistics * (t.team() + 2) * sizeof(Partial);
  return bytes <=
         static_cast<size_t>(form.elements()) * task.element_bytes() / 25 + (size_t{3} << 20);
}

std::optional<Tiling> Cheapest(const Task& task, const cuda::DeviceInfo& device,
                               std::optional<Tier> tier) {
  std::optional<Tiling> best;
  double least = std::numeric_limits<double>::infinity();
  ForEachTiling(task, device, [&](const Tiling& t) {
    if (tier && t.tier != *tier) return;
    const double cost = Cost(task, t, device) * (IsFrugal(task, t) ? 1 : 1e3);
    if (cost < least) {
      least = cost;
      best = t;
    }
  });
  return best;
}

Schedule General(const Form& form, const cuda::DeviceInfo& device, Tier tier) {
  const int64_t threads = tier == Tier::kSmall
                              ? kSmallThreads
                              : int64_t{device.multiprocessors} * device.threads_per_multiprocessor;
  Schedule schedule{
      .tier = tier, .dependent_launch = false, .program = MakeProgram(form, {threads, kWarp})};
  schedule.workspace_bytes = WorkspaceBytes(schedule.program);
  return schedule;
}

}  // namespace

std::optional<Task> FindTask(const Form& form) {
  const std::optional<Dense> dense = FindDense(form);
  if (!dense || !TypesAreTuned(form)) return std::nullopt;
  const bool reduces = form.backward() ? form.sums_gradients() || form.has_parameter_gradients()
                                       : form.settings.source == Source::kData;
  if (!reduces && !form.applies()) return std::nullopt;
  return Task{form, *dense, form.backward(), reduces, form.applies()};
}

std::optional<Schedule> MakeSchedule(const Task& task, const Tiling& tiling,
                                     const cuda::DeviceInfo& device) {
  const Form& form = task.form;
  Schedule s{.tier = tiling.tier, .dependent_launch = device.dependent_launch, .tiling = tiling};
  s.reduces = task.reduces;
  s.applies = task.applies;
  s.sums_parameters = SumsParameters(form, tiling);
  int64_t chunks = task.reduces ? Chunks(tiling) : 0;
  if (task.backward && form.settings.source == Source::kData) {
    s.statistics = Cheapest({form, task.dense, false, true, false}, device, std::nullopt);
    if (!s.statistics) return std::nullopt;
    chunks = std::max(chunks, Chunks(*s.statistics));
  }
  s.program = MakeCombiner(form, chunks, kWarp);
  const bool borrows = s.statistics || (tiling.tier == Tier::kSplit && task.reduces) ||
                       form.settings.source == Source::kGlobal || form.settings.averages_running;
  s.exchange = borrows ? WorkspaceBytes(s.program) : 0;
  const size_t exchange_bytes =
      tiling.tier == Tier::kGrid ? form.statistics * tiling.team() * 3 * sizeof(float) : 0;
  s.parameter_sums = s.exchange + RoundUp<size_t>(exchange_bytes, 16);
  s.workspace_bytes = s.parameter_sums + ParameterSumBytes(form, tiling);
  return s;
}

std::optional<Schedule> MakeSchedule(const Form& form, const cuda::DeviceInfo& device,
                                     std::optional<Tier> tier) {
  if (tier && *tier >= Tier::kGeneral) return General(form, device, *tier);
  // An empty x can still have many statistics or parameters.
  int64_t size = 1;
  for (int i = 0; i < form.rank; ++i) size *= std::max<int64_t>(form.axes[i].extent, 1);
  if (!tier && size <= kSmallElements) return General(form, device, Tier::kSmall);
  if (const std::optional<Task> task = FindTask(form)) {
    if (const std::optional<Tiling> tiling = Cheapest(*task, device, tier)) {
      if (auto schedule = MakeSchedule(*task, *tiling, device)) return schedule;
    }
  }
  if (tier) return std::nullopt;
  return General(form, device, Tier::kGeneral);
}

std::string Describe(const Schedule& schedule) {
  if (!schedule.tuned()) return cuda::Name(schedule.tier);
  constexpr const char* kWalks[] = {"runs", "interleaved", "rows"};
  const Tiling& t = schedule.tiling;
  return absl::StrCat(cuda::Name(t.tier), " ", kWalks[static_cast<int>(t.walk)],
                      " blocks=", t.blocks(), " threads=", t.threads, " width=", t.width,
                      " lanes=", t.lanes, " team=", t.parts, "x", t.splits, " steps=", t.steps,
                      " slots=", t.slots, t.held > 0 ? absl::StrCat(" held=", t.held) : "",
                      t.rereads ? " rereads" : "", t.slab ? " slab" : "");
}

}  // namespace normd::internal
