// What fronts give the engine and get back. Nothing here knows of gRPC.

#ifndef SERVER_ENGINE_REQUEST_H_
#define SERVER_ENGINE_REQUEST_H_

#include <array>
#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "normd/kernels/problem.h"

namespace normd::engine {

using Time = std::chrono::steady_clock::time_point;
using Duration = std::chrono::steady_clock::duration;
using Clock = std::function<Time()>;

// One rank of a synchronized batch norm.
struct Rank {
  std::string group_id;
  uint64_t sequence = 0;
  int rank = 0;
  int size = 0;
};

// An input's bytes, in as many pieces as they arrived in.
using Payload = std::vector<std::string_view>;

struct Request {
  ProblemSpec spec;
  std::array<Payload, kNumInputs> payloads;
  // Keeps the payloads valid. Dropped as soon as they have been gathered.
  std::shared_ptr<const void> lease;
  std::optional<Rank> sync;
  Time deadline = Time::max();
  // The size of an output element on the wire, if that is not its type's.
  int encoded_element_bytes = 0;
};

struct Output {
  Operand operand;
  TensorSpec spec;
  const char* data;
};

struct Timing {
  std::string_view device;  // Valid as long as the engine.
  int batch_size = 0;
  Time admitted;
  Duration queue{};
  Duration gather{};
  Duration run{};
};

struct Reply {
  std::vector<Output> outputs;
  // Keeps the outputs' data valid.
  std::shared_ptr<const void> lease;
  Timing timing;
};

// Called once, on any thread, with no lock of the engine's held.
using Done = std::function<void(absl::StatusOr<Reply>)>;

}  // namespace normd::engine

#endif  // SERVER_ENGINE_REQUEST_H_
