#include "normd/client/client.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <limits>

#include "normd/kernels/elements.h"
#include "normd/kernels/status.h"
#include "normd/v1/service.grpc.pb.h"
#include "wire/convert.h"

namespace normd::client {

struct Client::Connection {
  using Stub = v1::NormService::Stub;

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request) const {
    // gRPC would abort the process.
    if (const size_t bytes = request.ByteSizeLong(); bytes > std::numeric_limits<int32_t>::max()) {
      return absl::ResourceExhaustedError(
          absl::StrCat("the request takes ", bytes, " bytes; protobuf's limit is 2 GiB"));
    }
    grpc::ClientContext context;
    if (options.timeout.count() > 0)
      context.set_deadline(std::chrono::system_clock::now() + options.timeout);
    Response response;
    const grpc::Status status = (stub.get()->*method)(&context, request, &response);
    if (status.ok()) return response;
    const auto code = static_cast<absl::StatusCode>(status.error_code());
    const bool unreachable = code == absl::StatusCode::kUnavailable;
    return absl::Status(code, absl::StrCat(unreachable ? address + " is unavailable: " : "",
                                           status.error_message()));
  }

  std::string address;
  Options options;
  std::unique_ptr<Stub> stub;
};

Client::Client(const std::string& address, const Options& options) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  // Otherwise all clients of one address would share a socket.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  connection_ = std::make_shared<const Connection>(
      Connection{address, options,
                 v1::NormService::NewStub(grpc::CreateCustomChannel(
                     address, grpc::InsecureChannelCredentials(), arguments))});
}

absl::StatusOr<v1::ForwardResponse> Client::Forward(const v1::ForwardRequest& request) const {
  return connection_->Call(&Connection::Stub::Forward, request);
}

absl::StatusOr<v1::BackwardResponse> Client::Backward(const v1::BackwardRequest& request) const {
  return connection_->Call(&Connection::Stub::Backward, request);
}

absl::StatusOr<v1::ComputeMomentsResponse> Client::ComputeMoments(
    const v1::ComputeMomentsRequest& request) const {
  return connection_->Call(&Connection::Stub::ComputeMoments, request);
}

absl::StatusOr<v1::ComputeGradientSumsResponse> Client::ComputeGradientSums(
    const v1::ComputeGradientSumsRequest& request) const {
  return connection_->Call(&Connection::Stub::ComputeGradientSums, request);
}

absl::StatusOr<v1::GetServerInfoResponse> Client::GetServerInfo() const {
  return connection_->Call(&Connection::Stub::GetServerInfo, v1::GetServerInfoRequest());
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
