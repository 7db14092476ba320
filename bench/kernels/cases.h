// The layers that the benchmarks run.

#ifndef BENCH_KERNELS_CASES_H_
#define BENCH_KERNELS_CASES_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "normd/kernels/problem.h"

namespace normd::bench {

inline constexpr const char* kCaseColumns =
    "name,kind,dtype,layout,shape,groups,activation,variant";

// A row of a case list. docs/performance.md explains the columns.
struct Row {
  std::string name;
  Descriptor norm;
  DType dtype;
  Dims shape;
  std::string variant;

  std::string ToCsv() const;
};

struct Case {
  std::string name;
  std::string csv;  // Its values of kCaseColumns.
  ProblemSpec forward;
  TensorSpec dy;

  // `pass` is forward, backward, inference, int8 (forward, in and out), or a half of a sharded
  // pass: moments, given_forward, sums or given_backward.
  absl::StatusOr<ProblemSpec> Spec(const std::string& pass) const;
};

// Every case has a scale and, except RMS, a bias. Batch norm has running statistics.
absl::StatusOr<Case> MakeCase(const Row& row);

// `line` may leave out the variant, or go on past it.
absl::StatusOr<Case> ParseCase(absl::string_view line);

absl::StatusOr<std::vector<Case>> ReadCases(const std::string& path);

// Seeded values for a problem's kLengths, from half to all of the axis.
std::vector<int64_t> DrawLengths(const Problem& problem);

// The bytes of any addend and of the tensors of the shape of x, each counted once.
int64_t MovedBytes(const Problem& problem);

}  // namespace normd::bench

#endif  // BENCH_KERNELS_CASES_H_
