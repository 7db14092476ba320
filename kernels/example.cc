// Group norm with SiLU on the GPU, through the kernel library alone.

#include <cuda_runtime_api.h>

#include <iostream>
#include <memory>
#include <vector>

#include "normd/kernels/cuda.h"
#include "normd/kernels/status.h"

namespace {

using DeviceMemory = std::unique_ptr<void, cudaError_t (*)(void*)>;

// Null on failure, which Launch then reports.
DeviceMemory Allocate(size_t bytes) {
  void* memory = nullptr;
  return {cudaMalloc(&memory, bytes) == cudaSuccess ? memory : nullptr, cudaFree};
}

absl::Status Run() {
  NORMD_ASSIGN_OR_RETURN(const normd::cuda::DeviceInfo device, normd::cuda::Initialize());

  normd::ProblemSpec spec{
      .norm = {.kind = normd::Kind::kGroup, .groups = 8, .activation = normd::Activation::kSilu},
      .outputs = {normd::kY}};
  spec.inputs[normd::kX] = {normd::DType::kFloat32, {2, 64, 32, 32}};
  NORMD_ASSIGN_OR_RETURN(const normd::Problem problem, normd::Problem::Create(spec));
  NORMD_ASSIGN_OR_RETURN(const normd::cuda::Plan plan, normd::cuda::Plan::Create(problem, device));

  std::vector<float> values(problem.elements());
  for (size_t i = 0; i < values.size(); ++i) values[i] = i % 2 == 0 ? 7 : 3;
  const size_t bytes = problem.spec(normd::kY).Bytes();
  const DeviceMemory x = Allocate(bytes);
  const DeviceMemory y = Allocate(bytes);
  const DeviceMemory workspace = Allocate(plan.workspace_bytes());
  cudaMemcpy(x.get(), values.data(), bytes, cudaMemcpyHostToDevice);

  const auto buffers = normd::Buffers().Set(normd::kX, x.get()).Set(normd::kY, y.get());
  NORMD_RETURN_IF_ERROR(plan.Launch(buffers, workspace.get(), /*stream=*/nullptr));

  const cudaError_t error = cudaMemcpy(values.data(), y.get(), bytes, cudaMemcpyDeviceToHost);
  if (error != cudaSuccess) return absl::InternalError(cudaGetErrorString(error));
  std::cout << plan.Describe() << "\ny starts with " << values[0] << ", " << values[1] << '\n';
  return absl::OkStatus();
}

}  // namespace

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
