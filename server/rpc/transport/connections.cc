#include "server/rpc/transport/connections.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "normd/kernels/status.h"

namespace normd::rpc {

struct Connection {
  uint64_t id = 0;
  std::optional<LentSocket> socket;
  std::atomic<bool> trusted = false;
  // Since the last tick, a call has begun or ended or a message has come.
  std::atomic<bool> progressed = false;
  std::atomic<int64_t> message_bytes = 0;

  // The lock of Connections guards these.
  Charge charge;
  std::list<std::shared_ptr<WatchedCall>> calls;
  int calls_without_token = 0;
  int calls_refused = 0;
  uint64_t busy_since = 0;  // Its key in busy_anonymous_, or 0.

  // Only the thread that accepts uses these. Bytes up to the mark are known to be harmless.
  std::optional<int64_t> mark = 0;
  Time marked_at;
  Time next_check;
  bool was_over = false;
  // The socket's bytes that no whole message explains, when they were counted, and when they grew.
  int64_t partial_bytes = 0;
  Time counted_at;
  Time moved_at;
};

namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

// An anonymous connection is closed once it has passed its cap on calls this often.
constexpr int kMostRefusals = 128;
// This is more than the first flight of a TLS handshake.
constexpr int kFloodBytes = 4096;
// This covers headers, settings and a TLS handshake.
constexpr int64_t kSlackBytes = 64 << 10;
// This covers the pings of a quiet connection.
constexpr int64_t kSlackBytesPerSecond = 64;
// This covers a call's headers, or the frames around a small message.
constexpr int64_t kFramingBytes = 512;
constexpr auto kCountInterval = milliseconds(200);

// A large message may take longer than a pause, so its progress is read from the socket.
void WatchProgress(Connection& connection, Time now) {
  if (!connection.socket || now - connection.counted_at < kCountInterval) return;
  LentSocket& socket = *connection.socket;
  const int64_t partial =
      socket.BytesRead().value_or(0) + socket.BytesDelivered() - connection.message_bytes;
  const bool server_is_behind = socket.UnreadBytes() > kSlackBytes;
  if (partial - std::exchange(connection.partial_bytes, partial) > kFramingBytes ||
      server_is_behind)
    connection.moved_at = now;
  connection.counted_at = now;
}

}  // namespace

// A sixteenth of the connections is kept for callers that have yet to show a token, and for probes.
Connections::Connections(const Options& options)
    : options_(options),
      trusted_("--max-connections",
               options.limits.max_connections - (options.limits.max_connections + 15) / 16,
               options.identity_share),
      other_(std::make_shared<Connection>()) {
  other_->trusted = true;
}

bool Connections::Add(int descriptor) {
  const auto connection = std::make_shared<Connection>();
  const LentSocket& socket = connection->socket.emplace(descriptor);
  // gRPC takes in every call that a connection has sent before we can refuse any, and other callers
  // wait behind them. Its own clients send no call until the server has spoken. So during a flood,
  // a peer that has already sent much is turned away before gRPC sees it.
  if (is_flooded() && socket.UnreadBytes() >= kFloodBytes) {
    last_excess_ = Now();
    const MutexLock lock(mutex_);
    ++closed_for_room_;
    return false;
  }
  const Time now = connection->marked_at = Now();
  const auto is_full = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    // A number that comes again shows that gRPC has closed its last socket.
    if (const auto old = by_descriptor_.find(descriptor); old != by_descriptor_.end())
      Remove(ConnectionPtr(old->second));
    return std::ssize(by_descriptor_) >= options_.limits.max_connections;
  };
  mutex_.Lock();
  const bool was_full = is_full();
  mutex_.Unlock();
  if (was_full && now - swept_ > milliseconds(100)) Sweep(now);

  const MutexLock lock(mutex_);
  if (is_full()) {
    if (anonymous_.empty()) return false;
    CloseForRoom(anonymous_.begin()->first);
  }
  connection->id = ++last_id_;
  by_descriptor_[descriptor] = connection;
  if (!peers_are_alike_) anonymous_[connection->id] = by_key_[socket.key()] = connection;
  return true;
}

bool Connections::CloseOldestAnonymous() {
  const MutexLock lock(mutex_);
  if (anonymous_.empty()) return false;
  CloseForRoom(anonymous_.begin()->first);
  return true;
}

void Connections::CloseForRoom(uint64_t id) {
  const ConnectionPtr connection = anonymous_.at(id);
  if (connection->socket) connection->socket->Shutdown();
  ++closed_for_room_;
  Remove(connection);
}

