// The way from a request to the engine and back, which all fronts share.

#ifndef SERVER_RPC_SUBMIT_H_
#define SERVER_RPC_SUBMIT_H_

#include <functional>

#include "absl/functional/function_ref.h"
#include "server/rpc/call.h"
#include "server/rpc/translate.h"

namespace normd::rpc {

struct Encoded {
  grpc::ByteBuffer message;
  // Hold it until the caller has taken the message.
  std::shared_ptr<const void> lease;
  // Their data is valid under the lease.
  std::vector<engine::Output> outputs;
};

// Hands one call's requests to the engine. Thread-safe.
class Submitter {
 public:
  // Called once, on any thread, perhaps before Submit returns.
  using Deliver = std::function<void(std::optional<Kind>, absl::StatusOr<Encoded>)>;

  explicit Submitter(engine::Engine& engine) : engine_(engine) {}

  // `started` is when the request began to arrive.
  void Submit(const std::shared_ptr<const Call>& call, Metrics::Method& method, Time started,
              Time deadline, absl::FunctionRef<absl::Status(Decoded&)> decode, Deliver deliver);
  // This holds for later requests too.
  void Cancel();

 private:
  engine::Engine& engine_;
  Mutex mutex_;
  bool cancelled_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<engine::Engine::Ticket> tickets_ ABSL_GUARDED_BY(mutex_);
};

// Turns a failed allocation into this call's error alone.
template <typename Work>
auto Contained(Work work) -> decltype(work()) {
  try {
    return work();
  } catch (const std::bad_alloc&) {
    return Busy("the server is out of memory");
  }
}

}  // namespace normd::rpc

#endif  // SERVER_RPC_SUBMIT_H_
