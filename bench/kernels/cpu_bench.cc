// Times the CPU back end on a case list. Prints CSV, which compare.py reads.

#include <algorithm>
#include <chrono>
#include <iostream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "bench/kernels/cases.h"
#include "normd/kernels/cpu.h"
#include "normd/kernels/status.h"
#include "tests/support/example.h"

namespace normd::bench {
namespace {

constexpr int64_t kMostBytes = 64 << 20;

// The median in microseconds, as torch_peers.py takes it.
absl::StatusOr<double> Time(const Problem& problem, int threads) {
  test::Tensors tensors;
  Buffers buffers;
  for (const Operand operand : AllOperands()) {
    if (!problem.has(operand)) continue;
    tensors[operand] = test::HostTensor::Make(
        problem.spec(operand),
        test::Uniform(operand, ShapeOf(operand) == OperandShape::kLikeX ? -2 : 0.5, 2));
    if (operand == kLengths) {
      std::ranges::copy(DrawLengths(problem),
                        reinterpret_cast<int64_t*>(tensors[operand].bytes.data()));
    }
    buffers.Set(operand, tensors[operand].bytes.data());
  }
  std::vector<char> workspace(cpu::WorkspaceBytes(problem));
  std::vector<double> times;
  for (int i = 0; i < 9; ++i) {
    const auto start = std::chrono::steady_clock::now();
    NORMD_RETURN_IF_ERROR(cpu::Run(problem, buffers, workspace.data(), threads));
    times.push_back(
        std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
            .count());
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

absl::Status Run(const std::string& path, int threads) {
  NORMD_ASSIGN_OR_RETURN(const std::vector<Case> cases, ReadCases(path));
  std::cout << kCaseColumns << ",pass,normd_us\n";
  for (const char* pass : {"forward", "backward"}) {
    for (const Case& c : cases) {
      NORMD_ASSIGN_OR_RETURN(const ProblemSpec spec, c.Spec(pass));
      NORMD_ASSIGN_OR_RETURN(const Problem problem, Problem::Create(spec));
      if (problem.elements() * SizeOf(problem.spec(kX).dtype) > kMostBytes) continue;
      NORMD_ASSIGN_OR_RETURN(const double time, Time(problem, threads));
      absl::PrintF("%s,%s,%.1f\n", c.csv, pass, time);
    }
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace normd::bench

int main(int argc, char** argv) {
  int threads = 0;
  const bool usable = argc == 3 && absl::SimpleAtoi(argv[1], &threads);
  const absl::Status status = usable ? normd::bench::Run(argv[2], threads)
                                     : normd::Invalid("usage: cpu_bench THREADS CASES.csv");
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
