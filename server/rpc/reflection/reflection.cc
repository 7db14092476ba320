#include <google/protobuf/descriptor.pb.h>

#include "grpc/reflection/v1/reflection.pb.h"
#include "grpc/reflection/v1alpha/reflection.pb.h"
#include "server/base/quote.h"
#include "server/rpc/services.h"
#include "wire/codec.h"

namespace normd::rpc {
namespace {

using google::protobuf::FileDescriptor;
// The two versions are the same on the wire.
using Query = grpc::reflection::v1::ServerReflectionRequest;
using Response = grpc::reflection::v1::ServerReflectionResponse;

void AddWithImports(const FileDescriptor& file, std::set<const FileDescriptor*>& added,
                    Response& response) {
  if (!added.insert(&file).second) return;
  google::protobuf::FileDescriptorProto description;
  file.CopyTo(&description);
  response.mutable_file_descriptor_response()->add_file_descriptor_proto(
      description.SerializeAsString());
  for (int i = 0; i < file.dependency_count(); ++i)
    AddWithImports(*file.dependency(i), added, response);
}

absl::Status Answer(const Router& router, const Query& request, Response& response) {
  const auto& pool = *google::protobuf::DescriptorPool::generated_pool();
  const auto give = [&](const FileDescriptor* file, const std::string& name) {
    if (file == nullptr) return absl::NotFoundError("this server does not know " + Quote(name));
    std::set<const FileDescriptor*> added;
    AddWithImports(*file, added, response);
    return absl::OkStatus();
  };
  switch (request.message_request_case()) {
    case Query::kListServices:
      for (const std::string& service : router.services())
        response.mutable_list_services_response()->add_service()->set_name(service);
      return absl::OkStatus();
    case Query::kFileByFilename:
      return give(pool.FindFileByName(request.file_by_filename()), request.file_by_filename());
    case Query::kFileContainingSymbol:
      return give(pool.FindFileContainingSymbol(request.file_containing_symbol()),
                  request.file_containing_symbol());
    case Query::kFileContainingExtension:
      return absl::NotFoundError("no message of this server has extensions");
    case Query::kAllExtensionNumbersOfType: {
      const std::string& type = request.all_extension_numbers_of_type();
      if (pool.FindMessageTypeByName(type) == nullptr) return give(nullptr, type);
      response.mutable_all_extension_numbers_response()->set_base_type_name(type);
      return absl::OkStatus();
    }
    case Query::MESSAGE_REQUEST_NOT_SET:
      break;
  }
  return absl::UnimplementedError("the request asks for nothing that this server knows");
}

class Reflection : public Reactor {
 public:
  explicit Reflection(const Router& router) : router_(router) {}

 private:
  void OnReadDone(bool ok) override {
    if (!ok) return Finish(absl::OkStatus());
    Response response;
    Query& request = *response.mutable_original_request();
    absl::Status status = TakeMessage(request);
    if (!status.ok()) return Finish(status);
    response.set_valid_host(request.host());
    if (status = Answer(router_, request, response); !status.ok()) {
      response.mutable_error_response()->set_error_code(static_cast<int>(status.code()));
      response.mutable_error_response()->set_error_message(std::string(status.message()));
    }
    StartWrite(wire::Serialize(response, {}));
  }

  void OnWriteDone(bool ok) override { ok ? StartRead() : Finish(absl::CancelledError()); }

  void OnDrain() override { Abort(absl::UnavailableError("the server is stopping")); }

  const Router& router_;
};

}  // namespace

void AddReflection(Router& router) {
  for (const auto* request :
       {Query::descriptor(), grpc::reflection::v1alpha::ServerReflectionRequest::descriptor()}) {
    router.Add(std::string(request->file()->service(0)->full_name()), "ServerReflectionInfo",
               [&router] { return std::make_shared<Reflection>(router); });
  }
}

}  // namespace normd::rpc
