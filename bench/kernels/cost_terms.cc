// Prints the cost terms of every tiling in a sweep, for fit_cost.py. It needs no GPU, so terms can
// be changed and fitted again without new measurements.

#include <iostream>

#include "bench/kernels/sweep.h"
#include "kernels/cuda/plan/cost.h"
#include "normd/kernels/status.h"

namespace normd::bench {
namespace {

absl::Status PrintTerms(const std::string& path) {
  NORMD_ASSIGN_OR_RETURN(const std::vector<SweptProblem> problems, ReadSweep(path));
  const cuda::DeviceInfo& device = DeviceOfSweep(path);
  std::cout << "problem,plan,model,us";
  for (const auto& term : internal::kCostTerms) std::cout << ',' << term.name;
  std::cout << '\n';
  for (const SweptProblem& swept : problems) {
    const auto task = internal::FindTask(swept.problem.form());
    if (!task) return Invalid(swept.label, " has no tilings");
    internal::ForEachTiling(*task, device, [&](const internal::Tiling& t) {
      const auto found = swept.microseconds.find(Describe(t));
      if (found == swept.microseconds.end() || t.As<internal::SlabTiling>() != nullptr) return;
      std::cout << swept.label << ',' << found->first << ',' << ModelOf(*task, t).name << ','
                << found->second;
      const internal::CostTerms terms = TermsOf(*task, t, device);
      for (const auto& term : internal::kCostTerms) std::cout << ',' << terms.*term.value;
      std::cout << '\n';
    });
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace normd::bench

int main(int argc, char** argv) {
  const absl::Status status =
      argc == 2 ? normd::bench::PrintTerms(argv[1]) : normd::Invalid("usage: cost_terms SWEEP.csv");
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
