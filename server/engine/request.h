// What fronts give the engine and get back. Nothing here knows of gRPC.

#ifndef SERVER_ENGINE_REQUEST_H_
#define SERVER_ENGINE_REQUEST_H_

#include <array>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "normd/kernels/problem.h"
#include "server/base/caller.h"
#include "server/base/clock.h"

namespace normd::engine {

using normd::Clock;
using normd::Duration;
using normd::Time;

// One rank of a synchronized batch norm.
struct Rank {
  std::string group_id;
  uint64_t sequence = 0;
  int rank = 0;
  int size = 0;
  std::string identity;  // Ranks meet only those of the same identity.
};

// An input's bytes, in as many pieces as they arrived in.
using Payload = std::vector<std::string_view>;

inline size_t Length(const Payload& payload) {
  size_t bytes = 0;
  for (const std::string_view piece : payload) bytes += piece.size();
  return bytes;
}

// Copies at most `room` bytes.
inline void CopyPayload(const Payload& payload, char* to, size_t room) {
  for (const std::string_view piece : payload) {
    const size_t copied = piece.copy(to, room);
    to += copied;
    room -= copied;
  }
}

struct HandleRef {
  std::string handle;
  bool typed = false;  // Whether the caller also gave a type.
};

struct RegionRef {
  std::string name;
  int64_t offset = 0;
  int64_t most_bytes = std::numeric_limits<int64_t>::max();
};

// How an output or an upload stays on the server.
struct Keep {
  double ttl_seconds = 0;
  std::string device;
};

// An operand that does not travel in a message.
struct Binding {
  Operand operand;
  std::variant<HandleRef, RegionRef, Keep> place;
};

class ChunkReceiver;

struct Request {
  ProblemSpec spec;
  std::array<Payload, std::tuple_size_v<decltype(ProblemSpec::inputs)>> payloads;
  // Keeps the payloads valid. Dropped as soon as they have been gathered.
  std::shared_ptr<const void> lease;
  std::optional<Rank> sync;
  Time deadline = Time::max();
  // The size of an output element on the wire, if that is not its type's.
  int encoded_element_bytes = 0;
  // What the lease keeps alive, which padding can make far more than the payloads.
  size_t leased_bytes = 0;
  std::vector<Binding> bindings;
  Caller caller;
  // This makes the request a chunked one, whose inputs without a payload arrive later. It is called
  // at most once, when there is memory for them.
  std::function<void(std::shared_ptr<ChunkReceiver>)> on_room;
};

struct Output {
  Operand operand;
  TensorSpec spec;
  // One of these three says where it is.
  const char* data;
  std::string handle;
  std::optional<RegionRef> region;
};

struct Timing {
  std::string_view device;  // Valid as long as the engine.
  int batch_size = 0;
  Time admitted;
  Duration chunks{};  // The time that a chunked request's inputs took to arrive.
  Duration queue{};
  Duration gather{};
  Duration run{};
};

struct Plan;

struct Reply {
  std::vector<Output> outputs;
  // Keeps the outputs' data valid.
  std::shared_ptr<const void> lease;
  Timing timing;
  ShardExtents shard_extents;
  std::shared_ptr<const Plan> plan;
};

// Called once, on any thread, with no lock of the engine's held.
using Done = std::function<void(absl::StatusOr<Reply>)>;

}  // namespace normd::engine

#endif  // SERVER_ENGINE_REQUEST_H_
