// Limits that calls draw on, and the errors that name them.

#ifndef SERVER_BASE_BUDGET_H_
#define SERVER_BASE_BUDGET_H_

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>

#include "absl/status/statusor.h"
#include "server/base/clock.h"

namespace normd {

// The most of `limit` that one identity may hold under --identity-share.
size_t ShareOf(size_t limit, double share);

using AmountByIdentity = std::map<std::string, size_t>;

// A part of a budget, which goes back when this is dropped. It may outlive the budget.
class Charge {
 public:
  Charge() = default;
  Charge(Charge&& other) noexcept = default;
  Charge& operator=(Charge&& other) noexcept;
  ~Charge();

 private:
  friend class Budget;
  struct Account;

  std::shared_ptr<Account> account_;
  size_t* held_ = nullptr;
  size_t amount_ = 0;
};

// A limit that all identities draw on, and of which each may hold a share. Thread-safe.
class Budget {
 public:
  // Ends the paused calls that hold some of the budget, and says whether there were any. It is
  // given the identity whose calls may be ended, or null for anyone's.
  using Reclaim = std::function<bool(const std::string*)>;

  Budget(const char* flag, size_t limit, double share, Reclaim reclaim = {});

  // Fails with kResourceExhausted, naming the flag, unless `amount` fits. Beside
  // other charges, it must also leave `spare` free.
  absl::StatusOr<Charge> Take(const std::string& identity, size_t amount, size_t spare = 0);
  // Whether one identity could take `amount` if nothing else were held.
  absl::Status CheckFits(size_t amount) const;

  size_t used() const;
  size_t HeldBy(const std::string& identity) const;
  // Whether it is the identity's share that would refuse `amount`, whatever the others hold.
  bool PassesShare(const std::string& identity, size_t amount) const;
  size_t limit() const { return limit_; }
  // Adds what each identity holds to `amounts`.
  void AddHolders(AmountByIdentity& amounts) const;

 private:
  absl::StatusOr<Charge> TakeIfFree(const std::string& identity, size_t amount, size_t spare);

  const char* const flag_;
  const size_t limit_;
  const double fraction_;
  const size_t share_;
  const Reclaim reclaim_;
  const std::shared_ptr<Charge::Account> account_;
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
