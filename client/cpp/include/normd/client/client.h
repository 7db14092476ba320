// A blocking client for normd. proto/normd/v1 documents the messages.

#ifndef NORMD_CLIENT_CLIENT_H_
#define NORMD_CLIENT_CLIENT_H_

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "normd/v1/service.pb.h"

namespace normd::client {

struct Options {
  // For each call; zero means none.
  std::chrono::milliseconds timeout = std::chrono::minutes(2);
};

// One connection. Thread-safe and cheap to copy. It connects on first use, and
// takes responses of any size.
class Client {
 public:
  // HOST:PORT or unix:PATH.
  explicit Client(const std::string& address, const Options& options = {});

  absl::StatusOr<v1::ForwardResponse> Forward(const v1::ForwardRequest& request) const;
  absl::StatusOr<v1::BackwardResponse> Backward(const v1::BackwardRequest& request) const;
  absl::StatusOr<v1::ComputeMomentsResponse> ComputeMoments(
      const v1::ComputeMomentsRequest& request) const;
  absl::StatusOr<v1::ComputeGradientSumsResponse> ComputeGradientSums(
      const v1::ComputeGradientSumsRequest& request) const;
  absl::StatusOr<v1::GetServerInfoResponse> GetServerInfo() const;

 private:
  struct Connection;
  std::shared_ptr<const Connection> connection_;
};

// A dense float32 tensor.
v1::Tensor MakeTensor(absl::Span<const int64_t> shape, absl::Span<const float> values);

// A tensor's real values in row-major order, whatever its type and strides.
absl::StatusOr<std::vector<double>> ToValues(const v1::Tensor& tensor);

}  // namespace normd::client

#endif  // NORMD_CLIENT_CLIENT_H_
