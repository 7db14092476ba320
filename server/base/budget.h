// Limits that calls draw on, and the errors that name them.

#ifndef SERVER_BASE_BUDGET_H_
#define SERVER_BASE_BUDGET_H_

#include <atomic>
#include <memory>
#include <optional>
#include <tuple>

#include "absl/status/statusor.h"
#include "server/base/clock.h"

namespace normd {

// A share of a budget, which goes back when this is dropped. It may outlive the budget.
class Charge {
 public:
  Charge() = default;
  Charge(Charge&& other) noexcept = default;
  Charge& operator=(Charge&& other) noexcept {
    Charge taken(std::move(other));
    used_.swap(taken.used_);
    std::swap(amount_, taken.amount_);
    return *this;
  }
  ~Charge() {
    if (used_) *used_ -= amount_;
  }

 private:
  friend class Budget;

  std::shared_ptr<std::atomic<size_t>> used_;
  size_t amount_ = 0;
};

// Thread-safe.
class Budget {
 public:
  Budget(const char* flag, size_t limit) : flag_(flag), limit_(limit) {}

  // Fails with kResourceExhausted, naming the flag, unless `amount` fits. Beside
  // other charges, it must also leave `spare` free.
  absl::StatusOr<Charge> Take(size_t amount, size_t spare = 0);

  size_t used() const { return *used_; }
  size_t limit() const { return limit_; }

 private:
  const char* const flag_;
  const size_t limit_;
  const std::shared_ptr<std::atomic<size_t>> used_ = std::make_shared<std::atomic<size_t>>(0);
};

// A kResourceExhausted that waiting would help.
absl::Status Busy(absl::string_view cause);
// How long to wait, if the status came from Busy.
std::optional<Duration> RetryAfter(const absl::Status& status);

// One owner for several things.
template <typename... Parts>
std::shared_ptr<void> Together(Parts... parts) {
  return std::make_shared<std::tuple<Parts...>>(std::move(parts)...);
}

}  // namespace normd

#endif  // SERVER_BASE_BUDGET_H_
