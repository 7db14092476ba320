// A blocking client for normd. proto/normd/v1 documents the messages.

#ifndef NORMD_CLIENT_CLIENT_H_
#define NORMD_CLIENT_CLIENT_H_

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "normd/client/messages.h"
#include "normd/v1/service.pb.h"

namespace normd::client {

// The certificates and the key are PEM text, not paths.
struct Tls {
  bool enabled = false;
  std::string ca;  // Default: the system's.
  std::string certificate;
  std::string key;
  std::string server_name;  // Default: the address's host.
};

// How far a chunked call has come with its inputs, or with its outputs.
struct Progress {
  bool sending = true;
  int64_t done_bytes = 0;
  int64_t total_bytes = 0;
};

// Whether a call's tensors travel in chunks.
enum class Chunking : uint8_t { kBySize, kNever, kAlways };

struct Options {
  // This limits the time of each call, its retries included. Zero means no limit.
  std::chrono::milliseconds timeout = std::chrono::minutes(2);
  // While all servers are UNAVAILABLE, the client tries them again this many times, with a growing
  // pause.
  int retries = 5;
  Tls tls;
  std::string token;
  // A call whose request or reply could pass 4 MiB travels in chunks. From 8 MiB of inputs, those
  // take this many connections to one server. The most is 16. With 0, every call is one message.
  int connections = 4;
  // The client calls this after each chunk. It may do so on any thread, but never on two at once
  // for the same call.
  std::function<void(const Progress&)> on_progress;
  // The client calls this, on the call's thread, before each further try at a call.
  std::function<void()> on_retry;
  // If this is set, every call sends it as x-request-id, by which the server's log names the call.
  std::string request_id;
  // Behind a proxy or a dns: name, clients with the same affinity have their handles and sync
  // groups on the same replica.
  std::string affinity = "default";
  // gRPC's channel arguments that are integers. They replace normd's own.
  std::map<std::string, int> channel_options;
};

struct StreamCall {
  uint64_t id = 0;
  Request request;
  double timeout_seconds = 0;
};

// A stream carries many small calls on one RPC. One thread may send while another receives. Send
// can block once the server's max_stream_calls are unanswered, until results are received.
class Stream {
 public:
  Stream(Stream&&) noexcept;
  Stream& operator=(Stream&&) noexcept;
  // Cancels the calls that are unanswered.
  ~Stream();

  // Sends the calls in one message. It returns false if the stream has ended, and Receive then says
  // why.
  bool Send(absl::Span<const StreamCall> calls);
  void CloseSend();
  // Waits for one or more results. After CloseSend, an empty response means that all have come.
  absl::StatusOr<v1::CallStreamResponse> Receive();
  // Ends the stream, so that Send and Receive return. Any thread may call it.
  void Cancel();

 private:
  friend class Client;
  struct State;
  explicit Stream(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

// A client is thread-safe and cheap to copy. It connects to each server on first use, and opens
// more connections for the first large call. It takes responses of any size.
//
// Calls take the servers in turn. A call that makes or names a handle, a region or a sync group
// goes to the first server, and is not retried. Streams are not retried either.
class Client {
 public:
  // `address` is HOST:PORT or unix:PATH, or several with commas between. dns:///NAME:PORT stands
  // for all the addresses of NAME.
  explicit Client(const std::string& address, const Options& options = {});

  absl::StatusOr<v1::ForwardResponse> Forward(const v1::ForwardRequest& request) const;
  absl::StatusOr<v1::BackwardResponse> Backward(const v1::BackwardRequest& request) const;
  absl::StatusOr<v1::ComputeMomentsResponse> ComputeMoments(
      const v1::ComputeMomentsRequest& request) const;
  absl::StatusOr<v1::ComputeGradientSumsResponse> ComputeGradientSums(
      const v1::ComputeGradientSumsRequest& request) const;
  absl::StatusOr<v1::GetServerInfoResponse> GetServerInfo() const;

  // Makes a Forward or Backward call, and copies no tensor in either direction.
  absl::StatusOr<Reply> Call(const Request& request) const;
  absl::StatusOr<Reply> Call(const Request& request, Chunking chunking) const;
  // Options::timeout does not apply to the stream.
  Stream OpenStream() const;

  // Keeps a tensor on the server, and gives its description with the handle set. The payload is
  // `data`, which may have any size, and not the description's own.
  absl::StatusOr<v1::Tensor> Upload(const v1::Tensor& description, std::string_view data,
                                    const v1::Keep& keep = {}) const;
  // Copies the tensor's data to `to`, and gives its description. `bytes` must be the data's size.
  absl::StatusOr<v1::Tensor> Download(const std::string& handle, void* to, size_t bytes) const;
  absl::StatusOr<v1::Tensor> Download(const std::string& handle) const;
  absl::Status Delete(const std::string& handle) const;

  absl::StatusOr<v1::RegisterRegionResponse> RegisterRegion(
      const v1::RegisterRegionRequest& request) const;
  absl::Status UnregisterRegion(const std::string& name) const;

  class Connection;

 private:
  std::shared_ptr<const Connection> connection_;
};

// A dense float32 tensor.
v1::Tensor MakeTensor(absl::Span<const int64_t> shape, absl::Span<const float> values);

// A tensor's real values in row-major order, whatever its type and strides.
absl::StatusOr<std::vector<double>> ToValues(const v1::Tensor& tensor);

}  // namespace normd::client

#endif  // NORMD_CLIENT_CLIENT_H_
