#ifndef CLIENT_CPP_CONNECTION_H_
#define CLIENT_CPP_CONNECTION_H_

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/sync_stream.h>

#include <atomic>
#include <deque>
#include <future>
#include <mutex>

#include "absl/functional/function_ref.h"
#include "normd/client/client.h"
#include "wire/codec.h"
#include "wire/convert.h"

namespace normd::client {

struct Request::Encoding {
  const google::protobuf::Descriptor* type;
  bool stateful;
  std::vector<grpc::Slice> slices;
  // The same call in the parts that chunks need: the message without data, and the data by name.
  std::shared_ptr<const google::protobuf::Message> head;
  std::map<std::string, grpc::Slice> data;
  wire::FieldNames to_apply;

  bool backward() const { return type == v1::BackwardRequest::descriptor(); }
  grpc::ByteBuffer Buffer() const { return {slices.data(), slices.size()}; }
};

struct Reply::Parsed {
  std::unique_ptr<google::protobuf::Message> message;
  const v1::Timing* timing = nullptr;
  wire::Payloads payloads;
};

// Whether only the server that holds some state can answer the request.
bool IsStateful(const google::protobuf::Message& request);

absl::Status CheckFitsMessage(size_t bytes);

// The channels, and which of them a call takes.
class Client::Connection {
 public:
  using RawStream = grpc::ClientReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;

  using Deadline = std::chrono::system_clock::time_point;

  // A call that waits in the background for a server to answer.
  struct Probe {
    ~Probe() { context.TryCancel(); }

    grpc::ClientContext context;
    std::future<bool> answered;
  };

  struct Server {
    std::string address;
    // The name that its certificate must have, if the address does not give it.
    std::string name;
    bool spread = false;
    std::shared_ptr<grpc::Channel> channel;
    // A call has failed or missed its deadline, and the server has not answered since.
    mutable std::atomic<bool> failed = false;
    mutable std::mutex probe_mutex;
    mutable std::unique_ptr<Probe> probe;
    // These are for the other streams of chunked calls.
    mutable std::once_flag made_more;
    mutable std::vector<std::shared_ptr<grpc::Channel>> more;
  };

  // One try at a call.
  struct Attempt {
    const Server& server;
    Deadline deadline;
    // Calls with the same one must reach the same replica. Empty lets a proxy choose.
    std::string affinity;
  };

  Connection(const std::string& address, const Options& options);

  const Options& options() const { return options_; }

  // Tries the servers in turn, for as long as the failure is one that another try might not meet.
  absl::Status Retry(bool stateful, absl::FunctionRef<absl::Status(const Attempt&)> call) const;
  absl::StatusOr<grpc::ByteBuffer> Unary(const Attempt& attempt, const char* path,
                                         const grpc::ByteBuffer& request) const;
  // Both of those together.
  absl::StatusOr<grpc::ByteBuffer> Call(const char* path, const grpc::ByteBuffer& request,
                                        bool stateful) const;

  // On the server's connection with that number, from 0.
  std::unique_ptr<RawStream> Open(const Attempt& attempt, int connection, const char* path,
                                  grpc::ClientContext& context) const;
  // To the first server.
  std::unique_ptr<RawStream> Open(const char* path, grpc::ClientContext& context, bool timed) const;
  absl::Status Finish(RawStream& stream) const;

 private:
  Deadline NewDeadline() const;
  std::shared_ptr<grpc::Channel> MakeChannel(const Server& server) const;
  // The first server, at the one of its addresses that holds this client's state.
  const Server& Home() const;
  bool IsDown(const Server& server) const;
  // Those that are up come first, in turn.
  std::vector<const Server*> OrderServers() const;
  void Prepare(grpc::ClientContext& context, const Attempt& attempt) const;

  const Options options_;
  absl::Status unusable_;
  std::deque<Server> servers_;
  mutable std::mutex home_mutex_;
  // The last is the present one. Calls may still be using the others.
  mutable std::deque<Server> homes_;
  mutable std::string home_address_;
  mutable std::chrono::steady_clock::time_point next_lookup_;
  mutable std::atomic<size_t> turn_ = 0;
};

inline absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

}  // namespace normd::client

#endif  // CLIENT_CPP_CONNECTION_H_
