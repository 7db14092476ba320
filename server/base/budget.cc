#include "server/base/budget.h"

#include <algorithm>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "normd/kernels/status.h"
#include "server/base/mutex.h"

namespace normd {
namespace {

constexpr absl::string_view kRetryMark = "normd/retry";
// About the time in which a full queue of large calls moves on.
constexpr auto kRetryAfter = std::chrono::milliseconds(100);

}  // namespace

size_t ShareOf(size_t limit, double share) {
  return std::min(limit,
                  std::max<size_t>(static_cast<size_t>(static_cast<double>(limit) * share), 1));
}

struct Charge::Account {
  Mutex mutex;
  size_t used ABSL_GUARDED_BY(mutex) = 0;
  // Charges point into this. The operator issues the identities, so they are few enough to keep.
  AmountByIdentity held ABSL_GUARDED_BY(mutex);
};

Charge& Charge::operator=(Charge&& other) noexcept {
  Charge taken(std::move(other));
  account_.swap(taken.account_);
  std::swap(held_, taken.held_);
  std::swap(amount_, taken.amount_);
  return *this;
}

Charge::~Charge() {
  if (!account_) return;
  const MutexLock lock(account_->mutex);
  account_->used -= amount_;
  *held_ -= amount_;
}

Budget::Budget(const char* flag, size_t limit, double share, Reclaim reclaim)
    : flag_(flag),
      limit_(limit),
      fraction_(share),
      share_(ShareOf(limit, share)),
      reclaim_(std::move(reclaim)),
      account_(std::make_shared<Charge::Account>()) {}

absl::Status Budget::CheckFits(size_t amount) const {
  if (amount <= share_) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      amount > limit_ ? absl::StrCat("the call needs ", amount, "; ", flag_, " is ", limit_)
                      : absl::StrCat("the call needs ", amount, " of ", flag_,
                                     "; --identity-share allows one identity ", share_));
}

absl::StatusOr<Charge> Budget::Take(const std::string& identity, size_t amount, size_t spare) {
  NORMD_RETURN_IF_ERROR(CheckFits(amount));
  absl::StatusOr<Charge> charge = TakeIfFree(identity, amount, spare);
  if (charge.ok() || !reclaim_) return charge;
  const bool reclaimed = reclaim_(PassesShare(identity, amount + spare) ? &identity : nullptr);
  return reclaimed ? TakeIfFree(identity, amount, spare) : std::move(charge);
}

absl::StatusOr<Charge> Budget::TakeIfFree(const std::string& identity, size_t amount,
                                          size_t spare) {
  const MutexLock lock(account_->mutex);
  const size_t used = account_->used;
  // While the holders' shares all fit, each is a promise, and has its own room for small calls.
  const auto shares_fit = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(account_->mutex) {
    const size_t others = std::ranges::count_if(
        account_->held, [&](const auto& one) { return one.second > 0 && one.first != identity; });
    return fraction_ < 1 && (others + 1) * share_ <= limit_;
  };
  if (used > 0 && used + amount + spare > limit_ && !shares_fit()) {
    return Busy(
        absl::StrCat(flag_, " is ", limit_, ", of which ", used, " is in use",
                     spare > 0 ? absl::StrCat(" and ", spare, " is kept for small calls") : "",
                     "; the call needs ", amount, " more"));
  }
  size_t& held = account_->held[identity];
  // An identity's large calls leave room for its small ones too.
  if (held > 0 && held + amount + ShareOf(spare, fraction_) > share_) {
    return Busy(absl::StrCat("--identity-share allows one identity ", share_, " of ", flag_,
                             ", and this one holds ", held, "; the call needs ", amount, " more"));
  }
  account_->used += amount;
  held += amount;
  Charge charge;
  charge.account_ = account_;
  charge.held_ = &held;
  charge.amount_ = amount;
  return charge;
}

size_t Budget::used() const {
  const MutexLock lock(account_->mutex);
  return account_->used;
}

size_t Budget::HeldBy(const std::string& identity) const {
  const MutexLock lock(account_->mutex);
  const auto found = account_->held.find(identity);
  return found == account_->held.end() ? 0 : found->second;
}

bool Budget::PassesShare(const std::string& identity, size_t amount) const {
  const size_t held = HeldBy(identity);
  return fraction_ < 1 && held > 0 && held + amount > share_;
}

void Budget::AddHolders(AmountByIdentity& amounts) const {
  const MutexLock lock(account_->mutex);
  for (const auto& [identity, held] : account_->held) amounts[identity] += held;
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
