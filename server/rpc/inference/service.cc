#include "server/rpc/inference/service.h"

#include "absl/strings/numbers.h"
#include "server/rpc/call_service.h"
#include "server/rpc/inference/infer.h"

namespace normd::rpc::inference {
namespace {

using CallPtr = UnaryCall::Ptr;

// A method that is answered at once, by fill(request, response).
template <typename Request, typename Response, typename Fill>
UnaryCall::Handler Immediate(const Fill& fill) {
  return WithRequest<Request>([fill](const CallPtr& call, const Request& request) {
    Response response;
    const absl::Status status = fill(request, response);
    call->Answer(status, response);
  });
}

void AddServerMethods(CallService& service, const Health& health) {
  service.AddUnary("ServerLive", Immediate<oip::ServerLiveRequest, oip::ServerLiveResponse>(
                                     [&](const auto&, auto& response) {
                                       response.set_live(health.live());
                                       return absl::OkStatus();
                                     }));
  service.AddUnary("ServerReady", Immediate<oip::ServerReadyRequest, oip::ServerReadyResponse>(
                                      [&](const auto&, auto& response) {
                                        response.set_ready(health.ready());
                                        return absl::OkStatus();
                                      }));
  service.AddUnary(
      "ServerMetadata",
      Immediate<oip::ServerMetadataRequest, oip::ServerMetadataResponse>(
          [](const auto&, auto& response) {
            response.set_name("normd");
            response.set_version(NORMD_VERSION);
            for (const char* extension : {"model_configuration", "statistics", "parameters",
                                          "system_shared_memory", "cuda_shared_memory"})
              response.add_extensions(extension);
            return absl::OkStatus();
          }));
}

void AddModelMethods(CallService& service, const Health& health) {
  const auto models = std::make_shared<Models>();
  service.AddTensorCall("ModelInfer", [models](const grpc::ByteBuffer& message, Decoded& decoded) {
    return Decode(*models, message, decoded);
  });
  service.AddUnary("ModelReady",
                   Immediate<oip::ModelReadyRequest, oip::ModelReadyResponse>(
                       [models, &health](const auto& request, auto& response) {
                         response.set_ready(health.ready() &&
                                            models->Find(request.name(), request.version()).ok());
                         return absl::OkStatus();
                       }));
  service.AddUnary("ModelMetadata",
                   Immediate<oip::ModelMetadataRequest, oip::ModelMetadataResponse>(
                       [models](const auto& request, auto& response) {
                         const auto model = models->Find(request.name(), request.version());
                         if (model.ok()) (*model)->Describe(response);
                         return model.status();
                       }));
  service.AddUnary("ModelConfig", Immediate<oip::ModelConfigRequest, oip::ModelConfigResponse>(
                                      [models](const auto& request, auto& response) {
                                        const auto model =
                                            models->Find(request.name(), request.version());
                                        if (model.ok())
                                          (*model)->Describe(*response.mutable_config());
                                        return model.status();
                                      }));
  service.AddUnary("ModelStatistics",
                   Immediate<oip::ModelStatisticsRequest, oip::ModelStatisticsResponse>(
                       [models](const auto& request, auto& response) {
                         for (const Model& model : models->all()) {
                           if (request.name().empty() || request.name() == model.name)
                             model.Describe(*response.add_model_stats());
                         }
                         return request.name().empty()
                                    ? absl::OkStatus()
                                    : models->Find(request.name(), request.version()).status();
                       }));
  service.AddUnary("RepositoryIndex",
                   Immediate<oip::RepositoryIndexRequest, oip::RepositoryIndexResponse>(
                       [models](const auto&, auto& response) {
                         for (const Model& model : models->all()) {
                           auto& entry = *response.add_models();
                           entry.set_name(model.name);
                           entry.set_version("1");
                           entry.set_state("READY");
                         }
                         return absl::OkStatus();
                       }));
}

std::vector<store::RegionPtr> Matching(const CallPtr& call, const std::string& name, bool cuda) {
  auto regions = call->backend().engine.storage().regions().List(call->identity());
  std::erase_if(regions, [&](const store::RegionPtr& region) {
    return (region->file == nullptr) != cuda || (!name.empty() && region->spec.name != name);
  });
  return regions;
}

// The two families of methods differ in little but their messages' names.
template <typename Register, typename Status, typename StatusResponse, typename Unregister>
void AddRegionMethods(CallService& service, const std::string& family) {
  static constexpr bool kCuda = std::is_same_v<Register, oip::CudaSharedMemoryRegisterRequest>;
  // Responses to Register and Unregister have no fields.
  using Empty = oip::SystemSharedMemoryRegisterResponse;
  service.AddUnary(family + "Register",
                   WithRequest<Register>([](const CallPtr& call, const auto& request) {
                     store::RegionSpec spec{.name = request.name(),
                                            .size = static_cast<int64_t>(request.byte_size())};
                     if constexpr (kCuda) {
                       spec.cuda_ipc_handle = request.raw_handle();
                       spec.device = absl::StrCat("cuda:", request.device_id());
                     } else {
                       spec.shared_memory = request.key();
                       spec.offset = static_cast<int64_t>(request.offset());
                     }
                     call->backend().engine.storage().Register(
                         call->caller(), std::move(spec),
                         [call](const auto& region) { call->Answer(region.status(), Empty()); });
                   }));
  service.AddUnary(
      family + "Status", WithRequest<Status>([](const CallPtr& call, const Status& request) {
        StatusResponse response;
        for (const store::RegionPtr& region : Matching(call, request.name(), kCuda)) {
          [&spec = region->spec](auto& entry) {
            entry.set_name(spec.name);
            entry.set_byte_size(spec.size);
            if constexpr (kCuda) {
              if (int index = 0;
                  absl::SimpleAtoi(spec.device.substr(spec.device.find(':') + 1), &index))
                entry.set_device_id(index);
            } else {
              entry.set_key(*spec.shared_memory);
              entry.set_offset(spec.offset);
            }
          }((*response.mutable_regions())[region->spec.name]);
        }
        const bool missing = !request.name().empty() && response.regions().empty();
        call->Answer(missing ? absl::NotFoundError("there is no such region") : absl::OkStatus(),
                     response);
      }));
  // As in Triton, a name that is unknown is no error.
  service.AddUnary(family + "Unregister",
                   WithRequest<Unregister>([](const CallPtr& call, const Unregister& request) {
                     std::vector<std::string> names;
                     for (const store::RegionPtr& region : Matching(call, request.name(), kCuda))
                       names.push_back(region->spec.name);
                     call->backend().engine.storage().Unregister(
                         call->caller(), std::move(names), [call](const absl::Status& status) {
                           call->Answer(absl::IsNotFound(status) ? absl::OkStatus() : status,
                                        Empty());
                         });
                   }));
}

}  // namespace

void AddService(Backend& backend, const Health& health, Router& router) {
  CallService service("inference.GRPCInferenceService", backend, router);
  AddServerMethods(service, health);
  AddModelMethods(service, health);
  AddRegionMethods<oip::SystemSharedMemoryRegisterRequest, oip::SystemSharedMemoryStatusRequest,
                   oip::SystemSharedMemoryStatusResponse, oip::SystemSharedMemoryUnregisterRequest>(
      service, "SystemSharedMemory");
  AddRegionMethods<oip::CudaSharedMemoryRegisterRequest, oip::CudaSharedMemoryStatusRequest,
                   oip::CudaSharedMemoryStatusResponse, oip::CudaSharedMemoryUnregisterRequest>(
      service, "CudaSharedMemory");
}

}  // namespace normd::rpc::inference
