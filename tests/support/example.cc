#include "tests/support/example.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "normd/kernels/elements.h"

namespace normd::test {
namespace {

uint64_t Mix(uint64_t seed, int64_t index) {
  uint64_t bits =
      (seed + 1) * 0xd1342543de82ef95U + static_cast<uint64_t>(index) * 0x9e3779b97f4a7c15U;
  for (int round = 0; round < 2; ++round) bits = (bits ^ (bits >> 31)) * 0xbf58476d1ce4e5b9U;
  return bits ^ (bits >> 29);
}

double Unit(const TensorSpec& spec) { return spec.dtype == DType::kInt8 ? spec.quant_scale : 1; }

bool Meets(const TensorSpec& spec, double actual, double expected, double allowance) {
  if (spec.dtype == DType::kInt8) {
    if (std::isnan(expected)) return actual == 0;
    expected = std::clamp(expected, -127 * spec.quant_scale, 127 * spec.quant_scale);
  }
  if (std::isnan(expected)) return std::isnan(actual);
  if (std::isinf(expected)) return !std::isfinite(actual);
  const double bound = reference::Ulp(spec.dtype, expected) * Unit(spec) + allowance;
  if (spec.dtype == DType::kFloat16 && std::abs(expected) + bound > 65504 &&
      actual == expected * INFINITY)
    return true;
  return std::abs(actual - expected) <= bound;
}

}  // namespace

Filler Noise(uint64_t seed, double mean, double deviation) {
  return [=](int64_t index) {
    const uint64_t bits = Mix(seed, index);
    constexpr uint64_t kMask = (1 << 21) - 1;
    const auto sum =
        static_cast<double>((bits & kMask) + (bits >> 21 & kMask) + (bits >> 42 & kMask));
    return mean + deviation * (sum / kMask - 1.5) * 2;
  };
}

Filler Uniform(uint64_t seed, double low, double high) {
  return [=](int64_t index) {
    return low + (high - low) * static_cast<double>(Mix(seed, index) >> 11) * 0x1p-53;
  };
}

HostTensor HostTensor::Make(const TensorSpec& spec, const Filler& fill) {
  HostTensor tensor{spec, std::string(spec.Bytes(), '\xff')};
  const int64_t elements = spec.Elements();
  for (int64_t i = 0; i < elements; ++i) tensor.Set(i, fill(i));
  return tensor;
}

double HostTensor::Get(int64_t index) const {
  return LoadElement(bytes.data(), spec.dtype, spec.Offset(index)) * Unit(spec);
}

void HostTensor::Set(int64_t index, double value) {
  StoreElement(bytes.data(), spec.dtype, spec.Offset(index), value / Unit(spec));
}

reference::Array HostTensor::Values() const {
  reference::Array array{spec.shape, std::vector<double>(spec.Elements())};
  for (size_t i = 0; i < array.values.size(); ++i) array.values[i] = Get(static_cast<int64_t>(i));
  return array;
}

Example& Example::Set(Operand operand, const TensorSpec& tensor, const Filler& fill) {
  return Set(operand, HostTensor::Make(tensor, fill));
}

Example& Example::Set(Operand operand, const HostTensor& tensor) {
  spec.inputs[operand] = tensor.spec;
  inputs[operand] = tensor;
  return *this;
}

Example& Example::Remove(Operand operand) {
  spec.inputs[operand].reset();
  inputs.erase(operand);
  return *this;
}

Example& Example::Affine(const Dims& shape, DType dtype) {
  return Set(kScale, {dtype, shape}, Noise(101, 1, 0.5))
      .Set(kBias, {dtype, shape}, Noise(102, 0, 0.5));
}

Example& Example::Pad(const std::vector<int64_t>& lengths) {
  const Dims shape = inputs.at(kX).spec.shape;
  const size_t axis = spec.norm.layout == Layout::kChannelsLast ? 1 : 2;
  const int64_t inner = TensorSpec{.shape = {shape.begin() + axis + 1, shape.end()}}.Elements();
  for (auto& [operand, tensor] : inputs) {
    const int64_t elements = tensor.spec.Elements();
    // An element that is broadcast may be real somewhere else.
    if (ShapeOf(operand) == OperandShape::kParameter || tensor.spec.shape != shape ||
        std::ranges::count(tensor.spec.strides, 0) > 0) {
      continue;
    }
    for (int64_t i = 0; i < elements; ++i) {
      if (i / inner % shape[axis] >= lengths[i / (elements / shape[0])]) tensor.Set(i, NAN);
    }
  }
  return Set(kLengths, {DType::kInt64, {std::ssize(lengths)}},
             [&](int64_t i) { return static_cast<double>(lengths[i]); });
}

Example& Example::Backward(uint64_t seed) { return Backward(inputs.at(kX).spec, Noise(seed)); }

Example& Example::Backward(const TensorSpec& dy, const Filler& fill) {
  HostTensor gradient = HostTensor::Make(dy, fill);
  if (spec.norm.activation != Activation::kNone) {
    for (const int64_t index : Expected().near_kink) gradient.Set(index, 0);
  }
  spec.pass = Pass::kBackward;
  return Set(kDy, gradient);
}

Example& Example::Saved() {
  Example forward = *this;
  forward.spec.pass = Pass::kForward;
  const reference::Result result = forward.Expected();
  const DType dtype =
      inputs.at(kX).spec.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
  const auto send = [&](Operand in, Operand out) {
    const reference::Array& array = result.outputs.at(out).array;
    Set(in, {dtype, array.shape}, [&](int64_t i) { return array.values[i]; });
  };
  if (spec.norm.kind != Kind::kRms) send(kSavedMean, kSavedMeanOut);
  send(kSavedInvVariance, kSavedInvVarianceOut);
  return Remove(kRunningMean).Remove(kRunningVariance);
}

reference::Result Example::Expected() const {
  reference::Inputs arrays;
  for (const auto& [operand, tensor] : inputs) arrays[operand] = tensor.Values();
  return reference::Compute(spec, arrays, inputs.at(kX).spec.dtype == DType::kFloat64);
}

std::string Example::Describe() const {
  const Descriptor& norm = spec.norm;
  std::string text = absl::StrCat(
      Name(spec.pass), " ", Name(norm.kind), norm.layout == Layout::kChannelsLast ? " last" : "",
      norm.mode == Mode::kInference ? " inference" : "", " groups=", norm.groups,
      " axes=", ToString(norm.axes), " activation=", static_cast<int>(norm.activation));
  if (norm.scale_offset != 0) absl::StrAppend(&text, " scale_offset=", norm.scale_offset);
  if (norm.output_dtype) absl::StrAppend(&text, " to ", Name(*norm.output_dtype));
  for (const auto& [operand, tensor] : inputs) {
    absl::StrAppend(&text, " ", Name(operand), "=", Name(tensor.spec.dtype),
                    ToString(tensor.spec.shape),
                    tensor.spec.strides.empty() ? "" : ToString(tensor.spec.strides));
  }
  for (const Operand output : spec.outputs) absl::StrAppend(&text, " >", Name(output));
  return text;
}

Example MakeExample(Kind kind, Layout layout, DType dtype, Dims shape, const Filler& fill,
                    int64_t groups) {
  if (layout == Layout::kChannelsLast)
    std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
  Example example{.spec = {.norm = {.kind = kind, .layout = layout, .groups = groups}}};
  example.Set(kX, {dtype, shape, {}, dtype == DType::kInt8 ? 0.03 : 0}, fill);
  return example;
}

absl::Status Check(const reference::Result& expected, const Tensors& outputs) {
  for (const Operand output : expected.promised) {
    if (!outputs.contains(output))
      return absl::InternalError(absl::StrCat(Name(output), " is missing"));
  }
  for (const auto& [operand, tensor] : outputs) {
    const auto found = expected.outputs.find(operand);
    if (found == expected.outputs.end() || !expected.promised.contains(operand))
      return absl::InternalError(absl::StrCat("unexpected ", Name(operand)));
    const reference::Expectation& wanted = found->second;
    if (tensor.spec.shape != wanted.array.shape) {
      return absl::InternalError(absl::StrCat(Name(operand), " has shape ",
                                              ToString(tensor.spec.shape), ", not ",
                                              ToString(wanted.array.shape)));
    }
    for (size_t i = 0; i < wanted.array.values.size(); ++i) {
      const double actual = tensor.Get(static_cast<int64_t>(i));
      // A mean over an infinity may be either that or NaN.
      const bool either = (operand == kSavedMeanOut || operand == kRunningMeanOut) &&
                          !std::isfinite(actual) && !std::isfinite(wanted.array.values[i]);
      if (either || Meets(tensor.spec, actual, wanted.array.values[i], wanted.allowance[i]))
        continue;
      return absl::InternalError(
          absl::StrFormat("%s[%d] is %.17g, not %.17g within %.3g and an ulp", Name(operand), i,
                          actual, wanted.array.values[i], wanted.allowance[i]));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckSameBits(const Tensors& a, const Tensors& b) {
  if (a.empty() || a.size() != b.size()) return absl::InternalError("the sets of outputs differ");
  for (const auto& [operand, tensor] : a) {
    const auto other = b.find(operand);
    if (other == b.end() || other->second.bytes != tensor.bytes) {
      return absl::InternalError(absl::StrCat(Name(operand), " differs"));
    }
  }
  return absl::OkStatus();
}

}  // namespace normd::test
