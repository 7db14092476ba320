#include "normd/client/client.h"

#include <limits>

#include "client/cpp/connection.h"
#include "normd/kernels/elements.h"
#include "normd/kernels/status.h"
#include "wire/convert.h"

namespace normd::client {
namespace {

constexpr const char* kForward = "/normd.v1.NormService/Forward";
constexpr const char* kBackward = "/normd.v1.NormService/Backward";

template <typename Response>
absl::StatusOr<Response> Exchange(const Client::Connection& connection, const char* path,
                                  const google::protobuf::Message& request, bool stateful = false) {
  const size_t bytes = request.ByteSizeLong();
  if (bytes > std::numeric_limits<int32_t>::max()) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the request takes ", bytes, " bytes; protobuf's limit is 2 GiB"));
  }
  const grpc::Slice slice(bytes);
  std::ignore = request.SerializeWithCachedSizesToArray(const_cast<uint8_t*>(slice.begin()));
  NORMD_ASSIGN_OR_RETURN(const grpc::ByteBuffer message,
                         connection.Call(path, {&slice, 1}, stateful || IsStateful(request)));
  Response response;
  NORMD_RETURN_IF_ERROR(wire::ParseWhole(message, response));
  return response;
}

}  // namespace

Client::Client(const std::string& address, const Options& options)
    : connection_(std::make_shared<const Connection>(address, options)) {}

absl::StatusOr<v1::ForwardResponse> Client::Forward(const v1::ForwardRequest& request) const {
  return Exchange<v1::ForwardResponse>(*connection_, kForward, request);
}

absl::StatusOr<v1::BackwardResponse> Client::Backward(const v1::BackwardRequest& request) const {
  return Exchange<v1::BackwardResponse>(*connection_, kBackward, request);
}

absl::StatusOr<v1::ComputeMomentsResponse> Client::ComputeMoments(
    const v1::ComputeMomentsRequest& request) const {
  return Exchange<v1::ComputeMomentsResponse>(*connection_, "/normd.v1.NormService/ComputeMoments",
                                              request);
}

absl::StatusOr<v1::ComputeGradientSumsResponse> Client::ComputeGradientSums(
    const v1::ComputeGradientSumsRequest& request) const {
  return Exchange<v1::ComputeGradientSumsResponse>(
      *connection_, "/normd.v1.NormService/ComputeGradientSums", request);
}

absl::StatusOr<v1::GetServerInfoResponse> Client::GetServerInfo() const {
  return Exchange<v1::GetServerInfoResponse>(*connection_, "/normd.v1.NormService/GetServerInfo",
                                             v1::GetServerInfoRequest());
}

absl::StatusOr<Reply> Client::Call(const Request& request) const {
  const Request::Encoding& encoding = *request.encoding_;
  NORMD_ASSIGN_OR_RETURN(const grpc::ByteBuffer message,
                         connection_->Call(encoding.backward() ? kBackward : kForward,
                                           encoding.Buffer(), encoding.stateful));
  auto parsed = std::make_shared<Reply::Parsed>();
  const auto parse = [&](auto response) -> absl::Status {
    NORMD_ASSIGN_OR_RETURN(parsed->payloads, wire::Parse(message, *response));
    parsed->timing = response->mutable_timing();
    parsed->message = std::move(response);
    return absl::OkStatus();
  };
  NORMD_RETURN_IF_ERROR(encoding.backward() ? parse(std::make_unique<v1::BackwardResponse>())
                                            : parse(std::make_unique<v1::ForwardResponse>()));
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
