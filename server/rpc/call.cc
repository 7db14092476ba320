#include "server/rpc/call.h"

#include <grpcpp/security/auth_context.h>

#include <numeric>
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

// The header is VERSION-TRACE-PARENT-FLAGS, and the trace has 32 hexadecimal digits.
std::string_view TraceId(std::string_view traceparent) {
  if (traceparent.size() < 55 || traceparent[2] != '-' || traceparent[35] != '-') return {};
  const std::string_view id = traceparent.substr(3, 32);
  return std::all_of(id.begin(), id.end(), absl::ascii_isxdigit) ? id : std::string_view();
}

}  // namespace

absl::Status Call::Authenticate() {
  deadline_ = DeadlineOf(context());
  if (const std::string_view id = Header(context(), kRequestId); IsPlain(id)) given_id_ = id;
  trace_id_ = TraceId(Header(context(), "traceparent"));
  std::string& identity = caller_.identity;
  if (backend_.tokens != nullptr) {
    NORMD_ASSIGN_OR_RETURN(grant_, backend_.tokens->Identify(Header(context(), "authorization")));
    identity = grant_->identity;
  } else if (backend_.mutual_tls) {
    const auto names = context().auth_context()->GetPeerIdentity();
    for (const grpc::string_ref& name : names)
      identity.append(identity.empty() ? "" : " ").append(name.data(), name.size());
    if (identity.empty()) return absl::UnauthenticatedError("the client's certificate has no name");
  }
  authenticated_ = true;
  usage_ = &backend_.metrics.ForIdentity(identity);
  return absl::OkStatus();
}

std::string Call::RequestId() const {
  static const uint32_t process = std::random_device()();
  return given_id_.empty() ? absl::StrFormat("%08x-%x", process, serial_) : given_id_;
}

bool Call::MayLog(log::Level level) const {
  return log::Enabled(level) &&
         (authenticated_ ? backend_.log_limit : backend_.anonymous_log_limit).Allow(Now());
}

void Call::Log(log::Level level, std::string_view message, const Metrics::Method& method,
               log::Fields fields) const {
  log::Write(level, message,
             {{"request_id", RequestId()},
              {"trace_id", trace_id_},
              {"method", method.name()},
              {"peer", peer()},
              {"identity", identity()}},
             fields);
}

absl::StatusCode Call::Report(Metrics::Method& method, std::optional<Kind> kind,
                              absl::Status status, std::string_view part) const {
  // A caller cancels at its deadline, which is earlier than ours by the time its headers took.
  const Duration lead = std::min<Duration>((deadline_ - started_) / 8, std::chrono::seconds(1));
  const bool routine = status.ok() || absl::IsCancelled(status);
  const bool late = routine && Now() + (status.ok() ? Duration() : lead) >= deadline_;
  if (late) status = absl::DeadlineExceededError("the deadline passed before the call was over");
  const absl::StatusCode aborted_as = aborted_as_;
  const absl::StatusCode code = aborted_as == absl::StatusCode::kOk ? status.code() : aborted_as;
  method.Count(kind, code);
  if (usage_ != nullptr) usage_->CountCall(code);
  const log::Level level = routine && !late ? log::Level::debug : log::Level::warn;
  if (!MayLog(level)) return code;
  Log(level, status.ok() ? "call done" : "call failed", method,
      {{"stream_call", part},
       {"code", absl::StatusCodeToString(status.code())},
       {"error", std::string(status.message())}});
  return code;
}

void Call::ReportIfSlow(const Metrics::Method& method, const engine::Reply& reply,
                        const Metrics::Stages& stages) const {
  const Duration total = std::accumulate(stages.begin(), stages.end(), Duration::zero());
  const Duration threshold = backend_.options.slow_call;
  if (threshold == Duration::zero() || total <= threshold || !MayLog(log::Level::warn)) return;
  const Problem& problem = reply.plan->phases.back();
  const auto ms = [](Duration time) { return absl::StrFormat("%.3f", Seconds(time) * 1e3); };
  Log(log::Level::warn, "slow call", method,
      {{"kind", Name(problem.kind())},
       {"shape", ToString(problem.spec(kX).shape)},
       {"dtype", Name(problem.spec(kX).dtype)},
       {"device", reply.timing.device},
       {"plan", reply.plan->kernels.back()->Describe()},
       {"batch_size", std::to_string(reply.timing.batch_size)},
       {"total_ms", ms(total)},
       {"arrive_ms", ms(stages[0])},
       {"decode_ms", ms(stages[1])},
       {"queue_ms", ms(stages[2])},
       {"gather_ms", ms(stages[3])},
       {"device_ms", ms(stages[4])},
       {"encode_ms", ms(stages[5])}});
}

void Call::End(const absl::Status& status) {
  if (counted_) counted_as_ = Report(method(), kind_, status);
  if (!status.ok()) context().AddTrailingMetadata(kRequestId, RequestId());
  Finish(status);
}

void Call::EndWith(const grpc::ByteBuffer& message, std::shared_ptr<const void> lease) {
  counted_as_.reset();
  if (message.Length() <= wire::kWindowBytes)
    counted_as_ = Report(method(), kind_, absl::OkStatus());
  HoldForReply(message, std::move(lease));
  StartWriteAndFinish(message);
}

void Call::Write(const grpc::ByteBuffer& message, std::shared_ptr<const void> lease) {
  HoldForReply(message, std::move(lease));
  StartWrite(message);
}

void Call::HoldForReply(const grpc::ByteBuffer& message, std::shared_ptr<const void> lease) {
  usage_->CountSent(message.Length());
  if (lease) resources_ |= kMemory;
  lease_ = std::move(lease);
}

void Call::OnWriteDone(bool ok) {
  lease_.reset();
  OnWritten(ok);
}

absl::Status Call::CheckLoad() {
  NORMD_ASSIGN_OR_RETURN(load_, backend_.shedder.Admit(identity(), started_, deadline_));
  return absl::OkStatus();
}

absl::Status Call::TakeStream() {
  Linger();
  NORMD_ASSIGN_OR_RETURN(stream_, backend_.streams.Take(identity(), 1));
  resources_ |= kStream;
  return absl::OkStatus();
}

void Call::ReleaseStream() {
  if ((resources_.fetch_and(static_cast<uint8_t>(~kStream)) & kStream) != 0) stream_ = {};
}

void Call::OnAbort(const absl::Status& cause) {
  aborted_as_ = cause.code();
  ReleaseStream();
  ReleaseNow(cause);
  backend_.metrics.CountAborted();
  if (MayLog(log::Level::warn))
    Log(log::Level::warn, "call aborted", method(), {{"error", std::string(cause.message())}});
}

void Call::OnDone() {
  lease_.reset();
  ReleaseStream();
  if (!counted_as_)
    counted_as_ = Report(method(), kind_, cancelled() ? absl::CancelledError() : absl::OkStatus());
  // A caller that has paused is late by its own doing.
  backend_.shedder.Finish(load_, is_paused() ? absl::StatusCode::kCancelled : *counted_as_, Now());
}

}  // namespace normd::rpc