void Connections::StopCountingCalls(Connection& connection) {
  if (busy_anonymous_.erase(std::exchange(connection.busy_since, 0)) > 0)
    anonymous_calls_ -= connection.calls.size();
}

void Connections::Remove(const ConnectionPtr& connection) {
  if (!connection->socket) return;
  const auto erase = [&](auto& table, const auto& key) {
    if (const auto found = table.find(key); found != table.end() && found->second == connection)
      table.erase(found);
  };
  erase(by_descriptor_, connection->socket->descriptor());
  erase(by_key_, connection->socket->key());
  anonymous_.erase(connection->id);
  StopCountingCalls(*connection);
  connection->charge = {};
}

absl::Status Connections::Trust(Connection& connection, const std::string& identity) {
  NORMD_ASSIGN_OR_RETURN(connection.charge, trusted_.Take(identity, 1));
  connection.trusted = true;
  anonymous_.erase(connection.id);
  StopCountingCalls(connection);
  return absl::OkStatus();
}

absl::Status Connections::Open(const std::shared_ptr<WatchedCall>& call, const std::string& peer) {
  const std::string key = PeerKey(peer);
  const MutexLock lock(mutex_);
  const auto found = by_key_.find(key);
  const ConnectionPtr connection = found == by_key_.end() ? other_ : found->second;
  // gRPC has not named this peer of a Unix socket by its descriptor. Any connection may then have
  // shown a token, so none is closed to make room.
  if (key.starts_with("unix") && !std::exchange(peers_are_alike_, true)) anonymous_.clear();
  absl::Status status;
  if (!call->authenticated_) {
    if (++connection->calls_without_token > kAnonymousCallsPerConnection) {
      status = Busy(absl::StrCat("a connection may have ", kAnonymousCallsPerConnection,
                                 " calls open that show no token"));
      if (!connection->trusted && ++connection->calls_refused == 1) last_excess_ = Now();
    }
  } else if (!connection->trusted) {
    status = Trust(*connection, call->caller_.identity);
  }
  call->caller_.connection = connection->id;
  call->connection_ = connection;
  call->place_ = connection->calls.insert(connection->calls.end(), call);
  connection->progressed = true;
  if (connection->calls.size() == 1) busy_[connection->id] = connection;
  if (connection->trusted) return status;

  if (connection->busy_since == 0)
    busy_anonymous_[connection->busy_since = ++last_id_] = connection;
  // Only closing a connection frees the calls of a peer that reads nothing.
  for (++anonymous_calls_; std::cmp_greater(anonymous_calls_, options_.limits.max_anonymous_calls);)
    CloseForRoom(busy_anonymous_.begin()->second->id);
  if (connection->calls_refused > kMostRefusals && anonymous_.contains(connection->id))
    CloseForRoom(connection->id);
  return status;
}

void Connections::Close(WatchedCall& call) {
  Connection& connection = *call.connection_;
  connection.progressed = true;
  const MutexLock lock(mutex_);
  if (!call.authenticated_) --connection.calls_without_token;
  if (connection.busy_since != 0) --anonymous_calls_;
  connection.calls.erase(call.place_);
  if (!connection.calls.empty()) return;
  StopCountingCalls(connection);
  busy_.erase(connection.id);
}

void Connections::CountRead(WatchedCall& call, size_t bytes) {
  if (bytes > 0) call.paused_ = false;
  call.connection_->progressed = true;
  CountWrite(call, bytes);
}

void Connections::CountWrite(const WatchedCall& call, size_t bytes) {
  call.connection_->message_bytes += static_cast<int64_t>(bytes) + kFramingBytes;
}

bool Connections::AbortPaused(Resource resource, const std::string* identity,
                              const absl::Status& cause) {
  Calls holders;
  {
    const MutexLock lock(mutex_);
    std::erase_if(paused_, [&](const auto& call) {
      const bool own = identity == nullptr || *identity == call->caller_.identity;
      return own && call->paused_ && (call->resources_ & resource) != 0 &&
             holders.emplace_back(call);
    });
  }
  for (const auto& call : holders) call->Abort(cause);
  return !holders.empty();
}

void Connections::Tick() {
  std::vector<std::pair<ConnectionPtr, Calls>> busy;
  {
    const MutexLock lock(mutex_);
    for (const auto& [id, connection] : busy_)
      busy.emplace_back(connection, Calls(connection->calls.begin(), connection->calls.end()));
  }
  const Time now = Now();
  Calls paused;
  for (const auto& [connection, calls] : busy) {
    for (const auto& call : calls) {
      CheckTimes(*connection, *call, now);
      if (call->paused_) paused.push_back(call);
    }
    CheckBytes(*connection, calls, now);
  }
  if (now - swept_ > seconds(1)) Sweep(now);
  const MutexLock lock(mutex_);
  paused_.swap(paused);
}

