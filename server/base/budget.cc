#include "server/base/budget.h"

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"

namespace normd {
namespace {

constexpr absl::string_view kRetryMark = "normd/retry";
// About the time in which a full queue of large calls moves on.
constexpr auto kRetryAfter = std::chrono::milliseconds(100);

}  // namespace

absl::StatusOr<Charge> Budget::Take(size_t amount, size_t spare) {
  if (amount > limit_) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the call needs ", amount, "; ", flag_, " is ", limit_));
  }
  size_t before = *used_;
  do {
    if (before > 0 && before + amount + spare > limit_) {
      return Busy(absl::StrCat(
          "the call needs ", amount, ", and ", before, " of ", flag_, ", ", limit_, ", is in use",
          spare > 0 ? absl::StrCat(", with ", spare, " kept for small calls") : ""));
    }
  } while (!used_->compare_exchange_weak(before, before + amount));
  Charge charge;
  charge.used_ = used_;
  charge.amount_ = amount;
  return charge;
}

absl::Status Busy(absl::string_view cause) {
  absl::Status status = absl::ResourceExhaustedError(
      absl::StrCat(cause, "; try again in ", kRetryAfter.count(), " ms"));
  status.SetPayload(kRetryMark, absl::Cord());
  return status;
}

std::optional<Duration> RetryAfter(const absl::Status& status) {
  if (!status.GetPayload(kRetryMark).has_value()) return std::nullopt;
  return kRetryAfter;
}

}  // namespace normd
