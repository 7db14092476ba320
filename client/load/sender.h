#ifndef CLIENT_LOAD_SENDER_H_
#define CLIENT_LOAD_SENDER_H_

#include <memory>
#include <optional>
#include <vector>

#include "client/load/region.h"
#include "client/load/verifier.h"

namespace normd::load {

// One set of an item's data, which callers share.
struct Prepared {
  const Item* item = nullptr;
  std::shared_ptr<const Message> message;
  std::optional<client::Request> inline_request;
  std::unique_ptr<Verifier> verifier;  // Null unless replies are checked.
  int64_t x_bytes = 0;

  // Each `variant` has other values, so that replies that are mixed up get caught.
  static absl::StatusOr<Prepared> Create(const Item& item, int variant, bool verify);
};

// How a call ended.
struct Outcome {
  absl::Status status;
  v1::Timing timing;
  bool wrong = false;
};

// One caller's way to send one item. Tensors of the size of x take the item's
// transport, and the rest go inline.
class Sender {
 public:
  static absl::StatusOr<std::unique_ptr<Sender>> Create(const client::Client& client,
                                                        const Prepared& prepared,
                                                        const std::string& shared_memory_prefix);
  ~Sender();

  const Prepared& prepared() const { return prepared_; }
  const client::Request& request() const { return *request_; }
  absl::StatusOr<client::Reply> Call() const {
    const bool chunked = prepared_.item->transport == Transport::kChunked;
    return client_.Call(*request_, chunked ? client::Chunking::kAlways : client::Chunking::kNever);
  }
  // The part of a call that comes after its latency: checking, and tidying up.
  Outcome Judge(const absl::StatusOr<client::Reply>& reply);
  Outcome Judge(const v1::StreamResult& result);

 private:
  Sender(client::Client client, const Prepared& prepared)
      : client_(std::move(client)), prepared_(prepared) {}

  template <typename Request>
  absl::Status Attach(Request message, const std::string& prefix);
  // `description` is the output of the size of x, which may be elsewhere.
  absl::Status Finish(const v1::Tensor* description, Outputs outputs, Outcome& outcome);

  const client::Client client_;
  const Prepared& prepared_;
  std::optional<client::Request> request_;
  std::unique_ptr<Region> region_;
  std::vector<std::string> handles_;
  size_t out_bytes_ = 0;
};

}  // namespace normd::load

#endif  // CLIENT_LOAD_SENDER_H_
