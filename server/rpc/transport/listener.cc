#include "server/rpc/transport/listener.h"

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_posix.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace normd::rpc {

using std::chrono::milliseconds;

Listener::~Listener() {
  if (server_) Shutdown(milliseconds(200));
  thread_ = {};
  if (poller_) poller_->Stop();
}

absl::Status Listener::Start(const std::string& address, grpc::ServerBuilder& builder,
                             std::shared_ptr<grpc::ServerCredentials> credentials,
                             const Poller::Options& polling) {
  // As in any gRPC server, either wildcard takes both families.
  const bool wildcard = address.starts_with("0.0.0.0:");
  absl::StatusOr<Listening> listening =
      Listen(wildcard ? "[::]" + address.substr(address.find(':')) : address);
  if (!listening.ok())
    return absl::UnavailableError(
        absl::StrCat("cannot listen on ", address, ": ", listening.status().message()));
  listening_ = *std::move(listening);
  if (wildcard) absl::StrReplaceAll({{"[::]", "0.0.0.0"}}, &listening_.address);

  encrypted_ = credentials != nullptr;
  acceptor_ = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
      encrypted_ ? std::move(credentials) : grpc::InsecureServerCredentials());
  // A frozen caller's socket holds on to a reply even once it is cancelled.
  keepalive_ms_ =
      static_cast<int>(std::max<int64_t>(options_.limits.reply_timeout / milliseconds(1), 20'000));
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, keepalive_ms_);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, keepalive_ms_);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // By default gRPC closes a quiet connection that pings more often than every five minutes.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 500);
  // gRPC buffers and inflates a message before it checks the size.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.RegisterAsyncGenericService(router_.generic());
  poller_ = std::make_unique<Poller>(builder.AddCompletionQueue(), polling);
  server_ = builder.BuildAndStart();
  if (server_ == nullptr) return absl::UnavailableError("gRPC cannot serve on " + address);
  router_.Accept(*poller_, connections_);
  poller_->Start();
  thread_ = std::jthread([this](const std::stop_token& stop) { Run(stop); });
  return absl::OkStatus();
}

void Listener::Shutdown(Duration patience) {
  if (listening_.sockets.empty()) return;
  thread_ = {};
  accepted_.clear();
  listening_.sockets.clear();
  if (!listening_.path.empty()) unlink(listening_.path.c_str());
  // The open calls still have their limits.
  thread_ = std::jthread([this](const std::stop_token& stop) { Run(stop); });
  server_->Shutdown(std::chrono::system_clock::now() + patience);
}

const char* Listener::FindStall(int checks) {
  if (heartbeat_.Check() >= checks) return "the thread that accepts connections";
  return poller_->CheckHeartbeat() >= checks ? "every network thread" : nullptr;
}

void Listener::Run(const std::stop_token& stop) {
  std::vector<pollfd> sockets;
  sockets.reserve(listening_.sockets.size());
  for (const FileHandle& socket : listening_.sockets) sockets.push_back({socket.get(), POLLIN});
  for (Time next_tick; !stop.stop_requested();) {
    if (Now() >= next_tick) {
      connections_.Tick();
      next_tick = Now() + Connections::kTick;
    }
    for (; !accepted_.empty() && accepted_.front().due <= Now(); accepted_.pop_front())
      HandToGrpc(std::move(accepted_.front().socket), accepted_.front().listener);
    const Time next = accepted_.empty() ? next_tick : std::min(next_tick, accepted_.front().due);
    const auto wait = std::chrono::ceil<milliseconds>(std::max(next - Now(), Duration::zero()));
    bool well = poll(sockets.data(), sockets.size(), static_cast<int>(wait.count())) >= 0;
    for (const pollfd& socket : sockets) well &= socket.revents == 0 || AcceptFrom(socket.fd);
    if (well) {
      heartbeat_.Beat();
    } else {
      connections_.CloseOldestAnonymous();
      std::this_thread::sleep_for(milliseconds(2));
    }
  }
}

bool Listener::AcceptFrom(int socket) {
  FileHandle connection(accept4(socket, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (connection.get() < 0)
    return errno != EMFILE && errno != ENFILE && errno != ENOBUFS && errno != ENOMEM;
  // During a flood, a peer gets time to show whether it sends calls before the server has spoken.
  const Time due = Now() + milliseconds(connections_.is_flooded() ? 2 : 0);
  accepted_.push_back({std::move(connection), socket, due});
  return true;
}

void Listener::HandToGrpc(FileHandle connection, int listener) {
  if (!connections_.Add(connection.get())) return;
  // Only in this way, which has no TLS, does gRPC 1.51 name the peers of a Unix socket apart.
  if (!listening_.path.empty() && !encrypted_) {
    grpc::AddInsecureChannelFromFd(server_.get(), connection.Release());
    return;
  }
  const int yes = 1;
  setsockopt(connection.get(), IPPROTO_TCP, TCP_NODELAY, &yes, sizeof(yes));
  // A ping cannot get out through a socket that is full.
  setsockopt(connection.get(), IPPROTO_TCP, TCP_USER_TIMEOUT, &keepalive_ms_,
             sizeof(keepalive_ms_));
  grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters parameters;
  parameters.listener_fd = listener;
  parameters.fd = connection.Release();
  acceptor_->HandleNewConnection(&parameters);
}

}  // namespace normd::rpc
