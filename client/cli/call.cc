// The commands that make one call: forward, backward, moments, gradient-sums
// and info.

#include <google/protobuf/text_format.h>
#include <google/protobuf/util/json_util.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <random>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/cli/commands.h"
#include "client/cli/progress.h"
#include "client/files/tensor_files.h"
#include "normd/kernels/elements.h"
#include "normd/kernels/shards.h"
#include "normd/kernels/status.h"
#include "wire/convert.h"
#include "wire/shards.h"

namespace normd::cli {
namespace {

struct Result {
  std::map<Operand, Array> outputs;
  std::map<Operand, std::string> paths;  // Of the outputs that are saved.
  v1::Timing timing;
  std::string request_id;
};

template <typename Shard>
absl::Status AddShard(const Shard& shard, Result& result) {
  NORMD_ASSIGN_OR_RETURN(const std::vector<Partial> partials,
                         wire::FromProto(shard, "the response"));
  const TensorSpec spec = ShardSpec(std::ssize(partials));
  result.outputs[kShardOut] = {
      spec, std::string(reinterpret_cast<const char*>(partials.data()), spec.Bytes())};
  return absl::OkStatus();
}

template <typename Request, typename Response>
absl::StatusOr<Result> Call(const Options& options,
                            absl::StatusOr<Response> (client::Client::*method)(const Request&)
                                const) {
  Request request;
  NORMD_RETURN_IF_ERROR(BuildRequest(options, request));
  ProgressLine line;
  client::Options connection = options.ClientOptions();
  connection.on_progress = [&line](const client::Progress& progress) { line.Show(progress); };
  std::string& id = connection.request_id;
  if (id.empty()) id = absl::StrFormat("normctl-%08x", std::random_device()());
  absl::StatusOr<Response> answer = (client::Client(options.server, connection).*method)(request);
  if (const absl::Status& status = answer.status(); !status.ok())
    return absl::Status(status.code(), absl::StrCat(status.message(), " (request ", id, ")"));
  Response& response = *answer;
  Result result{.timing = response.timing(), .request_id = id};
  if constexpr (requires { response.moments(); })
    NORMD_RETURN_IF_ERROR(AddShard(response.moments(), result));
  if constexpr (requires { response.gradient_sums(); })
    NORMD_RETURN_IF_ERROR(AddShard(response.gradient_sums(), result));
  for (const Operand operand : OutputOperands()) {
    const v1::Tensor* tensor = wire::FindTensor(response, operand);
    if (tensor == nullptr) continue;
    NORMD_ASSIGN_OR_RETURN(const TensorSpec spec, wire::FromProto(*tensor, Name(operand)));
    NORMD_RETURN_IF_ERROR(spec.Validate(Name(operand)));
    NORMD_RETURN_IF_ERROR(spec.CheckPayload(Name(operand), std::ssize(tensor->data())));
    result.outputs[operand] = {spec,
                               std::move(*wire::AddTensor(response, operand)->mutable_data())};
  }
  return result;
}

absl::StatusOr<Result> Call(Pass pass, const Options& options) {
  switch (pass) {
    case Pass::kForward:
      return Call(options, &client::Client::Forward);
    case Pass::kBackward:
      return Call(options, &client::Client::Backward);
    case Pass::kMoments:
      return Call(options, &client::Client::ComputeMoments);
    default:
      return Call(options, &client::Client::ComputeGradientSums);
  }
}

// Of the finite values.
struct Summary {
  double mean = 0;
  double deviation = 0;
  double least = NAN;
  double most = NAN;
  int64_t not_finite = 0;
  std::vector<double> first;  // The first `listed` values, finite or not.
};

Summary Summarize(const Array& array, int64_t listed) {
  Summary summary;
  const int64_t elements = array.spec.Elements();
  const double unit = array.spec.dtype == DType::kInt8 ? array.spec.quant_scale : 1;
  double count = 0;
  double squares = 0;
  for (int64_t i = 0; i < elements; ++i) {
    const double value =
        unit * LoadElement(array.data.data(), array.spec.dtype, array.spec.Offset(i));
    if (i < listed) summary.first.push_back(value);
    if (!std::isfinite(value)) {
      ++summary.not_finite;
      continue;
    }
    const double gap = value - summary.mean;
    summary.mean += gap / ++count;
    squares += gap * (value - summary.mean);
    summary.least = std::fmin(summary.least, value);
    summary.most = std::fmax(summary.most, value);
  }
  summary.deviation = count > 0 ? std::sqrt(squares / count) : 0;
  return summary;
}

void PrintJson(const Result& result, std::ostream& out) {
  nlohmann::ordered_json json;
  for (const auto& [operand, array] : result.outputs) {
    const Summary summary = Summarize(array, IsElementwise(operand) ? 0 : array.spec.Elements());
    auto& entry = json[Name(operand)];
    entry = {{"dtype", Name(array.spec.dtype)},
             {"shape", std::vector<int64_t>(array.spec.shape.begin(), array.spec.shape.end())},
             {"mean", summary.mean},
             {"deviation", summary.deviation},
             {"min", summary.least},
             {"max", summary.most},
             {"not_finite", summary.not_finite}};
    if (!IsElementwise(operand)) entry["values"] = summary.first;
    if (result.paths.contains(operand)) entry["path"] = result.paths.at(operand);
  }
  const v1::Timing& timing = result.timing;
  json["request_id"] = result.request_id;
  json["timing"] = {{"device", timing.device()},
                    {"batch_size", timing.batch_size()},
                    {"decode_seconds", timing.decode_seconds()},
                    {"queue_seconds", timing.queue_seconds()},
                    {"gather_seconds", timing.gather_seconds()},
                    {"device_seconds", timing.device_seconds()}};
  out << json.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) << '\n';
}

void PrintText(const Result& result, std::ostream& out) {
  constexpr int64_t kListed = 6;
  for (const auto& [operand, array] : result.outputs) {
    const Summary summary = Summarize(array, kListed);
    std::string text = absl::StrFormat("mean %.4g, deviation %.4g, from %.4g to %.4g", summary.mean,
                                       summary.deviation, summary.least, summary.most);
    if (!IsElementwise(operand))
      text = absl::StrJoin(summary.first, " ") + (array.spec.Elements() > kListed ? " ..." : "");
    if (summary.not_finite > 0) absl::StrAppend(&text, "; ", summary.not_finite, " not finite");
    if (result.paths.contains(operand)) absl::StrAppend(&text, " -> ", result.paths.at(operand));
    out << absl::StreamFormat("%-19s %s %s: %s\n", Name(operand), Name(array.spec.dtype),
                              ToString(array.spec.shape), text);
  }
  out << absl::StreamFormat(
      "ran on %s in %.0f us, after %.0f us in the queue, in a batch of %d (request %s)\n",
      result.timing.device(), result.timing.device_seconds() * 1e6,
      result.timing.queue_seconds() * 1e6, result.timing.batch_size(), result.request_id);
}

}  // namespace

