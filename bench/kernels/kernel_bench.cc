// Times the GPU kernels beside a plain copy and checks their outputs. It prints CSV, which
// compare.py and fit_cost.py read.

#include <CLI/CLI.hpp>
#include <cmath>
#include <iostream>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "bench/kernels/random_cases.h"
#include "bench/kernels/rig.h"
#include "bench/kernels/sweep.h"

namespace normd::bench {
namespace {

struct Options {
  std::vector<std::string> passes = {"forward", "backward"};
  int sweep = 0;
  std::string only;
  cuda::PlanOptions plan;
  bool back_to_back = false;
  bool beside_another = false;
};

// Returns the time over the floor.
absl::StatusOr<double> Measure(const Case& c, const std::string& pass, const Rig& rig,
                               const cuda::DeviceInfo& device, const Options& options) {
  const Problem& problem = rig.problem();
  NORMD_ASSIGN_OR_RETURN(const double copy, rig.TimeCopy());
  const int64_t copied =
      problem.elements() * SizeOf(problem.spec(kX).dtype) * (problem.has(kDy) ? 3 : 2);
  const double floor =
      copy * static_cast<double>(MovedBytes(problem)) / static_cast<double>(copied);
  NORMD_ASSIGN_OR_RETURN(const cuda::Plan plan,
                         cuda::Plan::Create(problem, device, std::nullopt, options.plan));
  const auto call = [&](const Buffers& set, void* workspace, cudaStream_t stream) {
    return plan.Launch(set, workspace, stream);
  };
  NORMD_ASSIGN_OR_RETURN(const double time,
                         options.beside_another
                             ? rig.TimeBesideAnother(call, plan.workspace_bytes())
                             : rig.Time(call, plan.workspace_bytes()));
  NORMD_RETURN_IF_ERROR(rig.Check());
  absl::PrintF("%s,%s,%.2f,%.2f,%.2f,%d,%s\n", c.csv, pass, copy, floor, time,
               plan.workspace_bytes(), plan.Describe());
  return time / floor;
}

// Times tilings that the planner could choose, and returns the time of its choice over the best.
absl::StatusOr<double> Sweep(const Case& c, const std::string& pass, const Rig& rig,
                             const cuda::DeviceInfo& device, const Options& options) {
  const auto task = internal::FindTask(rig.problem().form());
  if (!task) return 1;
  std::vector<double> times;
  double best = 1e30;
  for (const internal::Tiling& t : TilingsToSweep(*task, device, options.sweep)) {
    if (!absl::StrContains(Describe(t), options.only)) continue;
    const internal::Schedule schedule = *internal::MakeSchedule(*task, t, device);
    const auto call = [&](const Buffers& set, void* workspace, cudaStream_t stream) {
      return internal::Enqueue(schedule, set, workspace, stream);
    };
    auto time = rig.Time(call, schedule.workspace_bytes, best * 1.2);
    if (time.ok() && *time < best * 1.05) {
      if (absl::Status status = rig.Check(); !status.ok()) time = status;
    }
    if (!time.ok()) return Invalid(Describe(t), ": ", time.status().message());
    absl::PrintF("%s,%s,%.2f,%s\n", c.csv, pass, *time, Describe(t));
    best = std::min(best, times.emplace_back(*time));
  }
  return times.empty() ? 1 : times[0] / best;
}

void Summarize(const std::string& pass, std::vector<double> ratios, const char* baseline) {
  std::sort(ratios.begin(), ratios.end());
  double logs = 0;
  for (const double ratio : ratios) logs += std::log(ratio);
  absl::FPrintF(stderr,
                "%s: %d cases take %.3fx %s (geometric mean); 95%% are within %.2fx, and the worst "
                "takes %.2fx\n",
                pass, ratios.size(), std::exp(logs / static_cast<double>(ratios.size())), baseline,
                ratios[(ratios.size() * 95 + 99) / 100 - 1], ratios.back());
}

absl::Status Run(const std::vector<Case>& cases, const Options& options) {
  NORMD_ASSIGN_OR_RETURN(const cuda::DeviceInfo device, test::Gpu());
  const bool sweeps = options.sweep > 0;
  std::cout << kCaseColumns << ','
            << (sweeps ? kSweepColumns : "pass,copy_us,floor_us,normd_us,workspace_bytes,plan")
            << '\n';
  absl::Status failure;
  for (const std::string& pass : options.passes) {
    std::vector<double> ratios;
    for (const Case& c : cases) {
      NORMD_ASSIGN_OR_RETURN(const ProblemSpec spec, c.Spec(pass));
      NORMD_RETURN_IF_ERROR(Problem::Create(spec).status());
      if (pass == "inference" && !spec.inputs[kRunningMean]) continue;
      if (pass == "int8" && spec.norm.kind != Kind::kInstance) continue;
      const Rig rig(spec, {.quick = sweeps, .back_to_back = options.back_to_back});
      const auto ratio =
          sweeps ? Sweep(c, pass, rig, device, options) : Measure(c, pass, rig, device, options);
      if (ratio.ok()) {
        ratios.push_back(*ratio);
      } else {
        std::cerr << c.csv << ' ' << pass << ": " << ratio.status() << '\n';
        failure = absl::InternalError("some cases failed");
      }
    }
    if (!ratios.empty()) Summarize(pass, ratios, sweeps ? "the best tiling" : "their floor");
  }
  return failure;
}

}  // namespace
}  // namespace normd::bench

int main(int argc, char** argv) try {
  using normd::bench::Draw;
  CLI::App app("Times normd's GPU kernels beside a plain copy.");
  std::string path;
  int random = 0;
  uint64_t seed = 1;
  std::string draw = "odd";
  const std::map<std::string, Draw> draws = {{"odd", Draw::kOdd},
                                             {"usual", Draw::kUsual},
                                             {"variants", Draw::kVariants},
                                             {"anything", Draw::kAnything}};
  normd::bench::Options options;
  auto* source = app.add_option_group("cases")->require_option(1);
  source->add_option("--cases", path, "A case list, such as bench/kernels/cases.csv");
  source->add_option("--random", random, "This many random problems");
  app.add_option("--seed", seed, "Of the random problems");
  app.add_option("--draw", draw, "What they are drawn from; see bench/kernels/random_cases.h")
      ->check(CLI::IsMember(draws));
  app.add_option(
         "--passes", options.passes,
         "Any of forward, backward, inference, int8, moments, given_forward, sums, given_backward")
      ->delimiter(',');
  app.add_option("--sweep", options.sweep, "Time up to this many tilings of each problem");
  app.add_option("--only", options.only,
                 "Sweep only the plans that contain this text, as for a profiler");
  app.add_flag("--shared-gpu", options.plan.shared_gpu,
               "Plan for a GPU that other streams use too");
  app.add_flag("--launched-alone", options.plan.launched_alone,
               "Give even tiny problems a tuned kernel");
  app.add_flag("--back-to-back", options.back_to_back, "Put no other kernel between the calls");
  app.add_flag("--beside-another", options.beside_another,
               "Time one call while another stream holds 16 multiprocessors for 5 ms");
  CLI11_PARSE(app, argc, argv);
  const auto cases = path.empty() ? normd::bench::RandomCases(random, seed, draws.at(draw))
                                  : normd::bench::ReadCases(path);
  const absl::Status status = cases.ok() ? normd::bench::Run(*cases, options) : cases.status();
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
