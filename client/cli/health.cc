#include <iostream>

#include "client/cli/commands.h"
#include "client/cpp/connection.h"
#include "grpc/health/v1/health.pb.h"
#include "normd/kernels/status.h"

namespace normd::cli {

absl::Status RunHealth(const Options& options) {
  using Response = grpc::health::v1::HealthCheckResponse;
  grpc::health::v1::HealthCheckRequest request;
  request.set_service(options.liveness ? "liveness" : "readiness");
  const client::Client::Connection connection(options.server, options.ClientOptions());
  NORMD_ASSIGN_OR_RETURN(const grpc::ByteBuffer message,
                         connection.Call("/grpc.health.v1.Health/Check",
                                         wire::Serialize(request, {}), /*stateful=*/false));
  Response response;
  NORMD_RETURN_IF_ERROR(wire::ParseWhole(message, response));
  const std::string name(Response::ServingStatus_Name(response.status()));
  std::cout << (options.json ? R"({"status": ")" + name + R"("})" : name) << '\n';
  if (response.status() == Response::SERVING) return absl::OkStatus();
  return absl::UnavailableError(options.server +
                                (options.liveness ? " is not live" : " is not ready"));
}

}  // namespace normd::cli
