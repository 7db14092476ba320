#include "kernels/cuda/plan/schedule.h"

#include <algorithm>
#include <limits>

#include "kernels/cuda/plan/cost.h"
#include "kernels/cuda/plan/sequence.h"

namespace normd::internal {
namespace {

using cuda::Tier;

// Up to here a launch costs more than the work, so sharing one is what counts.
constexpr int64_t kSmallElements = 4096;

// A tiling that needs more workspace than this is passed over if there is another.
bool IsFrugal(const Task& task, const Tiling& t) {
  const Form& form = task.form;
  size_t bytes = ParameterSumBytes(task, t);
  if (t.tier == Tier::kSplit && task.reduces)
    bytes += form.statistics * (t.team() + 2) * sizeof(Partial);
  return bytes <= static_cast<size_t>(form.elements()) * task.x_bytes() / 25 + (size_t{3} << 20);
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
  Schedule s{.tier = tier, .program = MakeProgram(form, {threads, kWarp})};
  s.workspace_bytes = WorkspaceBytes(s.program);
  if (tier == Tier::kSmall) s.launches.emplace_back(SmallLaunch{});
  for (int i = 0; i < s.program.step_count && tier == Tier::kGeneral; ++i)
    s.launches.emplace_back(StepLaunch{s.program.steps[i], s.program.statistics.chunks});
  return s;
}

}  // namespace

std::optional<Schedule> MakeSchedule(const Task& task, const Tiling& tiling,
                                     const cuda::DeviceInfo& device) {
  std::optional<Tiling> statistics;
  if (task.backward && task.form.settings.source == Source::kData) {
    statistics = Cheapest(StatisticsTask(task), device, std::nullopt);
    if (!statistics) return std::nullopt;
  }
  return Sequence(task, tiling, statistics, device);
}

std::optional<Schedule> MakeSchedule(const Form& form, const cuda::DeviceInfo& device,
                                     std::optional<Tier> tier) {
  if (tier == Tier::kGeneral || tier == Tier::kSmall) return General(form, device, *tier);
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
  return schedule.tiling ? Describe(*schedule.tiling) : cuda::Name(schedule.tier);
}

}  // namespace normd::internal
