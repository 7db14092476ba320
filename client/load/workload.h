// What a load test sends.

#ifndef CLIENT_LOAD_WORKLOAD_H_
#define CLIENT_LOAD_WORKLOAD_H_

#include <array>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "normd/v1/service.pb.h"

namespace normd::load {

enum class Transport : uint8_t { kUnary, kChunked, kStream, kSharedMemory, kCudaIpc, kHandle };
inline constexpr std::array kTransports = {Transport::kUnary,   Transport::kChunked,
                                           Transport::kStream,  Transport::kSharedMemory,
                                           Transport::kCudaIpc, Transport::kHandle};
const char* Name(Transport transport);

// With all its data inline.
using Message = std::variant<v1::ForwardRequest, v1::BackwardRequest>;

struct Item {
  std::string name;
  double weight = 1;
  Transport transport = Transport::kUnary;
  Message message;
  // For a request that is meant to be refused.
  absl::StatusCode expected = absl::StatusCode::kOk;
};

// docs/load-testing.md has the format. `transport` is for items that name none.
absl::StatusOr<std::vector<Item>> ReadWorkload(const std::string& path, Transport transport);

}  // namespace normd::load

#endif  // CLIENT_LOAD_WORKLOAD_H_
