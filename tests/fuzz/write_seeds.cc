// Writes valid inputs for the fuzzers into a folder for each, in the current one.

#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "client/files/npy.h"
#include "client/files/safetensors.h"
#include "inference.pb.h"
#include "tests/support/messages.h"
#include "tests/support/random_example.h"
#include "wire/shards.h"

namespace normd::test {
namespace {

void Save(const char* folder, const std::string& bytes) {
  static int count = 0;
  std::filesystem::create_directories(folder);
  std::ofstream(absl::StrCat(folder, "/seed", count++), std::ios::binary) << bytes;
}

void SaveRequest(int method, const google::protobuf::Message& message) {
  Save("wire", std::string{static_cast<char>(method), 40} + message.SerializeAsString());
}

template <typename Request>
void SaveVariants(int method, Request request, int seed) {
  SaveRequest(method, request);
  if (seed % 4 == 0) {
    request.mutable_sync()->set_group_id("net");
    request.mutable_sync()->set_size(1);
  } else if (seed % 4 == 1) {
    request.add_placements()->set_output(method == 0 ? v1::OUTPUT_Y : v1::OUTPUT_DX);
    request.mutable_placements(0)->mutable_keep();
  } else if (seed % 4 == 2) {
    request.mutable_x()->clear_data();
    for (int i = 0; i < 4; ++i) request.mutable_x()->add_values(i);
  } else {
    wire::ToProto(std::vector<Partial>(2, {100, 0, 1}), *request.add_moments());
  }
  SaveRequest(method, request);
}

void SaveInference(const Example& example) {
  inference::ModelInferRequest request;
  request.set_model_name(absl::StrCat(Name(example.spec.norm.kind), "_norm",
                                      example.spec.pass == Pass::kForward ? "" : "_backward"));
  auto& parameters = *request.mutable_parameters();
  parameters["groups"].set_int64_param(example.spec.norm.groups);
  parameters["epsilon"].set_double_param(1e-3);
  parameters["mode"].set_string_param("training");
  parameters["axes"].set_string_param("");
  for (const auto& [operand, tensor] : example.inputs) {
    auto& input = *request.add_inputs();
    input.set_name(Name(operand));
    input.set_datatype("FP32");
    input.mutable_shape()->Add(tensor.spec.shape.begin(), tensor.spec.shape.end());
    request.add_raw_input_contents(std::string(tensor.spec.Elements() * 4, 1));
  }
  request.add_outputs()->set_name(example.spec.pass == Pass::kForward ? "y" : "dx");
  SaveRequest(4, request);
}

// The fuzzer takes the request and the chunk from one message.
void SaveChunked(const Example& example) {
  v1::ChunkedCallRequest message;
  *message.mutable_forward() = ToRequest<v1::ForwardRequest>(example);
  message.set_tensor("x");
  message.mutable_data()->swap(*message.mutable_forward()->mutable_x()->mutable_data());
  SaveRequest(6, message);
}

}  // namespace
}  // namespace normd::test

int main() {
  using namespace normd;        // NOLINT(google-build-using-namespace)
  using namespace normd::test;  // NOLINT(google-build-using-namespace)
  Save("token", "\xef\xbb\xbf# tokens\r\nteam s3cret-s3cret-s3cret # ci\r\n");
  for (int seed = 0; seed < 120; ++seed) {
    const Example example = RandomExample(seed, 24, false);
    if (example.spec.pass == Pass::kForward) {
      SaveVariants(0, ToRequest<v1::ForwardRequest>(example), seed);
      SaveRequest(2, ToRequest<v1::ComputeMomentsRequest>(example));
    } else {
      SaveVariants(1, ToRequest<v1::BackwardRequest>(example), seed);
      SaveRequest(3, ToRequest<v1::ComputeGradientSumsRequest>(example));
    }
    SaveInference(example);
    v1::CallStreamRequest stream;
    *stream.add_calls()->mutable_forward() = ToRequest<v1::ForwardRequest>(example);
    *stream.add_calls()->mutable_backward() = ToRequest<v1::BackwardRequest>(example);
    stream.mutable_calls(0)->set_timeout_seconds(seed);
    SaveRequest(5, stream);
    SaveChunked(example);
    const HostTensor& x = example.inputs.at(kX);
    const cli::Array array{x.spec, x.bytes};
    Save("safetensors", cli::FormatSafetensors({{"x", &array}, {"dy", &array}}));
    const std::string file = cli::FormatNpy(array);
    Save("npy",
         seed % 2 == 0 ? file : absl::StrReplaceAll(file, {{"'<f", "'>i"}, {"False", "True "}}));
  }
}
