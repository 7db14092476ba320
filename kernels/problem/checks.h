#ifndef KERNELS_PROBLEM_CHECKS_H_
#define KERNELS_PROBLEM_CHECKS_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "normd/kernels/problem.h"

namespace normd::internal {

// Checks everything that does not compare one shape with another: the range of
// each field, and which fields go together. Returns one bit for each operand
// that the call reads or writes.
absl::StatusOr<uint32_t> CheckFields(const ProblemSpec& spec);

absl::Status CheckWorkspace(const void* workspace, size_t bytes);

}  // namespace normd::internal

#endif  // KERNELS_PROBLEM_CHECKS_H_
