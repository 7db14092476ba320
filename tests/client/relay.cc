// Passes one call through the C++ client, for tests/interop/test_paths.py:
//   client_relay ADDRESS METHOD <request >response

#include <iostream>

#include "normd/client/client.h"

namespace {

using normd::client::Client;

template <typename Request, typename Response>
int Relay(const Client& client, absl::StatusOr<Response> (Client::*method)(const Request&) const) {
  Request request;
  if (!request.ParseFromIstream(&std::cin)) return 2;
  const absl::StatusOr<Response> response = (client.*method)(request);
  if (!response.ok()) std::cerr << response.status().message();
  return response.ok() && response->SerializeToOstream(&std::cout) ? 0 : 1;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const Client client(argv[1]);
  const std::string_view method = argv[2];
  if (method == "Forward") return Relay(client, &Client::Forward);
  if (method == "Backward") return Relay(client, &Client::Backward);
  if (method == "ComputeMoments") return Relay(client, &Client::ComputeMoments);
  return Relay(client, &Client::ComputeGradientSums);
}
