#include <algorithm>
#include <cmath>
#include <iostream>

#include "client/cli/commands.h"
#include "client/files/tensor_files.h"
#include "normd/kernels/elements.h"
#include "normd/kernels/status.h"
#include "wire/convert.h"
#include "wire/shards.h"

namespace normd::cli {
namespace {

using Paths = std::array<std::string, kNumOperands>;

// When the file of x has several tensors, it also gives each input that has no flag of its own.
absl::StatusOr<Paths> InputPaths(const Options& options, const google::protobuf::Message& request,
                                 TensorReader& reader) {
  Paths paths = options.paths;
  if (paths[kX].empty()) return paths;
  NORMD_ASSIGN_OR_RETURN(const std::vector<std::string> names, reader.Names(paths[kX]));
  if (names.size() < 2 || std::ranges::count(names, "x") == 0) return paths;
  const auto inputs = InputOperands();
  for (const std::string& name : names) {
    const auto input = std::ranges::find_if(inputs, [&](Operand one) {
      return name == Name(one) && ShapeOf(one) != OperandShape::kShard;
    });
    if (input == inputs.end()) {
      return Invalid(paths[kX], ": ", QuoteName(name),
                     " is not the name of an input, such as scale or bias. To take x alone, add :x "
                     "to the path");
    }
    if (*input != kLengths && wire::FindField(request, *input) == nullptr) {
      std::cerr << "normctl: this command does not use the file's " << name << '\n';
    } else if (paths[*input].empty()) {
      paths[*input] = paths[kX];
    }
  }
  return paths;
}

absl::Status LoadTensor(const Options& options, Operand operand, const std::string& path,
                        TensorReader& reader, v1::Tensor& tensor) {
  NORMD_ASSIGN_OR_RETURN(Array array, path.empty() ? Sample(options.sample, "--sample", 1)
                                                   : reader.Read(path, operand));
  if (array.spec.dtype == DType::kInt8 && (operand != kX || options.quant_scale == 0)) {
    array = Convert(array, DType::kFloat32);
  }
  if (options.dtype && IsElementwise(operand) && array.spec.dtype != DType::kInt8)
    array = Convert(array, *options.dtype);
  if (operand == kX) array.spec.quant_scale = options.quant_scale;
  wire::Describe(array.spec, tensor);
  tensor.set_data(std::move(array.data));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<int64_t>> LoadLengths(const std::string& path, TensorReader& reader) {
  NORMD_ASSIGN_OR_RETURN(const Array array, reader.Read(path, kLengths));
  std::vector<int64_t> lengths;
  for (int64_t i = 0; i < array.spec.Elements(); ++i) {
    const double value = LoadElement(array.data.data(), array.spec.dtype, array.spec.Offset(i));
    if (value != std::trunc(value) || std::abs(value) > 0x1p53)
      return Invalid(path, ": lengths holds ", value, "; expected whole numbers");
    lengths.push_back(static_cast<int64_t>(value));
  }
  if (array.spec.shape.size() == 1 && !lengths.empty()) return lengths;
  return Invalid(path, ": lengths has shape ", ToString(array.spec.shape), "; expected [N]");
}

// The sum comes only if it is listed, and then so must the usual outputs be.
void AskForSum(const Descriptor& norm, v1::ForwardRequest& request) {
  for (const Operand output : {kY, kSum, kSavedInvVarianceOut})
    request.add_outputs(wire::ToProto(output));
  if (norm.kind != Kind::kRms) request.add_outputs(v1::OUTPUT_SAVED_MEAN);
  if (!request.has_running_mean() || norm.mode != Mode::kTraining) return;
  request.add_outputs(v1::OUTPUT_RUNNING_MEAN);
  request.add_outputs(v1::OUTPUT_RUNNING_VARIANCE);
}

template <typename Shards>
absl::Status LoadShards(const std::vector<std::string>& paths, TensorReader& reader,
                        Shards& shards) {
  for (const std::string& path : paths) {
    NORMD_ASSIGN_OR_RETURN(const Array read, reader.Read(path, kShardOut));
    if (read.spec.shape.size() != 2 || read.spec.shape[1] != 3) {
      return Invalid(path, " has shape ", ToString(read.spec.shape),
                     "; expected three values for each statistic, as normctl writes it");
    }
    const Array array = Convert(read, DType::kFloat64);
    wire::ToProto({reinterpret_cast<const Partial*>(array.data.data()),
                   static_cast<size_t>(array.spec.shape[0])},
                  *shards.Add());
  }
  return absl::OkStatus();
}

}  // namespace

client::Options Options::ClientOptions() const {
  client::Options options = connection;
  // Rounded up, because zero would mean no limit.
  options.timeout =
      std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(timeout_seconds));
  return options;
}

template <typename Request>
absl::Status BuildRequest(const Options& options, Request& request) {
  *request.mutable_norm() = wire::ToProto(options.norm);
  TensorReader reader;
  NORMD_ASSIGN_OR_RETURN(const Paths paths, InputPaths(options, request, reader));
  if (wire::FindField(request, kDy) != nullptr && paths[kDy].empty())
    return Invalid("--dy is required, unless the file of x also holds dy");
  for (const Operand operand : InputOperands()) {
    if (operand == kLengths || (operand != kX && paths[operand].empty())) continue;
    NORMD_RETURN_IF_ERROR(
        LoadTensor(options, operand, paths[operand], reader, *wire::AddTensor(request, operand)));
  }
  std::vector<int64_t> lengths = options.lengths;
  if (lengths.empty() && !paths[kLengths].empty()) {
    NORMD_ASSIGN_OR_RETURN(lengths, LoadLengths(paths[kLengths], reader));
  }
  request.mutable_lengths()->Add(lengths.begin(), lengths.end());
  if constexpr (std::is_same_v<Request, v1::ForwardRequest>) {
    if (!paths[kSum].empty()) AskForSum(options.norm, request);
  }
  if constexpr (requires { request.moments(); }) {
    NORMD_RETURN_IF_ERROR(LoadShards(options.moments, reader, *request.mutable_moments()));
  }
  if constexpr (requires { request.gradient_sums(); }) {
    NORMD_RETURN_IF_ERROR(
        LoadShards(options.gradient_sums, reader, *request.mutable_gradient_sums()));
    // A gradient that is to be saved is asked for even without its input.
    request.add_outputs(v1::OUTPUT_DX);
    for (const auto& [in, out] :
         {std::pair{kScale, kDscale}, {kBias, kDbias}, {kResidual, kDresidual}}) {
      if (!paths[in].empty() || !paths[out].empty()) request.add_outputs(wire::ToProto(out));
    }
    const bool small_addend =
        request.has_addend() && !std::ranges::equal(request.addend().shape(), request.x().shape());
    if (small_addend || !paths[kDaddend].empty()) request.add_outputs(v1::OUTPUT_DADDEND);
  }
  if constexpr (requires { request.sync(); }) {
    if (options.sync) *request.mutable_sync() = *options.sync;
  }
  return absl::OkStatus();
}

template absl::Status BuildRequest(const Options&, v1::ForwardRequest&);
template absl::Status BuildRequest(const Options&, v1::BackwardRequest&);
template absl::Status BuildRequest(const Options&, v1::ComputeMomentsRequest&);
template absl::Status BuildRequest(const Options&, v1::ComputeGradientSumsRequest&);

}  // namespace normd::cli
