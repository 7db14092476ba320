#include <cmath>

#include "normd/kernels/status.h"
#include "server/device/device.h"

namespace normd::device {
namespace {

// x is 3, 7, 3, 7, ... and epsilon 12, so the deviation counts as 4. Then y is
// -+1/2, and with dy = x, dx is (dy - 5 - y) / 4 = -+3/8.
absl::Status RunKnown(Device& device, Stream& stream, Pass pass, int64_t length) {
  const TensorSpec tensor{DType::kFloat32, {2, 4, length}};
  const bool forward = pass == Pass::kForward;
  const Operand result = forward ? kY : kDx;
  ProblemSpec spec{
      .pass = pass, .norm = {.kind = Kind::kBatch, .epsilon = 12}, .outputs = {result}};
  spec.inputs[kX] = tensor;
  if (!forward) spec.inputs[kDy] = tensor;
  NORMD_ASSIGN_OR_RETURN(const Problem problem, Problem::Create(spec));
  NORMD_ASSIGN_OR_RETURN(const auto kernel, device.Plan(problem));
  const size_t bytes = tensor.Bytes();
  NORMD_ASSIGN_OR_RETURN(const Block memory, device.Allocate(2 * bytes + kernel->workspace_bytes));
  std::vector<float> x(tensor.Elements());
  std::vector<float> out(x.size());
  for (size_t i = 0; i < x.size(); ++i) x[i] = i % 2 == 0 ? 3 : 7;

  Buffers buffers;
  buffers.Set(kX, memory.get()).Set(kDy, memory.get()).Set(result, memory.get() + bytes);
  absl::Status failure;
  const std::atomic<bool> stop = false;
  NORMD_RETURN_IF_ERROR(
      stream.Run({.in = {{reinterpret_cast<char*>(x.data()), memory.get(), bytes}},
                  .launches = {{kernel.get(), buffers, memory.get() + 2 * bytes, &failure, &stop}},
                  .out = {{reinterpret_cast<char*>(out.data()), memory.get() + bytes, bytes}}}));
  NORMD_RETURN_IF_ERROR(failure);
  for (size_t i = 0; i < x.size(); ++i) {
    const double expected = (x[i] - 5) * (forward ? 0.25 : 0.1875);
    if (!(std::abs(out[i] - expected) < 1e-5))
      return absl::InternalError(absl::StrCat(Name(pass), " gave ", out[i], " for ", expected));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status SelfTest(Device& device) {
  NORMD_ASSIGN_OR_RETURN(const auto stream, device.NewStream(true));
  absl::Status status;
  for (const Pass pass : {Pass::kForward, Pass::kBackward}) {
    // One for the small tier, and one for the tuned kernels.
    for (const int64_t length : {64, 16384}) {
      if (status.ok()) status = RunKnown(device, *stream, pass, length);
    }
  }
  if (status.ok()) return status;
  return absl::InternalError(
      absl::StrCat(device.name, " failed its self-test: ", status.message()));
}

}  // namespace normd::device
