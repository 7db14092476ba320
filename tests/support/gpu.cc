#include "tests/support/gpu.h"

#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "tests/support/setting.h"

namespace normd::test {
namespace {

absl::StatusOr<cuda::DeviceInfo> Initialize() {
  NORMD_ASSIGN_OR_RETURN(cuda::DeviceInfo info, cuda::Initialize());
  const int most = info.max_cluster_blocks;
  info.max_cluster_blocks = std::clamp(Setting("NORMD_TEST_MAX_CLUSTER_BLOCKS", most), 1, most);
  return info;
}

}  // namespace

const absl::StatusOr<cuda::DeviceInfo>& Gpu() {
  static const auto* const info = new absl::StatusOr<cuda::DeviceInfo>(Initialize());
  return *info;
}

void Must(cudaError_t error) {
  if (error == cudaSuccess) return;
  std::cout << "CUDA failed: " << cudaGetErrorString(error) << '\n' << std::flush;
  std::abort();
}

DeviceMemory Allocate(size_t bytes) {
  void* memory = nullptr;
  if (bytes > 0) {
    Must(cudaMalloc(&memory, bytes));
    Must(cudaMemset(memory, 0xff, bytes));
  }
  return {static_cast<char*>(memory), cudaFree};
}

DeviceExample::DeviceExample(const Example& example, const Problem& problem, int shift)
    : problem_(problem) {
  for (const Operand operand : AllOperands()) {
    if (!problem.has(operand)) continue;
    const TensorSpec& spec = problem.spec(operand);
    const int skipped = shift * SizeOf(spec.dtype);
    char* address =
        memory_.emplace(operand, Allocate(skipped + spec.Bytes())).first->second.get() + skipped;
    buffers_.Set(operand, address);
    if (IsInput(operand))
      Must(cudaMemcpy(address, example.inputs.at(operand).bytes.data(), spec.Bytes(),
                      cudaMemcpyDefault));
  }
  Must(cudaDeviceSynchronize());
}

absl::StatusOr<Tensors> DeviceExample::TakeOutputs() const {
  NORMD_CUDA(cudaDeviceSynchronize());
  Tensors outputs;
  for (const auto& [operand, memory] : memory_) {
    if (IsInput(operand)) continue;
    const TensorSpec& spec = problem_.spec(operand);
    std::string& bytes = (outputs[operand] = {spec, std::string(spec.Bytes(), 0)}).bytes;
    if (bytes.empty()) continue;
    NORMD_CUDA(cudaMemcpy(bytes.data(), buffers_[operand], bytes.size(), cudaMemcpyDefault));
    NORMD_CUDA(cudaMemset(buffers_[operand], 0xff, bytes.size()));
  }
  NORMD_CUDA(cudaDeviceSynchronize());
  return outputs;
}

}  // namespace normd::test
