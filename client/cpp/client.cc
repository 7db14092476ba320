#include "normd/client/client.h"

#include <google/protobuf/util/field_mask_util.h>

#include "client/cpp/chunked.h"
#include "client/cpp/connection.h"
#include "normd/kernels/elements.h"
#include "normd/kernels/status.h"
#include "wire/convert.h"

namespace normd::client {
namespace {

using Attempt = Client::Connection::Attempt;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

constexpr const char* kForward = "/normd.v1.NormService/Forward";
constexpr const char* kBackward = "/normd.v1.NormService/Backward";

// A generous guess: two outputs of the shape of x, or one and its statistics.
size_t ReplyBytes(const Message& request) {
  const google::protobuf::Descriptor& type = *request.GetDescriptor();
  const google::protobuf::Reflection& fields = *request.GetReflection();
  const FieldDescriptor* placements = type.FindFieldByName("placements");
  const v1::Tensor* sent = wire::FindTensor(request, kX);
  if (sent == nullptr || placements == nullptr || fields.FieldSize(request, placements) > 0)
    return 0;
  const auto x = wire::FromProto(*sent, "x");
  const auto norm = wire::FromProto(static_cast<const v1::NormDescriptor&>(
      fields.GetMessage(request, type.FindFieldByName("norm"))));
  if (!x.ok() || !norm.ok() || !x->Validate("x").ok() || sent->values_size() > 0) return 0;
  return 2 * x->Elements() *
         std::max(SizeOf(x->dtype), SizeOf(norm->output_dtype.value_or(x->dtype)));
}

bool IsLarge(const Client::Connection& connection, const Message& request,
             const std::vector<ChunkedRequest::Input>& inputs) {
  size_t bytes = 0;
  for (const ChunkedRequest::Input& input : inputs) bytes += input.data.size();
  // The guess takes time, and the reply is seldom over 16 times as large as the request.
  if (connection.options().connections == 0 || (bytes > 0 && bytes < kMostMessageBytes / 16))
    return false;
  return std::max(bytes, ReplyBytes(request)) > kMostMessageBytes;
}

absl::StatusOr<grpc::ByteBuffer> SerializeWhole(const Message& request) {
  const size_t bytes = request.ByteSizeLong();
  NORMD_RETURN_IF_ERROR(CheckFitsMessage(bytes));
  const grpc::Slice slice(bytes);
  std::ignore = request.SerializeWithCachedSizesToArray(const_cast<uint8_t*>(slice.begin()));
  return grpc::ByteBuffer(&slice, 1);
}

template <typename Response>
absl::StatusOr<Response> Exchange(const Client::Connection& connection, const char* path,
                                  const Message& request, bool stateful = false) {
  NORMD_ASSIGN_OR_RETURN(const grpc::ByteBuffer bytes, SerializeWhole(request));
  NORMD_ASSIGN_OR_RETURN(const grpc::ByteBuffer message, connection.Call(path, bytes, stateful));
  Response response;
  NORMD_RETURN_IF_ERROR(wire::ParseWhole(message, response));
  return response;
}

void CopyWithoutData(const Message& request, Message& head) {
  google::protobuf::FieldMask mask;
  std::vector<const FieldDescriptor*> fields;
  request.GetReflection()->ListFields(request, &fields);
  for (const FieldDescriptor* field : fields) {
    if (field->message_type() != v1::Tensor::descriptor()) {
      mask.add_paths(std::string(field->name()));
      continue;
    }
    for (int i = 0; i < v1::Tensor::descriptor()->field_count(); ++i) {
      const FieldDescriptor& part = *v1::Tensor::descriptor()->field(i);
      if (part.number() != v1::Tensor::kDataFieldNumber)
        mask.add_paths(absl::StrCat(field->name(), ".", part.name()));
    }
  }
  google::protobuf::util::FieldMaskUtil::MergeMessageTo(request, mask, {}, &head);
}

template <typename Response, typename Request>
absl::StatusOr<Response> ExchangeBySize(const Client::Connection& connection, const char* path,
                                        const Request& request) {
  std::vector<ChunkedRequest::Input> inputs;
  for (const Operand operand : InputOperands()) {
    if (const v1::Tensor* tensor = wire::FindTensor(request, operand))
      inputs.push_back({Name(operand), tensor->data()});
  }
  if (!IsLarge(connection, request, inputs))
    return Exchange<Response>(connection, path, request, IsStateful(request));
  Request head;
  CopyWithoutData(request, head);
  Response response;
  NORMD_RETURN_IF_ERROR(connection.Retry(IsStateful(request), [&](const Attempt& attempt) {
    return CallInChunks(connection, attempt, {head, inputs}, response, nullptr);
  }));
  return response;
}

template <typename Response, typename Request>
absl::StatusOr<Response> ExchangeTensors(const Client::Connection& connection, const char* path,
                                         const Request& request) {
  NORMD_ASSIGN_OR_RETURN(Response response, ExchangeBySize<Response>(connection, path, request));
  NORMD_RETURN_IF_ERROR(wire::CheckApplied(wire::FieldsToApply(request), response.applied()));
  return response;
}

}  // namespace

Client::Client(const std::string& address, const Options& options)
    : connection_(std::make_shared<const Connection>(address, options)) {}

absl::StatusOr<v1::ForwardResponse> Client::Forward(const v1::ForwardRequest& request) const {
  return ExchangeTensors<v1::ForwardResponse>(*connection_, kForward, request);
}

absl::StatusOr<v1::BackwardResponse> Client::Backward(const v1::BackwardRequest& request) const {
  return ExchangeTensors<v1::BackwardResponse>(*connection_, kBackward, request);
}

absl::StatusOr<v1::ComputeMomentsResponse> Client::ComputeMoments(
    const v1::ComputeMomentsRequest& request) const {
  return ExchangeTensors<v1::ComputeMomentsResponse>(
      *connection_, "/normd.v1.NormService/ComputeMoments", request);
}

absl::StatusOr<v1::ComputeGradientSumsResponse> Client::ComputeGradientSums(
    const v1::ComputeGradientSumsRequest& request) const {
  return ExchangeTensors<v1::ComputeGradientSumsResponse>(
      *connection_, "/normd.v1.NormService/ComputeGradientSums", request);
}

absl::StatusOr<v1::GetServerInfoResponse> Client::GetServerInfo() const {
  return Exchange<v1::GetServerInfoResponse>(*connection_, "/normd.v1.NormService/GetServerInfo",
                                             v1::GetServerInfoRequest());
}

absl::StatusOr<Reply> Client::Call(const Request& request) const {
  return Call(request, Chunking::kBySize);
}

absl::StatusOr<Reply> Client::Call(const Request& request, Chunking chunking) const {
  const Request::Encoding& encoding = *request.encoding_;
  ChunkedRequest parts{*encoding.head};
  for (const auto& [name, slice] : encoding.data)
    parts.inputs.push_back(
        {name, {reinterpret_cast<const char*>(slice.begin()), slice.size()}, &slice});
  const bool chunked =
      chunking == Chunking::kAlways ||
      (chunking == Chunking::kBySize && IsLarge(*connection_, parts.head, parts.inputs));
  auto parsed = std::make_shared<Reply::Parsed>();
  const auto call = [&](auto response) {
    NORMD_RETURN_IF_ERROR(connection_->Retry(encoding.stateful, [&](const Attempt& attempt) {
      if (chunked) return CallInChunks(*connection_, attempt, parts, *response, &parsed->payloads);
      NORMD_ASSIGN_OR_RETURN(const grpc::ByteBuffer message,
                             connection_->Unary(attempt, encoding.backward() ? kBackward : kForward,
                                                encoding.Buffer()));
      NORMD_ASSIGN_OR_RETURN(parsed->payloads, wire::Parse(message, *response));
      return absl::OkStatus();
    }));
    NORMD_RETURN_IF_ERROR(wire::CheckApplied(encoding.to_apply, response->applied()));
    parsed->timing = response->mutable_timing();
    parsed->message = std::move(response);
    return absl::OkStatus();
  };
  NORMD_RETURN_IF_ERROR(encoding.backward() ? call(std::make_unique<v1::BackwardResponse>())
                                            : call(std::make_unique<v1::ForwardResponse>()));
  Reply reply;
  reply.parsed_ = std::move(parsed);
  return reply;
}

absl::Status Client::Delete(const std::string& handle) const {
  v1::DeleteRequest request;
  request.set_handle(handle);
  return Exchange<v1::DeleteResponse>(*connection_, "/normd.v1.NormService/Delete", request, true)
      .status();
}

absl::StatusOr<v1::RegisterRegionResponse> Client::RegisterRegion(
    const v1::RegisterRegionRequest& request) const {
  return Exchange<v1::RegisterRegionResponse>(*connection_, "/normd.v1.NormService/RegisterRegion",
                                              request, true);
}

absl::Status Client::UnregisterRegion(const std::string& name) const {
  v1::UnregisterRegionRequest request;
  request.set_name(name);
  return Exchange<v1::UnregisterRegionResponse>(
             *connection_, "/normd.v1.NormService/UnregisterRegion", request, true)
      .status();
}

v1::Tensor MakeTensor(absl::Span<const int64_t> shape, absl::Span<const float> values) {
  v1::Tensor tensor;
  wire::Describe({DType::kFloat32, {shape.begin(), shape.end()}}, tensor);
  tensor.set_data(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
  return tensor;
}

absl::StatusOr<std::vector<double>> ToValues(const v1::Tensor& tensor) {
  NORMD_ASSIGN_OR_RETURN(const TensorSpec spec, wire::FromProto(tensor, "tensor"));
  NORMD_RETURN_IF_ERROR(spec.Validate("tensor"));
  const bool listed = tensor.values_size() > 0;
  NORMD_RETURN_IF_ERROR(
      spec.CheckPayload("tensor", listed ? int64_t{tensor.values_size()} * SizeOf(spec.dtype)
                                         : std::ssize(tensor.data())));
  const double unit = spec.dtype == DType::kInt8 ? spec.quant_scale : 1;
  std::vector<double> values(spec.Elements());
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const int64_t offset = spec.Offset(i);
    values[i] = unit * (listed ? tensor.values(static_cast<int>(offset))
                               : LoadElement(tensor.data().data(), spec.dtype, offset));
  }
  return values;
}

}  // namespace normd::client
