// Error plumbing that Abseil's open-source release leaves out.

#ifndef NORMD_KERNELS_STATUS_H_
#define NORMD_KERNELS_STATUS_H_

#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

#define NORMD_RETURN_IF_ERROR(expression) \
  if (absl::Status normd_status = (expression); !normd_status.ok()) return normd_status

#define NORMD_JOIN_NOW(a, b) a##b
#define NORMD_JOIN(a, b) NORMD_JOIN_NOW(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define NORMD_ASSIGN_OR_RETURN(target, expression)        \
  auto NORMD_JOIN(normd_result, __LINE__) = (expression); \
  if (!NORMD_JOIN(normd_result, __LINE__).ok())           \
    return NORMD_JOIN(normd_result, __LINE__).status();   \
  target = *std::move(NORMD_JOIN(normd_result, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

namespace normd {

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

}  // namespace normd

#endif  // NORMD_KERNELS_STATUS_H_
