// Normalizes 1, 5 with the kernels and then with the server at argv[1].

#include <array>
#include <iostream>
#include <vector>

#include "normd/client/client.h"
#include "normd/kernels/cpu.h"

int main(int argc, char** argv) {
  const std::array<float, 2> x = {1, 5};
  std::array<float, 2> y{};
  normd::ProblemSpec spec{.norm = {.kind = normd::Kind::kLayer, .epsilon = 12},
                          .outputs = {normd::kY}};
  spec.inputs[normd::kX] = {normd::DType::kFloat32, {2}};
  const normd::Problem problem = normd::Problem::Create(spec).value();
  std::vector<char> workspace(normd::cpu::WorkspaceBytes(problem));
  const auto buffers = normd::Buffers().Set(normd::kX, x.data()).Set(normd::kY, y.data());
  if (argc != 2 || !normd::cpu::Run(problem, buffers, workspace.data()).ok()) return 1;

  normd::v1::ForwardRequest request;
  request.mutable_norm()->set_kind(normd::v1::NORM_KIND_LAYER);
  request.mutable_norm()->set_epsilon(12);
  *request.mutable_x() = normd::client::MakeTensor({2}, x);
  const auto response = normd::client::Client(argv[1]).Forward(request).value();
  std::cout << y[1] << ' ' << normd::client::ToValues(response.y()).value()[1] << '\n';
}
