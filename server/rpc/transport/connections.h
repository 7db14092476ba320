#ifndef SERVER_RPC_TRANSPORT_CONNECTIONS_H_
#define SERVER_RPC_TRANSPORT_CONNECTIONS_H_

#include <atomic>
#include <list>
#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "server/base/budget.h"
#include "server/base/caller.h"
#include "server/base/mutex.h"
#include "server/rpc/options.h"
#include "server/rpc/transport/lent_socket.h"

namespace normd::rpc {

struct Connection;

// What a call may hold while it waits for its caller.
enum Resource : uint8_t { kMemory = 1, kStream = 2, kResidentMemory = 4 };

// What Connections knows of a call.
class WatchedCall {
 public:
  virtual ~WatchedCall() = default;

  // Ends the call from outside, whatever it is doing. Thread-safe.
  virtual void Abort(const absl::Status& cause) = 0;
  // The server wants to stop. Thread-safe.
  virtual void OnDrain() {}

  // Whether the token that opened the call has stopped working. Thread-safe.
  virtual bool revoked() const { return false; }

  // Whether it has waited for its caller for kPause, in which time no bytes have moved.
  bool is_paused() const { return paused_; }
  const Caller& caller() const { return caller_; }
  bool authenticated() const { return authenticated_; }

 protected:
  // When another stream of the same call last carried a chunk. Thread-safe.
  virtual Time LastChunk() const { return {}; }

  Caller caller_;
  bool authenticated_ = false;
  // While a message may be arriving, its limit and the flag that sets that. Otherwise 0.
  std::atomic<size_t> read_limit_ = 0;
  std::atomic<const char*> read_flag_ = "";
  std::atomic<Time> read_since_{};
  std::atomic<Time> write_since_ = Time::max();
  std::atomic<Time> aborted_at_ = Time::max();
  // Whether it may wait for a message for as long as it likes.
  bool may_idle_ = false;
  std::atomic<uint8_t> resources_ = 0;

 private:
  friend class Connections;

  std::atomic<bool> paused_ = false;
  std::shared_ptr<Connection> connection_;
  std::list<std::shared_ptr<WatchedCall>>::iterator place_;
};

// The guard for all of one listener's connections and calls, whatever their method. It caps their
// numbers, enforces their time limits, and stops a message that runs past its size. Thread-safe.
//
// A connection is anonymous until a call on it has been authenticated. Anonymous connections have
// small limits of their own, and are the ones that are closed to make room.
class Connections {
 public:
  // The most that a call without a token may send in one message.
  static constexpr size_t kAnonymousMessageBytes = 4096;
  // The most calls without a token that one connection may have open.
  static constexpr int kAnonymousCallsPerConnection = 64;
  static constexpr auto kTick = std::chrono::milliseconds(20);
  static constexpr auto kPause = std::chrono::seconds(1);

  struct Options {
    rpc::Options limits;
    double identity_share = 1;
    Duration arrival_timeout{};
  };

  struct Counts {
    size_t anonymous = 0;
    size_t authenticated = 0;
    uint64_t closed_for_room = 0;
  };

  explicit Connections(const Options& options);

  // These four are for the thread that accepts.
  //
  // Whether an anonymous connection has lately sent too many calls.
  bool is_flooded() const { return Now() - last_excess_.load() < std::chrono::seconds(1); }
  // Add returns false if the connection must be closed.
  bool Add(int descriptor);
  bool CloseOldestAnonymous();
  // Call it every kTick.
  void Tick();

  // Every call is opened and then closed, even if Open refuses it.
  absl::Status Open(const std::shared_ptr<WatchedCall>& call, const std::string& peer);
  void Close(WatchedCall& call);
  // These say that a whole message has come, and that one has been given to gRPC.
  static void CountRead(WatchedCall& call, size_t bytes);
  static void CountWrite(const WatchedCall& call, size_t bytes);
  // Aborts the paused calls that hold the resource, of one identity or else of all. Returns whether
  // there were any.
  bool AbortPaused(Resource resource, const std::string* identity, const absl::Status& cause);

  std::vector<std::shared_ptr<WatchedCall>> calls() const;
  Counts counts() const;

 private:
  using ConnectionPtr = std::shared_ptr<Connection>;
  using ById = std::map<uint64_t, ConnectionPtr>;
  using Calls = std::vector<std::shared_ptr<WatchedCall>>;

  absl::Status Trust(Connection& connection, const std::string& identity)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void StopCountingCalls(Connection& connection) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Remove(const ConnectionPtr& connection) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CloseForRoom(uint64_t id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Removes the connections that gRPC has closed.
  void Sweep(Time now);
  void CheckTimes(Connection& connection, WatchedCall& call, Time now) const;
  void CheckBytes(Connection& connection, const Calls& calls, Time now) const;

  const Options options_;
  Budget trusted_;
  Time swept_;
  // When an anonymous connection last sent too many calls.
  std::atomic<Time> last_excess_{};

  mutable Mutex mutex_;
  uint64_t last_id_ ABSL_GUARDED_BY(mutex_) = 0;
  std::unordered_map<int, ConnectionPtr> by_descriptor_ ABSL_GUARDED_BY(mutex_);
  std::unordered_map<std::string, ConnectionPtr> by_key_ ABSL_GUARDED_BY(mutex_);
  ById anonymous_ ABSL_GUARDED_BY(mutex_);
  // The connections that have open calls, and the anonymous ones of those by when they got busy.
  ById busy_ ABSL_GUARDED_BY(mutex_);
  ById busy_anonymous_ ABSL_GUARDED_BY(mutex_);
  Calls paused_ ABSL_GUARDED_BY(mutex_);
  size_t anonymous_calls_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t closed_for_room_ ABSL_GUARDED_BY(mutex_) = 0;
  bool peers_are_alike_ ABSL_GUARDED_BY(mutex_) = false;
  // This stands for every connection whose calls cannot be told from others'.
  const ConnectionPtr other_;
};

}  // namespace normd::rpc

#endif  // SERVER_RPC_TRANSPORT_CONNECTIONS_H_
