// A user's program for the C++ client of release eddb1be. It must build and pass unchanged against
// the server at argv[1].

#include "normd/client/client.h"

#include <array>
#include <iostream>

#include "normd/kernels/status.h"

namespace {

using namespace normd;  // NOLINT(google-build-using-namespace)

constexpr std::array<float, 2> kValues = {1, 5};

absl::Status Expect(const v1::Tensor& tensor, const std::vector<double>& expected) {
  NORMD_ASSIGN_OR_RETURN(const std::vector<double> values, client::ToValues(tensor));
  return values == expected ? absl::OkStatus() : Invalid("a tensor has other values");
}

template <typename Message>
Message Describe() {
  Message message;
  message.mutable_norm()->set_kind(v1::NORM_KIND_BATCH);
  message.mutable_norm()->set_epsilon(12);
  *message.mutable_x() = client::MakeTensor({2, 1}, kValues);
  return message;
}

absl::Status CallEachMethod(const client::Client& server) {
  NORMD_RETURN_IF_ERROR(server.GetServerInfo().status());
  NORMD_ASSIGN_OR_RETURN(const auto forward, server.Forward(Describe<v1::ForwardRequest>()));
  NORMD_RETURN_IF_ERROR(Expect(forward.y(), {-0.5, 0.5}));
  auto backward = Describe<v1::BackwardRequest>();
  *backward.mutable_dy() = backward.x();
  NORMD_ASSIGN_OR_RETURN(const auto gradients, server.Backward(backward));
  NORMD_RETURN_IF_ERROR(Expect(gradients.dx(), {-0.375, 0.375}));
  NORMD_RETURN_IF_ERROR(server.ComputeMoments(Describe<v1::ComputeMomentsRequest>()).status());
  auto sums = Describe<v1::ComputeGradientSumsRequest>();
  *sums.mutable_dy() = sums.x();
  *sums.mutable_saved_mean() = forward.saved_mean();
  *sums.mutable_saved_inv_variance() = forward.saved_inv_variance();
  NORMD_RETURN_IF_ERROR(server.ComputeGradientSums(sums).status());
  const bool refused = !server.RegisterRegion({}).ok() && !server.UnregisterRegion("none").ok();
  return refused ? absl::OkStatus() : Invalid("a region that does not exist was accepted");
}

absl::Status UseEachTransport(const client::Client& server) {
  auto message = Describe<v1::ForwardRequest>();
  const v1::Tensor x = message.x();
  message.mutable_x()->clear_data();
  client::Request request(message);
  NORMD_RETURN_IF_ERROR(request.Lend("x", x.data(), nullptr));
  NORMD_ASSIGN_OR_RETURN(const client::Reply reply, server.Call(request));
  std::array<float, 2> y{};
  NORMD_RETURN_IF_ERROR(reply.CopyTo(v1::OUTPUT_Y, y.data(), sizeof(y)));
  if (y[1] != 0.5F || reply.Find(v1::OUTPUT_Y) == nullptr || reply.Data(v1::OUTPUT_Y).empty() ||
      reply.timing().ByteSizeLong() == 0) {
    return Invalid("the reply is incomplete");
  }

  client::Stream stream = server.OpenStream();
  stream.Send({client::StreamCall{7, request, 30}});
  stream.CloseSend();
  NORMD_ASSIGN_OR_RETURN(const v1::CallStreamResponse results, stream.Receive());
  NORMD_RETURN_IF_ERROR(Expect(results.results(0).forward().y(), {-0.5, 0.5}));
  stream.Cancel();

  NORMD_ASSIGN_OR_RETURN(const v1::Tensor held, server.Upload(x, x.data()));
  NORMD_RETURN_IF_ERROR(server.Download(held.handle(), y.data(), sizeof(y)).status());
  NORMD_ASSIGN_OR_RETURN(const v1::Tensor back, server.Download(held.handle()));
  NORMD_RETURN_IF_ERROR(Expect(back, {1, 5}));
  return server.Delete(held.handle());
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  const client::Client server(argv[1], {std::chrono::seconds(30), 1, {false, "", "", "", ""}, ""});
  absl::Status status = CallEachMethod(server);
  status.Update(UseEachTransport(server));
  std::cout << status << '\n';
  return status.ok() ? 0 : 1;
}
