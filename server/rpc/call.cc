#include "server/rpc/call.h"

#include <grpc/grpc.h>
#include <grpcpp/security/auth_context.h>

#include <random>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "normd/kernels/status.h"

namespace normd::rpc {
namespace {

constexpr const char* kRequestId = "x-request-id";

Time DeadlineOf(const grpc::ServerContext& context) {
  const auto left = context.deadline() - std::chrono::system_clock::now();
  return left > std::chrono::hours(24 * 365) ? Time::max() : Now() + left;
}

std::string_view Header(const grpc::ServerContext& context, const char* name) {
  const auto found = context.client_metadata().find(name);
  if (found == context.client_metadata().end()) return {};
  return {found->second.data(), found->second.size()};
}

// A caller's id goes back out in a trailer, where gRPC aborts on a bad byte.
bool IsPlain(std::string_view id) {
  return id.size() <= 128 && std::all_of(id.begin(), id.end(), absl::ascii_isgraph);
}

}  // namespace

grpc::Status ToGrpc(const absl::Status& status) {
  // Clients refuse trailers past 8 KiB, and would lose the code with the text.
  return {static_cast<grpc::StatusCode>(status.code()),
          std::string(status.message().substr(0, 2000))};
}

void Call::OnStart() {
  deadline_ = DeadlineOf(context());
  peer_ = context().peer();
  if (const std::string_view id = Header(context(), kRequestId); IsPlain(id)) given_id_ = id;
  const absl::Status status = Authenticate();
  place_ = backend_.open_calls.Add(Self(this));
  if (!status.ok()) return End(status);
  Begin();
}

absl::Status Call::Authenticate() {
  if (backend_.tokens != nullptr) {
    NORMD_ASSIGN_OR_RETURN(identity_,
                           backend_.tokens->Identify(Header(context(), "authorization")));
  } else if (backend_.mutual_tls) {
    const auto names = context().auth_context()->GetPeerIdentity();
    for (const grpc::string_ref& name : names)
      identity_.append(identity_.empty() ? "" : " ").append(name.data(), name.size());
    if (identity_.empty())
      return absl::UnauthenticatedError("the client's certificate has no name");
  }
  return absl::OkStatus();
}

std::string Call::RequestId() const {
  static const uint32_t process = std::random_device()();
  return given_id_.empty() ? absl::StrFormat("%08x-%x", process, serial_) : given_id_;
}

void Call::Report(Metrics::Method& method, std::optional<Kind> kind, const absl::Status& status,
                  std::string_view part) const {
  const absl::StatusCode aborted_as = aborted_as_;
  method.Count(kind, aborted_as == absl::StatusCode::kOk ? status.code() : aborted_as);
  const bool routine = status.ok() || absl::IsCancelled(status);
  const log::Level level = routine ? log::Level::debug : log::Level::warn;
  if (!log::Enabled(level) || !backend_.log_limit.Allow(Now())) return;
  log::Write(level, status.ok() ? "call done" : "call failed",
             {{"request_id", RequestId()},
              {"stream_call", part},
              {"method", method.name()},
              {"peer", peer_},
              {"identity", identity_},
              {"code", absl::StatusCodeToString(status.code())},
              {"error", std::string(status.message())}});
}

void Call::End(const absl::Status& status) {
  Report(method_, kind_, status);
  if (!status.ok()) context().AddTrailingMetadata(kRequestId, RequestId());
  if (const std::optional<Duration> wait = RetryAfter(status))
    context().AddTrailingMetadata("grpc-retry-pushback-ms",
                                  std::to_string(*wait / std::chrono::milliseconds(1)));
  Finish(ToGrpc(status));
}

void Call::EndWith(const grpc::ByteBuffer& message, std::shared_ptr<const void> lease) {
  Report(method_, kind_, absl::OkStatus());
  lease_ = std::move(lease);
  taken_by_ = Now() + backend_.options.reply_timeout;
  StartWriteAndFinish(message);
}

void Call::Write(const grpc::ByteBuffer& message, std::shared_ptr<const void> lease) {
  lease_ = std::move(lease);
  taken_by_ = Now() + backend_.options.reply_timeout;
  StartWrite(message);
}

void Call::OnWriteDone(bool ok) {
  taken_by_ = Time::max();
  lease_.reset();
  OnWritten(ok);
}

absl::Status Call::TakeStream() {
  Linger();
  NORMD_ASSIGN_OR_RETURN(stream_, backend_.streams.Take(1));
  return absl::OkStatus();
}

void Call::Tick(Time now) {
  if (now >= taken_by_.load())
    Abort(absl::DeadlineExceededError("the reply was not read within --reply-timeout"));
}

void Call::Abort(const absl::Status& cause) {
  if (over_.exchange(true)) return;
  aborted_as_ = cause.code();
  const std::string message(cause.message());
  backend_.metrics.CountAborted();
  if (backend_.log_limit.Allow(Now()))
    log::Warn("call aborted", {{"request_id", RequestId()},
                               {"method", method_.name()},
                               {"peer", peer_},
                               {"error", message}});
  grpc_call_cancel_with_status(context().c_call(), static_cast<grpc_status_code>(cause.code()),
                               message.c_str(), nullptr);
}

void Call::OnDone() {
  over_ = true;
  lease_.reset();
  stream_ = {};
  backend_.open_calls.Remove(place_);
}

}  // namespace normd::rpc
