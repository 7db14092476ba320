#include "kernels/cuda/plan/schedule.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/cuda/plan/cost.h"
#include "kernels/cuda/plan/fit.h"
#include "kernels/cuda/plan/repack_tiling.h"
#include "kernels/cuda/plan/sequence.h"

namespace normd::internal {
namespace {

using cuda::Tier;

// Up to here a launch costs more than the work, so sharing one is what counts.
constexpr int64_t kSmallElements = 4096;

// Rows that start at a multiple of this many elements are whole packets in any kernel.
constexpr int kRowAlignment = 8;

// A tiling that needs more workspace than this is passed over if there is another.
bool IsFrugal(const Task& task, const Tiling& t) {
  const Form& form = task.form;
  size_t bytes = ParameterSumBytes(task, t);
  if (t.tier == Tier::kSplit && task.reduces)
    bytes += form.statistics * (t.team() + 2) * sizeof(Partial);
  return bytes <= static_cast<size_t>(form.elements()) * task.x_bytes() / 25 + (size_t{3} << 20);
}

struct Choice {
  Tiling tiling;
  double cost;
  bool frugal;
};

std::optional<Choice> Cheapest(const Task& task, const cuda::DeviceInfo& device,
                               std::optional<Tier> tier) {
  std::optional<Choice> best;
  ForEachTiling(task, device, [&](const Tiling& t) {
    if (tier && t.tier != *tier) return;
    const Choice choice{t, Cost(task, t, device), IsFrugal(task, t)};
    if (!best || (choice.frugal == best->frugal ? choice.cost < best->cost : choice.frugal))
      best = choice;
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

// The launch that makes one copy.
std::optional<Launch> PlanCopy(const Copy& copy, const cuda::DeviceInfo& device) {
  if (!copy.sums()) return PlanRepack(copy, device);
  if (copy.elements() > kMaxCount) return std::nullopt;
  Summation sum{
      .term = SumTerm::kFloat, .firsts = copy.operand, .offset = copy.offset, .repacked = true};
  for (const Copy::Axis& axis : copy.axes) sum.shape.AddAxis(axis.extent, axis.to);
  return SumLaunch{sum};
}

struct Candidate {
  Schedule schedule;
  double cost;
};

// The cheapest schedule that runs the tuned path on `repacking`'s form, between its copies.
std::optional<Candidate> Tuned(const Repacking& repacking, const cuda::DeviceInfo& device,
                               std::optional<Tier> tier) {
  const std::optional<Task> task = FindTask(repacking.form);
  const std::optional<Choice> choice = task ? Cheapest(*task, device, tier) : std::nullopt;
  std::optional<Schedule> schedule =
      choice ? MakeSchedule(*task, choice->tiling, device) : std::nullopt;
  if (!schedule) return std::nullopt;
  double cost = choice->cost;
  // The slab kernel's own cost only ranks it first, and would make any copy look worthwhile.
  if (choice->tiling.As<SlabTiling>() != nullptr)
    cost = PassCost(task->form.elements() * task->Bytes(task->reads | task->writes), device);
  for (const Copy& copy : repacking.copies) {
    const std::optional<Launch> launch = PlanCopy(copy, device);
    if (!launch) return std::nullopt;
    std::vector<Launch>& launches = schedule->launches;
    launches.insert(IsInput(copy.operand) ? launches.begin() : launches.end(), *launch);
    cost += CopyCost(copy, device);
  }
  for (size_t i = 1; i < schedule->launches.size(); ++i) {
    auto* repack = std::get_if<RepackLaunch>(&schedule->launches[i]);
    if (repack == nullptr) continue;
    repack->runs_beside = std::holds_alternative<RepackLaunch>(schedule->launches[i - 1]);
  }
  schedule->copies = repacking.copies;
  schedule->program_offset = repacking.bytes;
  schedule->workspace_bytes += repacking.bytes;
  return Candidate{*std::move(schedule), cost};
}

}  // namespace

std::optional<Schedule> MakeSchedule(const Task& task, const Tiling& tiling,
                                     const cuda::DeviceInfo& device) {
  if (!task.backward || task.form.settings.source != Source::kData)
    return Sequence(task, tiling, std::nullopt, device);
  const std::optional<Choice> statistics = Cheapest(StatisticsTask(task), device, std::nullopt);
  if (!statistics) return std::nullopt;
  return Sequence(task, tiling, statistics->tiling, device);
}

std::optional<Schedule> MakeSchedule(const Form& form, cuda::DeviceInfo device,
                                     std::optional<Tier> tier, cuda::PlanOptions options) {
  if (tier == Tier::kGeneral || tier == Tier::kSmall) return General(form, device, *tier);
  // An empty x can still have many statistics or parameters.
  int64_t size = 1;
  for (int i = 0; i < form.rank; ++i) size *= std::max<int64_t>(form.axes[i].extent, 1);
  const bool small = !tier && size <= kSmallElements;
  if (small && !options.launched_alone) return General(form, device, Tier::kSmall);
  if (options.shared_gpu) device.cooperative_launch = false;

  std::optional<Candidate> best = Tuned({form}, device, tier);
  if (!small && (!best || (!tier && best->cost > CostWorthRepacking(form, device)))) {
    for (const Repacking& repacking : ListRepackings(form, kRowAlignment)) {
      std::optional<Candidate> other = Tuned(repacking, device, tier);
      if (other && (!best || other->cost < best->cost)) best = std::move(other);
    }
  }
  if (best) return std::move(best->schedule);
  if (tier) return std::nullopt;
  return General(form, device, small ? Tier::kSmall : Tier::kGeneral);
}

std::string Describe(const Schedule& schedule) {
  if (!schedule.tiling) return cuda::Name(schedule.tier);
  std::string text = Describe(*schedule.tiling);
  for (const Copy& copy : schedule.copies)
    absl::StrAppend(&text, &copy == schedule.copies.data() ? " repacks=" : "+", Name(copy.operand));
  return text;
}

}  // namespace normd::internal
