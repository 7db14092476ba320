#include "tests/support/backends.h"

#include "normd/kernels/cpu.h"
#include "normd/kernels/status.h"
#include "tests/support/setting.h"

#ifdef NORMD_CUDA_ENABLED
#include "tests/support/gpu.h"
#endif

namespace normd::test {
namespace {

using cuda::Tier;

absl::StatusOr<Tensors> RunOnCpu(const Backend& backend, const Example& example,
                                 const Problem& problem) {
  std::map<Operand, std::vector<char>> memory;
  Buffers buffers;
  for (const Operand operand : AllOperands()) {
    if (!problem.has(operand)) continue;
    const TensorSpec& spec = problem.spec(operand);
    const int skipped = backend.shift * SizeOf(spec.dtype);
    char* address =
        (memory[operand] = std::vector<char>(skipped + spec.Bytes(), '\xff')).data() + skipped;
    if (IsInput(operand))
      std::copy_n(example.inputs.at(operand).bytes.data(), spec.Bytes(), address);
    buffers.Set(operand, address);
  }
  std::vector<char> workspace(cpu::WorkspaceBytes(problem), '\xff');
  NORMD_RETURN_IF_ERROR(cpu::Run(problem, buffers, workspace.data(), backend.threads));
  Tensors outputs;
  for (const auto& [operand, bytes] : memory) {
    const TensorSpec& spec = problem.spec(operand);
    if (!IsInput(operand))
      outputs[operand] = {spec, std::string(bytes.end() - spec.Bytes(), bytes.end())};
  }
  return outputs;
}

}  // namespace

absl::Status GpuStatus() {
#ifdef NORMD_CUDA_ENABLED
  return Gpu().status();
#else
  return absl::UnimplementedError("built without CUDA");
#endif
}

bool GpuIsRequired() { return Setting("NORMD_REQUIRE_GPU", 0) == 1; }

int Thinned(int count) {
  return std::max(1, count / std::max(1, Setting("NORMD_TEST_THINNING", 1)));
}

absl::StatusOr<Tensors> Run(const Backend& backend, const Example& example) {
  NORMD_ASSIGN_OR_RETURN(const Problem problem, Problem::Create(example.spec));
  if (!backend.gpu) return RunOnCpu(backend, example, problem);
  NORMD_RETURN_IF_ERROR(GpuStatus());
#ifdef NORMD_CUDA_ENABLED
  NORMD_ASSIGN_OR_RETURN(const cuda::Plan plan, cuda::Plan::Create(problem, *Gpu(), backend.tier));
  const DeviceExample device(example, problem, backend.shift);
  const DeviceMemory workspace = Allocate(plan.workspace_bytes());
  NORMD_RETURN_IF_ERROR(plan.Launch(device.buffers(), workspace.get(), nullptr));
  return device.TakeOutputs();
#else
  return Tensors();
#endif
}

void BackendTest::SetUp() {
  if (!GetParam()) return;
  REQUIRE_GPU();
}

namespace {

template <typename Visit>
std::vector<Tensors> RunEach(bool gpu, const Example& example, const Visit& visit) {
  std::vector<Backend> backends = {{.gpu = gpu, .threads = 2}};
  for (const Tier tier :
       {Tier::kBlock, Tier::kCluster, Tier::kGrid, Tier::kSplit, Tier::kGeneral, Tier::kSmall}) {
    // One block would take seconds over a large problem.
    const bool too_slow = tier == Tier::kSmall && example.inputs.at(kX).spec.Elements() > (1 << 18);
    if (gpu && !too_slow) backends.push_back({.gpu = true, .tier = tier});
  }
  std::vector<Tensors> results;
  for (const Backend& backend : backends) {
    SCOPED_TRACE(
        absl::StrCat(backend.tier ? Name(*backend.tier) : "default", ": ", example.Describe()));
    auto outputs = Run(backend, example);
    if (backend.tier && absl::IsFailedPrecondition(outputs.status())) continue;
    EXPECT_OK(outputs.status());
    if (outputs.ok()) visit(results.emplace_back(*std::move(outputs)));
  }
  return results;
}

}  // namespace

std::vector<Tensors> BackendTest::RunAll(const Example& example) {
  return RunEach(GetParam(), example, [](const Tensors&) {});
}

std::vector<Tensors> BackendTest::Verify(const Example& example) {
  const reference::Result expected = example.Expected();
  return RunEach(GetParam(), example,
                 [&](const Tensors& outputs) { EXPECT_OK(Check(expected, outputs)); });
}

std::string BackendName(const testing::TestParamInfo<bool>& info) {
  return info.param ? "Gpu" : "Cpu";
}

}  // namespace normd::test
