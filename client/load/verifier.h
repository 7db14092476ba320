#ifndef CLIENT_LOAD_VERIFIER_H_
#define CLIENT_LOAD_VERIFIER_H_

#include <map>
#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "client/files/array.h"
#include "client/load/workload.h"
#include "normd/kernels/problem.h"

namespace normd::load {

// Each output's data, in pieces.
using Outputs = std::map<Operand, std::vector<std::string_view>>;

// Checks replies to one request against this process's own CPU kernels. Once a
// reply has passed, later ones need only have the same bits. Thread-safe.
class Verifier {
 public:
  // May set dy to 0 where either branch of a ReLU would be right.
  static absl::StatusOr<std::unique_ptr<Verifier>> Create(Message& message);

  bool Check(const Outputs& outputs);

 private:
  using Bytes = std::map<Operand, std::string>;

  std::map<Operand, cli::Array> expected_;
  std::mutex mutex_;
  std::shared_ptr<const Bytes> passed_;
};

// What the request asks for, or why a server would refuse it.
absl::StatusOr<Problem> ProblemOf(const Message& message);

}  // namespace normd::load

#endif  // CLIENT_LOAD_VERIFIER_H_
