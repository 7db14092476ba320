// Which of a name's addresses holds a client's state. service.proto gives the rule.

#ifndef CLIENT_CPP_AFFINITY_H_
#define CLIENT_CPP_AFFINITY_H_

#include <optional>
#include <string>
#include <vector>

namespace normd::client {

struct Ranking {
  std::string host;
  // Each is a gRPC address, such as 10.0.0.1:50051. The first is the one to use.
  std::vector<std::string> addresses;

  std::string Target() const;
};

// Gives nothing if the name is not known here, which leaves it to gRPC.
std::optional<Ranking> RankAddresses(const std::string& address, const std::string& affinity);

}  // namespace normd::client

#endif  // CLIENT_CPP_AFFINITY_H_
