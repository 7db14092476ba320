#include "client/cpp/connection.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/impl/client_unary_call.h>
#include <grpcpp/impl/rpc_method.h>
#include <grpcpp/security/credentials.h>

#include <limits>
#include <random>
#include <regex>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "client/cpp/affinity.h"
#include "normd/kernels/status.h"
#include "wire/transport.h"

namespace normd::client {
namespace {

using grpc::internal::RpcMethod;
using std::chrono::milliseconds;

constexpr std::chrono::seconds kLookupInterval(5);

absl::Status Blame(const std::string& address, const absl::Status& status) {
  if (!absl::IsUnavailable(status)) return status;
  return absl::UnavailableError(absl::StrCat(address, " is unavailable: ", status.message()));
}

// Drives the channel as it waits. With no call under way, gRPC would look at a
// socket that is connecting only every few seconds.
void Pause(grpc::Channel& channel, std::chrono::system_clock::time_point until) {
  while (channel.WaitForStateChange(channel.GetState(true), until)) {
  }
}

}  // namespace

absl::Status CheckFitsMessage(size_t bytes) {
  if (bytes <= std::numeric_limits<int32_t>::max()) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      "the request takes ", bytes, " bytes; one message holds under 2 GiB, and chunks are off"));
}

Client::Connection::Connection(const std::string& address, const Options& options)
    : options_(options) {
  // gRPC would abort the process at most of these.
  if (!std::all_of(options.token.begin(), options.token.end(), absl::ascii_isgraph))
    unusable_ = Invalid("the token has a space or a byte that is not ASCII");
  for (const std::string& name : {options.request_id, options.affinity}) {
    if (name.size() > 128 || !std::ranges::all_of(name, absl::ascii_isgraph))
      unusable_ = Invalid(
          "a request id or an affinity must be at most 128 ASCII characters, with no space");
  }
  if (options.tls.certificate.empty() != options.tls.key.empty())
    unusable_ = Invalid("TLS has a certificate or a key alone; expected both or neither");
  if (options.connections < 0 || options.connections > 16)
    unusable_ = Invalid("connections is ", options.connections, "; expected 0 to 16");
  // gRPC's own ipv4: and ipv6: lists have commas too.
  const std::vector<std::string> addresses =
      absl::StrSplit(address, address.starts_with("ipv") ? '\n' : ',');
  for (const std::string& one : addresses) {
    Server& server = servers_.emplace_back();
    server.address = one;
    server.spread = one.starts_with("dns:");
    server.channel = MakeChannel(server);
  }
  turn_ = std::random_device()();
}

