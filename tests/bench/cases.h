// The layers that the benchmarks run.

#ifndef TESTS_BENCH_CASES_H_
#define TESTS_BENCH_CASES_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "normd/kernels/problem.h"

namespace normd::bench {

struct Case {
  std::string name;
  Descriptor norm;
  DType dtype;
  Dims shape;  // N, C, spatial, whatever the layout.

  // `variant` is forward, backward, inference, or int8 (forward, in and out).
  // All have a scale and, except RMS, a bias; batch norm has running statistics.
  absl::StatusOr<ProblemSpec> Spec(const std::string& variant) const;
  // As a row of a case list.
  std::string ToCsv() const;
};

// Columns: name, kind, dtype, layout, shape, groups, activation.
absl::StatusOr<std::vector<Case>> ReadCases(const std::string& path);

// Dense layers of 1 to 256 MiB. Half of the channel counts are arbitrary
// numbers, and so are all spatial extents.
// With `usual`, every extent is instead one that models often have.
std::vector<Case> RandomCases(int count, uint64_t seed, bool usual = false);

}  // namespace normd::bench

#endif  // TESTS_BENCH_CASES_H_