void Connections::Sweep(Time now) {
  swept_ = now;
  std::vector<std::pair<ConnectionPtr, bool>> all;
  {
    const MutexLock lock(mutex_);
    for (const auto& [descriptor, connection] : by_descriptor_) {
      const bool reading = std::ranges::any_of(
          connection->calls, [](const auto& call) { return call->read_limit_ > 0; });
      all.emplace_back(connection, reading);
    }
  }
  for (const auto& [connection, reading] : all) {
    const std::optional<int64_t> read =
        connection->socket ? connection->socket->BytesRead() : std::nullopt;
    if (!read) {
      const MutexLock lock(mutex_);
      Remove(connection);
    } else if (!reading) {
      connection->mark = read;
      connection->marked_at = now;
    }
  }
}

void Connections::CheckTimes(Connection& connection, WatchedCall& call, Time now) const {
  const Time read = call.read_limit_ > 0 && !call.may_idle_ ? call.read_since_.load() : Time::max();
  const Time write = call.write_since_;
  if (write < now - options_.limits.reply_timeout)
    call.Abort(absl::DeadlineExceededError("the reply was not read within --reply-timeout"));
  if (read < now - options_.arrival_timeout)
    call.Abort(absl::DeadlineExceededError("the request did not arrive within --arrival-timeout"));
  const Time waiting_since = std::min(read, write);
  if (call.authenticated_ && waiting_since < now - kCountInterval) WatchProgress(connection, now);
  call.paused_ = call.authenticated_ && waiting_since <= now - kPause &&
                 std::max(connection.moved_at, call.LastChunk()) <= now - kPause;
  // A reply that is stuck in a full socket keeps its memory even once its call has been aborted.
  const bool stuck =
      call.paused_ && write != Time::max() && call.aborted_at_.load() < now - 5 * kTick;
  if (stuck && connection.socket) connection.socket->Shutdown();
}

// gRPC buffers all of a message before it tells us its size. So this compares the bytes that gRPC
// has read from the socket with the most that the connection's open calls could be sending.
void Connections::CheckBytes(Connection& connection, const Calls& calls, Time now) const {
  const bool trusted = connection.trusted;
  // The count starts again after each whole message, but not for a caller without a token, who
  // could send tiny calls beside an endless one.
  if (connection.progressed.exchange(false) && trusted) {
    connection.mark.reset();
    connection.next_check = {};
    return;
  }
  if (!connection.socket || (trusted && now < connection.next_check)) return;
  int64_t allowed = kSlackBytes + (now - connection.marked_at) / seconds(1) * kSlackBytesPerSecond;
  WatchedCall* newest = nullptr;
  bool lasting = false;
  for (const auto& call : calls) {
    const size_t limit = call->read_limit_;
    // Frames and TLS records add a little to a message.
    if (trusted) allowed += static_cast<int64_t>(limit + limit / 64 + options_.limits.window_bytes);
    if (limit == 0) continue;
    const Time since = call->read_since_;
    lasting |= now - since > kTick / 2;
    if (newest == nullptr || since > newest->read_since_.load()) newest = call.get();
  }
  if (!lasting) return;
  const std::optional<int64_t> read = connection.socket->BytesRead();
  if (!read) return;
  const int64_t unexplained = *read - connection.mark.value_or(*read);
  if (connection.mark && unexplained < kSlackBytes) connection.next_check = now + 5 * kTick;
  // A burst of new calls has sent its first bytes a moment before those calls are opened.
  const bool over = connection.mark && unexplained > allowed;
  const bool confirmed = std::exchange(connection.was_over, over) || !trusted;
  if (connection.mark && !(over && confirmed)) return;
  connection.mark = read;
  connection.marked_at = now;
  if (!over) return;
  for (const auto& call : calls) {
    const size_t limit = call->read_limit_;
    if (limit == 0 || (trusted && call.get() != newest)) continue;
    call->Abort(absl::ResourceExhaustedError(
        absl::StrCat("the message is too long; ", call->read_flag_.load(), " is ", limit)));
  }
}

std::vector<std::shared_ptr<WatchedCall>> Connections::calls() const {
  Calls all;
  const MutexLock lock(mutex_);
  for (const auto& [id, connection] : busy_)
    all.insert(all.end(), connection->calls.begin(), connection->calls.end());
  return all;
}

Connections::Counts Connections::counts() const {
  const MutexLock lock(mutex_);
  return {anonymous_.size(), by_descriptor_.size() - anonymous_.size(), closed_for_room_};
}

}  // namespace normd::rpc
