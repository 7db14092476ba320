#include "normd/v1/service.pb.h"
#include "server/rpc/call_service.h"
#include "server/rpc/norm/streaming_calls.h"
#include "server/rpc/services.h"

namespace normd::rpc {
namespace {

void DescribeLimits(const Backend& backend, v1::Limits& limits) {
  const engine::Options& engine = backend.engine.options();
  limits.set_max_message_bytes(engine.max_message_bytes);
  limits.set_max_queued_bytes(engine.max_queued_bytes);
  limits.set_max_batch_bytes(engine.max_batch_bytes);
  limits.set_sync_timeout_seconds(Seconds(engine.sync_timeout));
  limits.set_max_inflight_bytes(engine.max_inflight_bytes);
  limits.set_max_output_bytes(engine.max_output_bytes == 0
                                  ? engine.max_message_bytes
                                  : std::min(engine.max_output_bytes, engine.max_message_bytes));
  limits.set_max_parked_bytes(engine.max_parked_bytes);
  limits.set_max_sync_groups(engine.max_sync_groups);
  const ArrivalGate::Options& arrival = backend.gate.options();
  limits.set_arrival_slots(arrival.slots);
  limits.set_arrival_slots_per_caller(arrival.slots_per_caller);
  limits.set_max_waiting_calls(arrival.max_waiting);
  limits.set_arrival_timeout_seconds(Seconds(arrival.timeout));
  limits.set_reply_timeout_seconds(Seconds(backend.options.reply_timeout));
  limits.set_max_streams(backend.options.max_streams);
  limits.set_max_stream_calls(backend.options.max_stream_calls);
  limits.set_max_stream_message_bytes(backend.options.max_stream_message_bytes);
  limits.set_window_bytes(backend.options.window_bytes);
  limits.set_max_connections(backend.options.max_connections);
  limits.set_max_connection_calls(backend.options.max_connection_calls);
  limits.set_max_anonymous_calls(backend.options.max_anonymous_calls);
  limits.set_identity_share(engine.identity_share);
  limits.set_max_handles(engine.store.max_handles);
  limits.set_max_resident_bytes(engine.store.max_resident_bytes);
  limits.set_handle_ttl_seconds(Seconds(engine.store.handle_ttl));
  limits.set_max_regions(engine.store.max_regions);
  limits.set_max_region_bytes(engine.store.max_region_bytes);
  limits.set_region_ttl_seconds(Seconds(engine.store.region_ttl));
}

v1::GetServerInfoResponse Describe(const Backend& backend) {
  v1::GetServerInfoResponse info;
  info.set_version(NORMD_VERSION);
  bool gpu = false;
  for (const device::Device* device : backend.engine.devices()) {
    v1::DeviceInfo& entry = *info.add_devices();
    entry.set_name(device->name);
    entry.set_description(device->description);
    entry.set_uuid(device->uuid);
    entry.set_host_memory_bytes(device->host_pool->capacity());
    if (device->device_pool) entry.set_device_memory_bytes(device->device_pool->capacity());
    gpu |= device->device_pool != nullptr;
  }
  DescribeLimits(backend, *info.mutable_limits());
  for (const char* feature : {"forward",      "backward",       "float64",
                              "int8",         "strides",        "sync_batch_norm",
                              "call_stream",  "handles",        "open_inference",
                              "chunked_call", "addend",         "dsum",
                              "lengths",      "scale_offset",   "gelu",
                              "relu6",        "hardswish",      "per_sample_parameters",
                              "saved_y",      "sync_group_norm"})
    info.add_features(feature);
  const store::Options& store = backend.engine.options().store;
  if (!store.shared_memory_prefix.empty()) info.add_features("shared_memory");
  if (store.allow_cuda_ipc && gpu) info.add_features("cuda_ipc");
  return info;
}

void Delete(const UnaryCall::Ptr& call, const v1::DeleteRequest& request) {
  call->Answer(
      call->backend().engine.storage().residents().Delete(call->identity(), request.handle()),
      v1::DeleteResponse());
}

void Register(const UnaryCall::Ptr& call, const v1::RegisterRegionRequest& request) {
  store::RegionSpec spec{.name = request.name(),
                         .offset = request.offset(),
                         .size = request.size(),
                         .device = request.device()};
  if (request.has_shared_memory()) spec.shared_memory = request.shared_memory();
  if (request.has_cuda_ipc_handle()) spec.cuda_ipc_handle = request.cuda_ipc_handle();
  call->backend().engine.storage().Register(call->caller(), std::move(spec),
                                            [call](const absl::StatusOr<store::RegionPtr>& region) {
                                              v1::RegisterRegionResponse response;
                                              if (region.ok())
                                                response.set_size((*region)->spec.size);
                                              call->Answer(region.status(), response);
                                            });
}

void Unregister(const UnaryCall::Ptr& call, const v1::UnregisterRegionRequest& request) {
  call->backend().engine.storage().Unregister(
      call->caller(), {request.name()},
      [call](const absl::Status& status) { call->Answer(status, v1::UnregisterRegionResponse()); });
}

}  // namespace

void AddNormService(Backend& backend, Router& router) {
  CallService service("normd.v1.NormService", backend, router);
  for (const Pass pass : {Pass::kForward, Pass::kBackward, Pass::kMoments, Pass::kGradientSums}) {
    service.AddTensorCall(Name(pass), [pass](const grpc::ByteBuffer& message, Decoded& decoded) {
      return Decode(pass, message, decoded);
    });
  }
  service.AddUnary("GetServerInfo",
                   WithRequest<v1::GetServerInfoRequest>(
                       [info = Describe(backend)](const UnaryCall::Ptr& call, const auto&) {
                         call->Answer(absl::OkStatus(), info);
                       }));
  service.AddCall("CallStream", NewCallStream);
  service.AddCall("ChunkedCall", ChunkedStreamFactory());
  service.AddCall("Upload", NewUpload);
  service.AddCall("Download", NewDownload);
  service.AddUnary("Delete", WithRequest<v1::DeleteRequest>(Delete));
  service.AddUnary("RegisterRegion", WithRequest<v1::RegisterRegionRequest>(Register));
  service.AddUnary("UnregisterRegion", WithRequest<v1::UnregisterRegionRequest>(Unregister));
}

}  // namespace normd::rpc