absl::Status RunCall(Pass pass, const Options& options) {
  const auto piped = [&](auto operands) {
    return std::ranges::count_if(operands, [&](Operand one) { return options.paths[one] == "-"; });
  };
  if (piped(InputOperands()) > 1 || piped(OutputOperands()) > 1)
    return Invalid("several tensors have the path -; expected at most one input and one output");
  for (const Operand operand : OutputOperands())
    NORMD_RETURN_IF_ERROR(CheckOutputName(options.paths[operand]));
  NORMD_ASSIGN_OR_RETURN(Result result, Call(pass, options));
  NORMD_ASSIGN_OR_RETURN(result.paths, Save(options, result.outputs));
  (options.json ? PrintJson : PrintText)(result,
                                         piped(OutputOperands()) > 0 ? std::cerr : std::cout);
  return absl::OkStatus();
}

absl::Status RunInfo(const Options& options) {
  NORMD_ASSIGN_OR_RETURN(const v1::GetServerInfoResponse info, options.Connect().GetServerInfo());
  if (options.json) {
    google::protobuf::util::JsonPrintOptions format;
    format.add_whitespace = true;
    format.preserve_proto_field_names = true;
    std::string json;
    if (!google::protobuf::util::MessageToJsonString(info, &json, format).ok())
      return Invalid("cannot print the response");
    std::cout << json;
    return absl::OkStatus();
  }
  const auto mib = [](int64_t bytes) { return static_cast<double>(bytes) / (1 << 20); };
  absl::PrintF("normd %s at %s\n", info.version(), options.server);
  for (const v1::DeviceInfo& device : info.devices()) {
    absl::PrintF("device    %s (%s): pools of %g MiB on the host and %g MiB on the device\n",
                 device.name(), device.description(), mib(device.host_memory_bytes()),
                 mib(device.device_memory_bytes()));
  }
  const v1::Limits& limits = info.limits();
  absl::PrintF("limits    message %g MiB, queue %g MiB, batch %g MiB, sync %g s\n",
               mib(limits.max_message_bytes()), mib(limits.max_queued_bytes()),
               mib(limits.max_batch_bytes()), limits.sync_timeout_seconds());
  for (int i = v1::Limits::kSyncTimeoutSecondsFieldNumber;
       i < v1::Limits::descriptor()->field_count(); ++i) {
    std::string value;
    google::protobuf::TextFormat::PrintFieldValueToString(
        limits, v1::Limits::descriptor()->field(i), -1, &value);
    absl::PrintF("          %s %s\n", v1::Limits::descriptor()->field(i)->name(), value);
  }
  absl::PrintF("features  %s\n", absl::StrJoin(info.features(), ", "));
  return absl::OkStatus();
}

}  // namespace normd::cli
