// Times the GPU kernels beside a plain copy and checks their outputs. Prints
// CSV, which compare.py and fit_cost.py read.

#include <CLI/CLI.hpp>
#include <cmath>
#include <iostream>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kernels/cuda/plan/cost.h"
#include "tests/bench/cases.h"
#include "tests/bench/rig.h"

namespace normd::bench {
namespace {

constexpr int kReplays = 9;

struct Options {
  std::vector<std::string> passes = {"forward", "backward"};
  double sweep = 0;
  std::string only;
  bool serial = false;
};

absl::StatusOr<double> Measure(const Case& c, const std::string& pass, const Rig& rig,
                               const cuda::DeviceInfo& device) {
  NORMD_ASSIGN_OR_RETURN(const double copy, rig.TimeCopy(kReplays));
  NORMD_ASSIGN_OR_RETURN(const cuda::Plan plan, cuda::Plan::Create(rig.problem(), device));
  const auto call = [&](const Buffers& set, void* workspace, cudaStream_t stream) {
    return plan.Launch(set, workspace, stream);
  };
  NORMD_ASSIGN_OR_RETURN(const double time, rig.Time(call, plan.workspace_bytes(), kReplays));
  NORMD_RETURN_IF_ERROR(rig.Check());
  absl::PrintF("%s,%s,%d,%.2f,%.2f,%d,%s\n", c.ToCsv(), pass, rig.problem().spec(kX).Bytes(), copy,
               time, plan.workspace_bytes(), plan.Describe());
  return time / copy;
}

// Times every tiling that the planner could choose. Returns the best.
absl::StatusOr<double> Sweep(const Case& c, const std::string& pass, const Rig& rig,
                             const cuda::DeviceInfo& device, const Options& options) {
  NORMD_ASSIGN_OR_RETURN(const double copy, rig.TimeCopy(3));
  const auto task = internal::FindTask(rig.problem().form());
  if (!task) return Invalid("no tuned path takes this case");
  std::vector<std::pair<double, internal::Tiling>> tilings;
  internal::ForEachTiling(*task, device, [&](const auto& t) {
    tilings.emplace_back(internal::Cost(*task, t, device), t);
  });
  std::stable_sort(tilings.begin(), tilings.end(),
                   [](const auto& a, const auto& b) { return a.first < b.first; });
  double best = 1e30;
  const auto run = [&](const internal::Tiling& t) -> absl::StatusOr<double> {
    const internal::Schedule schedule = *internal::MakeSchedule(*task, t, device);
    const auto call = [&](const Buffers& set, void* workspace, cudaStream_t stream) {
      return internal::Enqueue(schedule, set, workspace, stream);
    };
    auto time = rig.Time(call, schedule.workspace_bytes, 2, best * 1.2);
    if (time.ok() && *time < best * 1.05) {
      if (absl::Status status = rig.Check(); !status.ok()) time = status;
    }
    if (!time.ok()) {
      std::cerr << c.ToCsv() << ' ' << pass << ' ' << internal::Describe(schedule) << ": "
                << time.status() << '\n';
      return time;
    }
    absl::PrintF("%s,%s,%d,%.2f,%.2f,%d,%s,%s\n", c.ToCsv(), pass, rig.problem().spec(kX).Bytes(),
                 copy, *time, schedule.workspace_bytes, internal::Describe(schedule),
                 absl::StrJoin(internal::kCostTerms, " ", [&](std::string* out, const auto& term) {
                   absl::StrAppend(out, internal::TermsOf(*task, t, device).*term.value);
                 }));
    return time;
  };
  for (const auto& [cost, t] : tilings) {
    if (cost > tilings[0].first * options.sweep) break;
    if (!absl::StrContains(internal::Describe(*internal::MakeSchedule(*task, t, device)),
                           options.only))
      continue;
    const auto time = run(t);
    if (time.ok()) best = std::min(best, *time);
  }
  if (best == 1e30) return Invalid("nothing ran");
  return best / copy;
}

absl::Status Run(const std::vector<Case>& cases, const Options& options) {
  NORMD_ASSIGN_OR_RETURN(cuda::DeviceInfo device, test::Gpu());
  if (options.serial) device.dependent_launch = false;
  std::cout << "name,kind,dtype,layout,shape,groups,activation,pass,bytes,copy_us,normd_us,"
               "workspace_bytes,plan"
            << (options.sweep > 0 ? ",terms\n" : "\n");
  absl::Status failure;
  for (const std::string& pass : options.passes) {
    std::vector<double> ratios;
    for (const Case& c : cases) {
      NORMD_ASSIGN_OR_RETURN(const ProblemSpec spec, c.Spec(pass));
      NORMD_RETURN_IF_ERROR(Problem::Create(spec).status());
      if (pass == "inference" && !spec.inputs[kRunningMean]) continue;
      if (pass == "int8" && c.norm.kind != Kind::kInstance) continue;
      const Rig rig(spec);
      const auto ratio =
          options.sweep > 0 ? Sweep(c, pass, rig, device, options) : Measure(c, pass, rig, device);
      if (ratio.ok()) {
        ratios.push_back(*ratio);
      } else {
        std::cerr << c.name << ' ' << pass << ": " << ratio.status() << '\n';
        failure = absl::InternalError("some cases failed");
      }
    }
    if (ratios.empty()) continue;
    double logs = 0;
    for (const double ratio : ratios) logs += std::log(ratio);
    absl::FPrintF(stderr, "%s: %d cases, %.3fx the copy (geometric mean), worst %.2fx\n", pass,
                  ratios.size(), std::exp(logs / static_cast<double>(ratios.size())),
                  *std::max_element(ratios.begin(), ratios.end()));
  }
  return failure;
}

}  // namespace
}  // namespace normd::bench

int main(int argc, char** argv) try {
  CLI::App app("Times normd's GPU kernels beside a plain copy.");
  std::string path;
  int random = 0;
  uint64_t seed = 1;
  bool usual = false;
  normd::bench::Options options;
  auto* source = app.add_option_group("cases")->require_option(1);
  source->add_option("--cases", path, "A case list, such as tests/bench/cases.csv");
  source->add_option("--random", random, "This many random dense shapes");
  app.add_option("--seed", seed, "Of the random shapes");
  app.add_flag("--usual", usual, "Draw the random shapes from extents that models often have");
  app.add_option("--passes", options.passes, "Any of forward, backward, inference, int8")
      ->delimiter(',');
  app.add_option("--sweep", options.sweep,
                 "Time every tiling predicted to be within this factor of the best");
  app.add_option("--only", options.only,
                 "Sweep only the plans that contain this text, as for a profiler");
  app.add_flag("--serial", options.serial, "Start no kernel until the one before it has ended");
  CLI11_PARSE(app, argc, argv);
  const auto cases =
      path.empty() ? normd::bench::RandomCases(random, seed, usual) : normd::bench::ReadCases(path);
  const absl::Status status = cases.ok() ? normd::bench::Run(*cases, options) : cases.status();
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