std::shared_ptr<grpc::Channel> Client::Connection::MakeChannel(const Server& server) const {
  const std::string address = unusable_.ok() ? server.address : "unix:";
  const Tls tls = unusable_.ok() ? options_.tls : Tls();
  std::map<std::string, int> integers = options_.channel_options;
  for (const auto& argument : wire::TransportArguments()) integers.insert(argument);
  integers.insert({
      {GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, -1},
      // Otherwise all clients of one address would share a socket.
      {GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1},
      // By default a server that was away could stay unused for two minutes.
      {GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100},
      {GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000},
      {GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000},
      // Only pings and a limit on connecting show that a server has frozen.
      {GRPC_ARG_KEEPALIVE_TIME_MS, 5000},
      {GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 8000},
      {"grpc.http2.ping_timeout_ms", 8000},
      {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0},
      {GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 5000},
      // A replica that holds state must not be passed over because it is slow to connect.
      {"grpc.happy_eyeballs_connection_attempt_delay_ms", 2000},
  });
  // A proxy would take a loopback address to mean its own machine.
  static const std::regex loopback(
      R"((dns:(///)?|ipv[46]:)?(localhost|127(\.\d+){3}|\[::1\])(:\d+)?)");
  // std::regex recurses for each character.
  if (!server.name.empty() || (address.size() < 64 && std::regex_match(address, loopback)))
    integers.emplace(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  grpc::ChannelArguments arguments;
  for (const auto& [name, value] : integers) arguments.SetInt(name, value);
  if (server.spread) arguments.SetLoadBalancingPolicyName("round_robin");
  const std::string& name = tls.server_name.empty() ? server.name : tls.server_name;
  if (!name.empty()) arguments.SetSslTargetNameOverride(name);
  return grpc::CreateCustomChannel(address,
                                   tls.enabled
                                       ? grpc::SslCredentials({tls.ca, tls.key, tls.certificate})
                                       : grpc::InsecureChannelCredentials(),
                                   arguments);
}

// It stays the same while the name lists it, so that a new replica takes no handles.
const Client::Connection::Server& Client::Connection::Home() const {
  const Server& first = servers_[0];
  if (!first.spread) return first;
  const std::scoped_lock lock(home_mutex_);
  if (std::chrono::steady_clock::now() < next_lookup_) return homes_.back();
  const std::optional<Ranking> ranking = RankAddresses(first.address, options_.affinity);
  next_lookup_ = std::chrono::steady_clock::now() + kLookupInterval;
  if (ranking ? std::ranges::count(ranking->addresses, home_address_) == 0 : homes_.empty()) {
    Server& home = homes_.emplace_back();
    home.address = ranking ? ranking->Target() : first.address;
    if (ranking) {
      home.name = ranking->host;
      home_address_ = ranking->addresses[0];
    }
    home.channel = MakeChannel(home);
  }
  return homes_.back();
}

Client::Connection::Deadline Client::Connection::NewDeadline() const {
  return options_.timeout.count() > 0 ? std::chrono::system_clock::now() + options_.timeout
                                      : Deadline::max();
}

void Client::Connection::Prepare(grpc::ClientContext& context, const Attempt& attempt) const {
  context.set_deadline(attempt.deadline);
  if (!unusable_.ok()) return context.TryCancel();
  if (!options_.token.empty()) context.AddMetadata("authorization", "Bearer " + options_.token);
  if (!options_.request_id.empty()) context.AddMetadata("x-request-id", options_.request_id);
  if (!attempt.affinity.empty()) context.AddMetadata("normd-affinity", attempt.affinity);
}

absl::StatusOr<grpc::ByteBuffer> Client::Connection::Unary(const Attempt& attempt, const char* path,
                                                           const grpc::ByteBuffer& request) const {
  NORMD_RETURN_IF_ERROR(CheckFitsMessage(request.Length()));
  grpc::ClientContext context;
  Prepare(context, attempt);
  grpc::ByteBuffer response;
  NORMD_RETURN_IF_ERROR(FromGrpc(grpc::internal::BlockingUnaryCall(
      attempt.server.channel.get(), RpcMethod(path, RpcMethod::NORMAL_RPC), &context, request,
      &response)));
  return response;
}

absl::StatusOr<grpc::ByteBuffer> Client::Connection::Call(const char* path,
                                                          const grpc::ByteBuffer& request,
                                                          bool stateful) const {
  grpc::ByteBuffer response;
  NORMD_RETURN_IF_ERROR(Retry(stateful, [&](const Attempt& attempt) {
    NORMD_ASSIGN_OR_RETURN(response, Unary(attempt, path, request));
    return absl::OkStatus();
  }));
  return response;
}

bool Client::Connection::IsDown(const Server& server) const {
  if (!server.failed || servers_.size() == 1) return false;
  const std::scoped_lock lock(server.probe_mutex);
  if (server.probe) {
    if (server.probe->answered.wait_for(milliseconds(0)) != std::future_status::ready) return true;
    if (server.probe->answered.get()) server.failed = false;
    server.probe.reset();
  }
  if (!server.failed) return false;
  server.probe = std::make_unique<Probe>();
  grpc::ClientContext& context = server.probe->context;
  Prepare(context, {server, Deadline::max()});
  context.set_wait_for_ready(true);
  server.probe->answered = std::async(std::launch::async, [&server, &context] {
    const RpcMethod method("/normd.v1.NormService/GetServerInfo", RpcMethod::NORMAL_RPC);
    const grpc::Slice nothing;
    grpc::ByteBuffer response;
    const grpc::Status status = grpc::internal::BlockingUnaryCall(
        server.channel.get(), method, &context, grpc::ByteBuffer(&nothing, 1), &response);
    return status.error_code() != grpc::UNAVAILABLE;
  });
  return true;
}

std::vector<const Client::Connection::Server*> Client::Connection::OrderServers() const {
  std::vector<const Server*> up;
  std::vector<const Server*> down;
  for (const Server& server : servers_) (IsDown(server) ? down : up).push_back(&server);
  if (up.empty()) up.swap(down);
  std::ranges::rotate(up, up.begin() + static_cast<int>(turn_++ % up.size()));
  up.insert(up.end(), down.begin(), down.end());
  return up;
}

absl::Status Client::Connection::Retry(bool stateful,
                                       absl::FunctionRef<absl::Status(const Attempt&)> call) const {
  NORMD_RETURN_IF_ERROR(unusable_);
  const Deadline deadline = NewDeadline();
  const std::vector<const Server*> servers = stateful ? std::vector{&Home()} : OrderServers();
  for (size_t attempt = 1;; ++attempt) {
    if (attempt > 1 && options_.on_retry) options_.on_retry();
    const Server& server = *servers[(attempt - 1) % servers.size()];
    absl::Status status =
        Blame(server.address, call({server, deadline, stateful ? options_.affinity : ""}));
    // gRPC says CANCELLED of a call that meets a server as it stops, and the server says so of a
    // chunked call that has lost a connection.
    const bool may_retry = absl::IsUnavailable(status) || absl::IsCancelled(status);
    // A short deadline passes before the pings can show that a server has frozen.
    if (may_retry || absl::IsDeadlineExceeded(status)) server.failed = true;
    if (stateful || !may_retry) return status;
    if (attempt % servers_.size() != 0) continue;
    const auto round = static_cast<int>(attempt / servers_.size());
    // Up to half as long again, so that callers do not all come back at once.
    const int pause = 25 << std::min(round, 6);
    const Deadline until = std::chrono::system_clock::now() +
                           milliseconds(pause + std::random_device()() % (pause / 2));
    if (round > options_.retries || until >= deadline) return status;
    Pause(*server.channel, until);
  }
}

std::unique_ptr<Client::Connection::RawStream> Client::Connection::Open(
    const Attempt& attempt, int connection, const char* path, grpc::ClientContext& context) const {
  const Server& server = attempt.server;
  if (connection > 0) {
    std::call_once(server.made_more, [&] {
      for (int i = 1; i < options_.connections; ++i) server.more.push_back(MakeChannel(server));
    });
  }
  Prepare(context, attempt);
  return std::unique_ptr<RawStream>(
      grpc::internal::ClientReaderWriterFactory<grpc::ByteBuffer, grpc::ByteBuffer>::Create(
          (connection > 0 ? server.more[connection - 1] : server.channel).get(),
          RpcMethod(path, RpcMethod::BIDI_STREAMING), &context));
}

std::unique_ptr<Client::Connection::RawStream> Client::Connection::Open(
    const char* path, grpc::ClientContext& context, bool timed) const {
  return Open({Home(), timed ? NewDeadline() : Deadline::max(), options_.affinity}, 0, path,
              context);
}

absl::Status Client::Connection::Finish(RawStream& stream) const {
  const absl::Status status = Blame(servers_[0].address, FromGrpc(stream.Finish()));
  return unusable_.ok() ? status : unusable_;
}

}  // namespace normd::client
