// Each kind and pass, as a model of the Open Inference Protocol.

#ifndef SERVER_RPC_INFERENCE_MODELS_H_
#define SERVER_RPC_INFERENCE_MODELS_H_

#include <atomic>
#include <deque>
#include <string>
#include <vector>

#include "inference.pb.h"
#include "server/rpc/translate.h"

namespace normd::rpc::inference {

namespace oip = ::inference;

struct Model {
  std::string name;
  Kind kind;
  Pass pass;
  // What its metadata says of x, for tools that make up inputs. Any type is accepted.
  DType dtype;
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;

  // Sums over successful calls.
  std::atomic<uint64_t> calls = 0;
  std::atomic<uint64_t> total_ns = 0;
  std::atomic<uint64_t> queue_ns = 0;
  std::atomic<uint64_t> gather_ns = 0;
  std::atomic<uint64_t> device_ns = 0;
  std::atomic<double> batches = 0;

  void Record(const engine::Timing& timing, Duration decode_time);
  void Describe(oip::ModelMetadataResponse& metadata) const;
  void Describe(oip::ModelConfig& config) const;
  void Describe(oip::ModelStatistics& statistics) const;
};

class Models {
 public:
  Models();

  absl::StatusOr<Model*> Find(const std::string& name, const std::string& version);
  const std::deque<Model>& all() const { return models_; }

 private:
  std::deque<Model> models_;
};

// The protocol's name for a type.
const char* TypeName(DType dtype);
// As rpc::Decode, for a ModelInferRequest. `models` must outlive the call.
absl::Status Decode(Models& models, const grpc::ByteBuffer& message, Decoded& decoded);

}  // namespace normd::rpc::inference

#endif  // SERVER_RPC_INFERENCE_MODELS_H_
