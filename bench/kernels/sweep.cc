#include "bench/kernels/sweep.h"

#include <algorithm>
#include <fstream>
#include <random>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "kernels/cuda/plan/cost.h"
#include "normd/kernels/status.h"

namespace normd::bench {

absl::StatusOr<std::vector<SweptProblem>> ReadSweep(const std::string& path) {
  std::ifstream file(path);
  std::string line;
  if (!std::getline(file, line)) return Invalid("cannot read ", path);
  std::vector<SweptProblem> problems;
  while (std::getline(file, line)) {
    const std::vector<std::string> fields = absl::StrSplit(line, ',');
    double time = 0;
    if (fields.size() != 11 || !absl::SimpleAtod(fields[9], &time))
      return Invalid(path, " has the row '", line, "'; expected ", kCaseColumns, ",",
                     kSweepColumns);
    const std::string label = absl::StrCat(fields[0], " ", fields[8]);
    if (problems.empty() || problems.back().label != label) {
      NORMD_ASSIGN_OR_RETURN(const Case c, ParseCase(line));
      NORMD_ASSIGN_OR_RETURN(const ProblemSpec spec, c.Spec(fields[8]));
      NORMD_ASSIGN_OR_RETURN(const Problem problem, Problem::Create(spec));
      problems.push_back({label, problem});
    }
    problems.back().microseconds[fields[10]] = time;
  }
  return problems;
}

std::vector<internal::Tiling> TilingsToSweep(const internal::Task& task,
                                             const cuda::DeviceInfo& device, int count) {
  std::multimap<double, internal::Tiling> by_cost;
  internal::ForEachTiling(task, device, [&](const internal::Tiling& t) {
    by_cost.emplace(internal::Cost(task, t, device), t);
  });
  // Each tiling gets a turn, and the earliest turns are taken.
  std::multimap<double, internal::Tiling> by_turn;
  std::map<std::string, int> ranks;
  std::mt19937 random(by_cost.size());
  for (const auto& [cost, t] : by_cost) {
    const int rank = ranks[absl::StrCat(WalkName(t), Name(t.tier), t.collects())]++;
    const auto by_chance = static_cast<double>(random() % (3 * by_cost.size()));
    const double excess = cost / by_cost.begin()->first;
    by_turn.emplace(std::min({static_cast<double>(by_turn.size()), (3 * rank + 1) * excess,
                              (by_chance + 1) * excess}),
                    t);
  }
  std::vector<internal::Tiling> tilings;
  for (const auto& [turn, t] : by_turn) {
    if (std::ssize(tilings) < count) tilings.push_back(t);
  }
  return tilings;
}

}  // namespace normd::bench
