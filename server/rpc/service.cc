#include "server/rpc/service.h"

#include "normd/v1/service.grpc.pb.h"

namespace normd::rpc {
namespace {

v1::GetServerInfoResponse Describe(const engine::Engine& engine) {
  v1::GetServerInfoResponse info;
  info.set_version(NORMD_VERSION);
  for (const device::Device* device : engine.devices()) {
    v1::DeviceInfo& entry = *info.add_devices();
    entry.set_name(device->name);
    entry.set_description(device->description);
    entry.set_host_memory_bytes(static_cast<int64_t>(device->host_pool->capacity()));
    if (device->device_pool)
      entry.set_device_memory_bytes(static_cast<int64_t>(device->device_pool->capacity()));
  }
  const engine::Options& options = engine.options();
  v1::Limits& limits = *info.mutable_limits();
  limits.set_max_message_bytes(static_cast<int64_t>(options.max_message_bytes));
  limits.set_max_queued_bytes(static_cast<int64_t>(options.max_queued_bytes));
  limits.set_max_batch_bytes(static_cast<int64_t>(options.max_batch_bytes));
  limits.set_sync_timeout_seconds(Seconds(options.sync_timeout));
  for (const char* feature :
       {"forward", "backward", "float64", "int8", "strides", "sync_batch_norm"}) {
    info.add_features(feature);
  }
  return info;
}

// Registers its methods by hand, as generated code would, because that code
// cannot serve a unary method as a raw stream. A generic service could, but
// reflection would not list it.
class NormService : public grpc::Service {
 public:
  explicit NormService(const Backend& backend) : info_(Describe(backend.engine)) {
    using grpc::internal::RpcMethod;
    using grpc::internal::RpcServiceMethod;
    int index = 0;
    for (const auto& [path, method_pass] :
         {std::pair{"/normd.v1.NormService/Forward", Pass::kForward},
          {"/normd.v1.NormService/Backward", Pass::kBackward},
          {"/normd.v1.NormService/ComputeMoments", Pass::kMoments},
          {"/normd.v1.NormService/ComputeGradientSums", Pass::kGradientSums}}) {
      AddMethod(new RpcServiceMethod(path, RpcMethod::BIDI_STREAMING, nullptr));
      MarkMethodRawCallback(
          index++, new grpc::internal::CallbackBidiHandler<grpc::ByteBuffer, grpc::ByteBuffer>(
                       [backend, pass = method_pass](grpc::CallbackServerContext* context) {
                         return StartTensorCall(pass, *context, backend);
                       }));
    }
    AddMethod(new RpcServiceMethod("/normd.v1.NormService/GetServerInfo", RpcMethod::NORMAL_RPC,
                                   nullptr));
    MarkMethodCallback(
        index,
        new grpc::internal::CallbackUnaryHandler<v1::GetServerInfoRequest,
                                                 v1::GetServerInfoResponse>(
            [this, backend](grpc::CallbackServerContext* context, const auto*, auto* response) {
              *response = info_;
              backend.metrics.CountCall(std::nullopt, std::nullopt, absl::StatusCode::kOk);
              grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
              reactor->Finish(grpc::Status::OK);
              return reactor;
            }));
  }

 private:
  const v1::GetServerInfoResponse info_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeService(const Backend& backend) {
  return std::make_unique<NormService>(backend);
}

}  // namespace normd::rpc
