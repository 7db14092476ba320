#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "normd/kernels/status.h"
#include "server/base/quote.h"
#include "server/rpc/inference/models.h"
#include "wire/codec.h"
#include "wire/convert.h"

namespace normd::rpc::inference {
namespace {

using google::protobuf::FieldDescriptor;
using Parameters = google::protobuf::Map<std::string, oip::InferParameter>;

// perf_analyzer cannot send a float, so any parameter may come as a string.
std::string Text(const oip::InferParameter& parameter) {
  if (parameter.has_bool_param()) return parameter.bool_param() ? "true" : "false";
  if (parameter.has_int64_param()) return absl::StrCat(parameter.int64_param());
  if (parameter.has_uint64_param()) return absl::StrCat(parameter.uint64_param());
  if (parameter.has_double_param()) return absl::StrFormat("%.17g", parameter.double_param());
  return parameter.string_param();
}

bool SetField(const FieldDescriptor& field, const std::string& text, v1::NormDescriptor& norm) {
  const google::protobuf::Reflection& fields = *v1::NormDescriptor::GetReflection();
  int64_t integer = 0;
  if (field.is_repeated()) {
    // perf_analyzer also splits its arguments at commas.
    for (const absl::string_view item :
         absl::StrSplit(text, absl::ByAnyChar("[], "), absl::SkipEmpty())) {
      if (text.size() > 256 || !absl::SimpleAtoi(item, &integer)) return false;
      fields.AddInt64(&norm, &field, integer);
    }
    return true;
  }
  if (const auto* type = field.enum_type()) {
    // "silu" for ACTIVATION_SILU; the first value's name gives the prefix.
    const std::string first(type->value(0)->name());
    const std::string name = absl::AsciiStrToUpper(text == "none" ? "unspecified" : text);
    const auto* value = type->FindValueByName(first.substr(0, first.rfind('_') + 1) + name);
    if (value == nullptr) value = type->FindValueByName(name);
    if (value != nullptr) fields.SetEnum(&norm, &field, value);
    return value != nullptr;
  }
  if (bool flag = false; field.type() == FieldDescriptor::TYPE_BOOL)
    return absl::SimpleAtob(text, &flag) && (fields.SetBool(&norm, &field, flag), true);
  if (double number = 0; field.type() == FieldDescriptor::TYPE_DOUBLE)
    return absl::SimpleAtod(text, &number) && (fields.SetDouble(&norm, &field, number), true);
  return absl::SimpleAtoi(text, &integer) && (fields.SetInt64(&norm, &field, integer), true);
}

absl::StatusOr<Descriptor> ReadDescriptor(const Model& model, const Parameters& parameters) {
  v1::NormDescriptor norm;
  norm.set_kind(wire::ToProto(Descriptor{.kind = model.kind}).kind());
  for (const auto& [name, parameter] : parameters) {
    // Triton's and KServe's clients add these by themselves.
    if (name == "priority" || name == "timeout" || name == "binary_data_output" ||
        name == "content_type" || name.starts_with("triton_") || name.starts_with("sequence_"))
      continue;
    const FieldDescriptor* field = v1::NormDescriptor::descriptor()->FindFieldByName(name);
    if (field == nullptr || name == "kind")
      return Invalid("there is no parameter ", Quote(name),
                     "; expected a field of NormDescriptor other than kind");
    if (!SetField(*field, Text(parameter), norm)) {
      return Invalid("parameter ", name, " is ", Quote(Text(parameter)), "; expected a value of ",
                     field->enum_type() ? std::string(field->enum_type()->name())
                                        : std::string(field->type_name()));
    }
  }
  return wire::FromProto(norm);
}

template <typename Number>
absl::Status ReadNumber(const Parameters& parameters, const char* key, Number& number) {
  const auto found = parameters.find(key);
  if (found == parameters.end()) return absl::OkStatus();
  const std::string text = Text(found->second);
  bool parsed = false;
  if constexpr (std::is_same_v<Number, double>) {
    parsed = absl::SimpleAtod(text, &number);
  } else {
    parsed = absl::SimpleAtoi(text, &number);
  }
  return parsed ? absl::OkStatus()
                : Invalid("parameter ", key, " is ", Quote(text), "; expected a number");
}

// Returns whether the tensor is in shared memory.
absl::StatusOr<bool> Bind(Operand operand, const Parameters& parameters, engine::Request& request) {
  const auto name = parameters.find("shared_memory_region");
  if (name == parameters.end()) return false;
  engine::RegionRef region{Text(name->second)};
  NORMD_RETURN_IF_ERROR(ReadNumber(parameters, "shared_memory_offset", region.offset));
  NORMD_RETURN_IF_ERROR(ReadNumber(parameters, "shared_memory_byte_size", region.most_bytes));
  request.bindings.push_back({operand, std::move(region)});
  return true;
}

absl::StatusOr<Operand> FindOperand(const std::string& name, bool input) {
  std::string names;
  for (const Operand operand : input ? InputOperands() : OutputOperands()) {
    // This protocol has no synchronized batch norm.
    if (ShapeOf(operand) == OperandShape::kShard) continue;
    if (name == Name(operand)) return operand;
    absl::StrAppend(&names, names.empty() ? "" : ", ", Name(operand));
  }
  return Invalid("there is no ", input ? "input " : "output ", Quote(name), "; expected one of ",
                 names);
}

absl::StatusOr<DType> FindType(Operand operand, const std::string& name) {
  static constexpr std::array kLengthTypes = {DType::kInt64};
  const bool lengths = operand == kLengths;
  for (const DType dtype : lengths ? std::span<const DType>(kLengthTypes) : kDTypes) {
    if (name == TypeName(dtype)) return dtype;
  }
  return Invalid(Name(operand), " has datatype ", Quote(name), "; expected ",
                 lengths ? "INT64" : "FP32, FP16, BF16, FP64 or INT8");
}

absl::StatusOr<engine::Payload> FromContents(const oip::InferTensorContents& contents, DType dtype,
                                             const char* name, RequestData& data) {
  const auto copy = [&](const auto& numbers) -> engine::Payload {
    return {data.made.emplace_back(std::string_view(reinterpret_cast<const char*>(numbers.data()),
                                                    numbers.size() * sizeof(numbers[0])))};
  };
  if (dtype == DType::kFloat32) return copy(contents.fp32_contents());
  if (dtype == DType::kFloat64) return copy(contents.fp64_contents());
  if (dtype == DType::kInt64) return copy(contents.int64_contents());
  if (dtype != DType::kInt8)
    return Invalid(name, " is ", Name(dtype), ", which must come in raw_input_contents");
  std::string& bytes = data.made.emplace_back();
  for (const int value : contents.int_contents()) {
    if (value < -128 || value > 127)
      return Invalid(name, " holds ", value, "; int8 takes -128 to 127");
    bytes.push_back(static_cast<char>(value));
  }
  return engine::Payload{bytes};
}

absl::Status ReadInputs(const oip::ModelInferRequest& message, RequestData& data,
                        engine::Request& request) {
  std::vector<engine::Payload>& raw = data.payloads.repeated;
  for (const std::string& bytes : message.raw_input_contents())
    raw.push_back({data.made.emplace_back(bytes)});
  size_t wanted = 0;
  for (const auto& input : message.inputs()) {
    NORMD_ASSIGN_OR_RETURN(const Operand operand, FindOperand(input.name(), /*input=*/true));
    const char* name = Name(operand);
    if (request.spec.inputs[operand]) return Invalid("input ", name, " came twice");
    NORMD_ASSIGN_OR_RETURN(const DType dtype, FindType(operand, input.datatype()));
    TensorSpec& spec = request.spec.inputs[operand].emplace();
    spec = {dtype, {input.shape().begin(), input.shape().end()}};
    NORMD_RETURN_IF_ERROR(ReadNumber(input.parameters(), "quant_scale", spec.quant_scale));
    NORMD_ASSIGN_OR_RETURN(const bool shared, Bind(operand, input.parameters(), request));
    if (input.has_contents() && (shared || !raw.empty()))
      return Invalid(name,
                     " has contents beside shared memory or raw_input_contents; expected one");
    if (shared && operand == kLengths)
      return Invalid(
          "lengths is in shared memory; expected it in the request, where it is checked");
    if (shared) continue;
    if (raw.empty()) {
      NORMD_ASSIGN_OR_RETURN(request.payloads[operand],
                             FromContents(input.contents(), spec.dtype, name, data));
    } else if (++wanted <= raw.size()) {
      request.payloads[operand] = raw[wanted - 1];
    }
  }
  if (wanted == raw.size()) return absl::OkStatus();
  return Invalid("raw_input_contents has ", raw.size(), " entries; expected ", wanted,
                 ", one for each input outside shared memory");
}

grpc::ByteBuffer Encode(const Model& model, const std::string& id, const engine::Reply& reply) {
  oip::ModelInferResponse response;
  response.set_model_name(model.name);
  response.set_model_version("1");
  response.set_id(id);
  std::vector<grpc::Slice> raw;
  for (const engine::Output& output : reply.outputs) {
    auto& tensor = *response.add_outputs();
    tensor.set_name(Name(output.operand));
    tensor.set_datatype(TypeName(output.spec.dtype));
    tensor.mutable_shape()->Add(output.spec.shape.begin(), output.spec.shape.end());
    raw.push_back(output.region ? grpc::Slice() : Lend(output, reply.lease));
    if (!output.region) continue;
    Parameters& parameters = *tensor.mutable_parameters();
    parameters["shared_memory_region"].set_string_param(output.region->name);
    parameters["shared_memory_offset"].set_int64_param(output.region->offset);
    parameters["shared_memory_byte_size"].set_int64_param(output.spec.Bytes());
  }
  return wire::Serialize(response, oip::ModelInferResponse::kRawOutputContentsFieldNumber, raw);
}

}  // namespace

absl::Status Decode(Models& models, const grpc::ByteBuffer& message, Decoded& decoded) {
  engine::Request& request = decoded.request;
  const auto data = std::make_shared<RequestData>();
  request.lease = data;
  oip::ModelInferRequest infer;
  NORMD_ASSIGN_OR_RETURN(data->payloads, wire::Parse(message, infer));
  NORMD_ASSIGN_OR_RETURN(Model * model, models.Find(infer.model_name(), infer.model_version()));
  decoded.kind = model->kind;
  request.spec.pass = model->pass;
  if (infer.id().size() > 1024)
    return Invalid("id has ", infer.id().size(), " bytes; expected at most 1024");
  NORMD_ASSIGN_OR_RETURN(request.spec.norm, ReadDescriptor(*model, infer.parameters()));
  NORMD_RETURN_IF_ERROR(ReadInputs(infer, *data, request));
  request.leased_bytes = data->bytes();
  for (const auto& output : infer.outputs()) {
    NORMD_ASSIGN_OR_RETURN(const Operand operand, FindOperand(output.name(), /*input=*/false));
    request.spec.outputs.push_back(operand);
    NORMD_RETURN_IF_ERROR(Bind(operand, output.parameters(), request).status());
  }
  decoded.encode = [model, id = infer.id()](const engine::Reply& reply, Duration decode_time) {
    model->Record(reply.timing, decode_time);
    return Encode(*model, id, reply);
  };
  return absl::OkStatus();
}

}  // namespace normd::rpc::inference
