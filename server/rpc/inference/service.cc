#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "server/rpc/call_service.h"
#include "server/rpc/inference/models.h"
#include "server/rpc/services.h"

namespace normd::rpc {
namespace {

namespace oip = inference::oip;
using inference::Model;
using CallPtr = UnaryCall::Ptr;

// Adds the method that `Request` is named after. It is answered at once, by fill(request,
// response).
template <typename Request, typename Response, typename Fill>
void AddQuestion(CallService& service, const Fill& fill) {
  const std::string method(absl::StripSuffix(Request::descriptor()->name(), "Request"));
  service.AddUnary(method, WithRequest<Request>([fill](const CallPtr& call, const auto& request) {
                     Response response;
                     call->Answer(fill(request, response), response);
                   }));
}

void AddServerMethods(CallService& service, const Health& health) {
  AddQuestion<oip::ServerLiveRequest, oip::ServerLiveResponse>(service, [&](auto&, auto& response) {
    response.set_live(health.live());
    return absl::OkStatus();
  });
  AddQuestion<oip::ServerReadyRequest, oip::ServerReadyResponse>(
      service, [&](auto&, auto& response) {
        response.set_ready(health.ready());
        return absl::OkStatus();
      });
  AddQuestion<oip::ServerMetadataRequest, oip::ServerMetadataResponse>(
      service, [](auto&, auto& response) {
        response.set_name("normd");
        response.set_version(NORMD_VERSION);
        for (const char* extension : {"model_configuration", "statistics", "parameters",
                                      "system_shared_memory", "cuda_shared_memory"})
          response.add_extensions(extension);
        return absl::OkStatus();
      });
}

void AddModelMethods(CallService& service, const Health& health) {
  const auto models = std::make_shared<inference::Models>();
  service.AddTensorCall("ModelInfer", [models](const grpc::ByteBuffer& message, Decoded& decoded) {
    return Decode(*models, message, decoded);
  });
  const auto find = [models](auto& query) { return models->Find(query.name(), query.version()); };
  AddQuestion<oip::ModelReadyRequest, oip::ModelReadyResponse>(
      service, [find, &health](auto& request, auto& response) {
        response.set_ready(health.ready() && find(request).ok());
        return absl::OkStatus();
      });
  AddQuestion<oip::ModelMetadataRequest, oip::ModelMetadataResponse>(
      service, [find](auto& request, auto& response) {
        const auto model = find(request);
        if (model.ok()) (*model)->Describe(response);
        return model.status();
      });
  AddQuestion<oip::ModelConfigRequest, oip::ModelConfigResponse>(
      service, [find](auto& request, auto& response) {
        const auto model = find(request);
        if (model.ok()) (*model)->Describe(*response.mutable_config());
        return model.status();
      });
  AddQuestion<oip::ModelStatisticsRequest, oip::ModelStatisticsResponse>(
      service, [models, find](auto& request, auto& response) {
        for (const Model& model : models->all()) {
          if (request.name().empty() || request.name() == model.name)
            model.Describe(*response.add_model_stats());
        }
        return request.name().empty() ? absl::OkStatus() : find(request).status();
      });
  AddQuestion<oip::RepositoryIndexRequest, oip::RepositoryIndexResponse>(
      service, [models](auto&, auto& response) {
        for (const Model& model : models->all()) {
          auto& entry = *response.add_models();
          entry.set_name(model.name);
          entry.set_version("1");
          entry.set_state("READY");
        }
        return absl::OkStatus();
      });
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

void AddInferenceService(Backend& backend, const Health& health, Router& router) {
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

}  // namespace normd::rpc
