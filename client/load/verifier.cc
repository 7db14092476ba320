#include "client/load/verifier.h"

#include <cmath>

#include "kernels/op/activations.h"
#include "normd/kernels/cpu.h"
#include "normd/kernels/elements.h"
#include "normd/kernels/status.h"
#include "wire/convert.h"

namespace normd::load {
namespace {

using Arrays = std::map<Operand, cli::Array>;

absl::StatusOr<ProblemSpec> SpecOf(const Message& any, Buffers& buffers) {
  return std::visit(
      [&](const auto& message) -> absl::StatusOr<ProblemSpec> {
        ProblemSpec spec{.pass = any.index() == 0 ? Pass::kForward : Pass::kBackward};
        NORMD_ASSIGN_OR_RETURN(spec.norm, wire::FromProto(message.norm()));
        for (const Operand operand : InputOperands()) {
          const v1::Tensor* tensor = wire::FindTensor(message, operand);
          if (tensor == nullptr) continue;
          NORMD_ASSIGN_OR_RETURN(spec.inputs[operand], wire::FromProto(*tensor, Name(operand)));
          buffers.Set(operand, tensor->data().data());
        }
        if (message.lengths_size() > 0) {
          spec.inputs[kLengths] = {DType::kInt64, {message.lengths_size()}};
          buffers.Set(kLengths, message.lengths().data());
        }
        return spec;
      },
      any);
}

absl::StatusOr<Arrays> Compute(const ProblemSpec& spec, Buffers buffers) {
  NORMD_ASSIGN_OR_RETURN(const Problem problem, Problem::Create(spec));
  Arrays outputs;
  for (const Operand operand : OutputOperands()) {
    if (!problem.has(operand)) continue;
    outputs[operand] = {problem.spec(operand), std::string(problem.spec(operand).Bytes(), 0)};
    buffers.Set(operand, outputs[operand].data.data());
  }
  std::vector<char> workspace(cpu::WorkspaceBytes(problem));
  NORMD_RETURN_IF_ERROR(cpu::Run(problem, buffers, workspace.data(), 1));
  return outputs;
}

absl::Status AvoidKinks(ProblemSpec spec, const Buffers& buffers, v1::Tensor& dy) {
  if (spec.norm.activation == Activation::kNone || spec.inputs[kSavedY]) return absl::OkStatus();
  const TensorSpec gradient = *std::exchange(spec.inputs[kDy], std::nullopt);
  spec.pass = Pass::kForward;
  spec.inputs[kDsum].reset();
  spec.norm.activation = Activation::kNone;
  spec.norm.activation_alpha.reset();
  NORMD_ASSIGN_OR_RETURN(Arrays outputs, Compute(spec, buffers));
  const cli::Array& z = outputs[kY];
  for (int64_t i = 0, count = gradient.Elements(); i < count; ++i) {
    if (internal::IsNearAKink(LoadElement(z.data.data(), z.spec.dtype, i)))
      StoreElement(dy.mutable_data()->data(), gradient.dtype, i, 0);
  }
  return absl::OkStatus();
}

// Both sides round, so this allows a step of the type and twice the bound's 1e-5.
bool Close(const cli::Array& expected, const std::string& bytes, double slack) {
  if (bytes.size() != expected.data.size()) return false;
  const DType dtype = expected.spec.dtype;
  const int64_t count = std::ssize(bytes) / SizeOf(dtype);
  double largest = 0;
  for (int64_t i = 0; i < count; ++i)
    largest = std::fmax(largest, std::abs(LoadElement(expected.data.data(), dtype, i)));
  const double two_ulp = std::ldexp(2.0, -InfoOf(dtype).fraction_bits);
  for (int64_t i = 0; i < count; ++i) {
    const double want = LoadElement(expected.data.data(), dtype, i);
    const double got = LoadElement(bytes.data(), dtype, i);
    const double allowed =
        dtype == DType::kInt8 ? 1 : two_ulp * std::abs(want) + 2e-5 * (slack + largest);
    if (!(got == want || std::abs(got - want) <= allowed || (std::isnan(got) && std::isnan(want))))
      return false;
  }
  return true;
}

bool Same(std::string_view whole, const std::vector<std::string_view>& pieces) {
  for (const std::string_view piece : pieces) {
    if (!whole.starts_with(piece)) return false;
    whole.remove_prefix(piece.size());
  }
  return whole.empty();
}

}  // namespace

absl::StatusOr<Problem> ProblemOf(const Message& message) {
  Buffers buffers;
  NORMD_ASSIGN_OR_RETURN(const ProblemSpec spec, SpecOf(message, buffers));
  return Problem::Create(spec);
}

absl::StatusOr<std::unique_ptr<Verifier>> Verifier::Create(Message& message) {
  Buffers buffers;
  NORMD_ASSIGN_OR_RETURN(const ProblemSpec spec, SpecOf(message, buffers));
  if (auto* backward = std::get_if<v1::BackwardRequest>(&message))
    NORMD_RETURN_IF_ERROR(AvoidKinks(spec, buffers, *backward->mutable_dy()));
  auto verifier = std::make_unique<Verifier>();
  NORMD_ASSIGN_OR_RETURN(verifier->expected_, Compute(spec, buffers));
  return verifier;
}

bool Verifier::Check(const Outputs& outputs) {
  if (outputs.size() != expected_.size()) return false;
  std::unique_lock lock(mutex_);
  const std::shared_ptr<const Bytes> passed = passed_;
  // Until one has passed, callers take turns rather than all doing the slow check.
  if (passed) lock.unlock();
  if (passed && std::all_of(outputs.begin(), outputs.end(), [&](const auto& output) {
        return passed->contains(output.first) && Same(passed->at(output.first), output.second);
      })) {
    return true;
  }
  // Another model of device may round differently.
  const auto bytes = std::make_shared<Bytes>();
  for (const auto& [operand, pieces] : outputs) {
    for (const std::string_view piece : pieces) (*bytes)[operand] += piece;
    // A parameter's gradient can cancel, and errs by the size of its terms.
    const bool summed = operand == kDscale || operand == kDbias;
    const double terms = summed ? static_cast<double>(expected_.at(kDx).spec.Elements()) /
                                      std::max<double>(1, expected_.at(operand).spec.Elements())
                                : 1;
    if (!expected_.contains(operand) || !Close(expected_.at(operand), (*bytes)[operand], 4 * terms))
      return false;
  }
  if (!passed) passed_ = bytes;
  return true;
}

}  // namespace normd::load
