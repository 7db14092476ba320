#include "bench/kernels/cases.h"

#include <algorithm>
#include <fstream>
#include <random>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "kernels/problem/layouts.h"
#include "normd/kernels/status.h"

namespace normd::bench {
namespace {

const char* Name(Layout layout) {
  return layout == Layout::kChannelsLast ? "channels_last" : "channels_first";
}

template <typename Enum, size_t kCount>
bool Parse(const std::string& text, const std::array<Enum, kCount>& values, Enum& value) {
  using bench::Name;
  using normd::Name;
  const auto* found =
      std::find_if(values.begin(), values.end(), [&](Enum one) { return text == Name(one); });
  if (found != values.end()) value = *found;
  return found != values.end();
}

bool ParseRow(const std::vector<std::string>& fields, Row& row) {
  if (fields.size() < 7) return false;
  row.name = fields[0];
  if (fields.size() > 7) row.variant = fields[7];
  for (const absl::string_view extent : absl::StrSplit(fields[4], 'x')) {
    if (!absl::SimpleAtoi(extent, &row.shape.emplace_back())) return false;
  }
  return row.shape.size() >= 2 && Parse(fields[1], kKinds, row.norm.kind) &&
         Parse(fields[2], kDTypes, row.dtype) &&
         Parse(fields[3], std::array{Layout::kChannelsFirst, Layout::kChannelsLast},
               row.norm.layout) &&
         (fields[5].empty() || absl::SimpleAtoi(fields[5], &row.norm.groups)) &&
         (fields[6].empty() || Parse(fields[6], kActivations, row.norm.activation));
}

Dims ChannelsLast(Dims dims) {
  std::rotate(dims.begin() + 1, dims.begin() + 2, dims.end());
  return dims;
}

absl::Status AddFusion(const std::string& fusion, const TensorSpec& x, bool channels_last,
                       ProblemSpec& forward) {
  if (fusion == "skip") {
    forward.inputs[kAddend] = {x.dtype, x.shape};
    forward.outputs = {kY, kSum, kSavedInvVarianceOut};
    if (forward.norm.kind != Kind::kRms) forward.outputs.push_back(kSavedMeanOut);
  } else if (fusion == "embedding" || fusion == "conv_bias") {
    Dims shape(x.shape.size(), 1);
    const size_t channel = channels_last ? shape.size() - 1 : 1;
    shape[0] = fusion == "embedding" ? x.shape[0] : 1;
    shape[channel] = x.shape[channel];
    forward.inputs[kAddend] = {x.dtype, shape};
  } else if (fusion == "per_sample" && forward.inputs[kBias]) {
    for (const Operand parameter : {kScale, kBias})
      forward.inputs[parameter]->shape = {x.shape[0], channels_last ? x.shape.back() : x.shape[1]};
  } else if (fusion == "lengths") {
    forward.inputs[kLengths] = {DType::kInt64, {x.shape[0]}};
  } else if (!fusion.empty()) {
    return Invalid("the fusion is '", fusion,
                   "'; expected skip, embedding, conv_bias, per_sample or lengths");
  }
  return absl::OkStatus();
}

// The half of a pass that comes before the ranks' exchange, or the one that comes after it.
absl::StatusOr<ProblemSpec> ShardedSpec(ProblemSpec whole, bool before) {
  const bool backward = whole.pass == Pass::kBackward;
  ProblemSpec first{.pass = backward ? Pass::kGradientSums : Pass::kMoments, .norm = whole.norm};
  for (const Operand input : InputOperands()) {
    if (Uses(first.pass, input)) first.inputs[input] = whole.inputs[input];
  }
  if (before) return first;
  NORMD_ASSIGN_OR_RETURN(const Problem problem, Problem::Create(first));
  whole.inputs[backward ? kGlobalSums : kGlobalMoments] = problem.spec(kShardOut);
  return whole;
}

}  // namespace

std::string Row::ToCsv() const {
  return absl::StrCat(
      name, ",", normd::Name(norm.kind), ",", normd::Name(dtype), ",", Name(norm.layout), ",",
      absl::StrJoin(shape, "x"), ",", norm.groups == 0 ? "" : absl::StrCat(norm.groups), ",",
      norm.activation == Activation::kNone ? "" : normd::Name(norm.activation), ",", variant);
}

absl::StatusOr<Case> MakeCase(const Row& row) {
  Case c{row.name, row.ToCsv(), {.norm = row.norm}};
  Descriptor& norm = c.forward.norm;
  const auto [variant, fusion] =
      std::pair<std::string, std::string>(absl::StrSplit(row.variant, '+'));
  const bool last_axis =
      (norm.kind == Kind::kLayer || norm.kind == Kind::kRms) && variant != "over_c";
  const bool rotates = norm.layout == Layout::kChannelsLast && !last_axis;
  TensorSpec x{row.dtype, rotates ? ChannelsLast(row.shape) : row.shape};
  TensorSpec parameter{DType::kFloat32, {last_axis ? x.shape.back() : row.shape[1]}};
  if (norm.kind == Kind::kBatchPerActivation)
    parameter.shape.assign(x.shape.begin() + 1, x.shape.end());
  norm.mode = variant == "frozen" ? Mode::kInference : Mode::kTraining;
  c.dy = x;
  if (variant == "residual") {
    c.forward.inputs[kResidual] = x;
  } else if (variant == "dy_nchw" && rotates) {
    c.dy.strides = ChannelsLast(TensorSpec{.shape = row.shape}.EffectiveStrides());
  } else if (variant == "out32" || variant == "out16") {
    norm.output_dtype = c.dy.dtype = variant == "out32" ? DType::kFloat32 : DType::kBFloat16;
  } else if (variant == "over_c") {
    norm.axes = {rotates ? -1 : 1};
    parameter.shape.resize(rotates ? 1 : x.shape.size() - 1, 1);
  } else if (variant == "adaptive" && x.shape.size() == 3) {
    parameter.shape = {x.shape[0], 1, x.shape[2]};
  } else if (variant == "qk" && x.shape.size() == 4) {
    x.strides = x.EffectiveStrides();
    x.strides[0] *= 3;
    x.strides[1] *= 3;
  } else if (!variant.empty() && variant != "frozen") {
    return Invalid(row.name, " has the variant '", variant,
                   "', which is unknown or does not suit its shape and layout");
  }
  c.forward.inputs[kX] = x;
  c.forward.inputs[kScale] = parameter;
  if (norm.kind != Kind::kRms) c.forward.inputs[kBias] = parameter;
  if (norm.kind == Kind::kBatch || norm.kind == Kind::kBatchPerActivation || variant == "frozen")
    c.forward.inputs[kRunningMean] = c.forward.inputs[kRunningVariance] = parameter;
  NORMD_RETURN_IF_ERROR(AddFusion(fusion, x, rotates, c.forward));
  return c;
}

absl::StatusOr<ProblemSpec> Case::Spec(const std::string& pass) const {
  ProblemSpec spec = forward;
  if (pass == "moments" || pass == "sums" || pass.starts_with("given_")) {
    const bool backward = pass == "sums" || pass == "given_backward";
    NORMD_ASSIGN_OR_RETURN(spec, Spec(backward ? "backward" : "forward"));
    return ShardedSpec(spec, !pass.starts_with("given_"));
  }
  if (pass == "int8") {
    spec.inputs[kX]->dtype = DType::kInt8;
    spec.inputs[kX]->quant_scale = 0.03;
    spec.norm.output_quant_scale = 0.04;
  } else if (pass == "inference") {
    spec.norm.mode = Mode::kInference;
  } else if (pass == "backward") {
    NORMD_ASSIGN_OR_RETURN(const Problem saving, Problem::Create(forward));
    spec.pass = Pass::kBackward;
    spec.norm.output_dtype.reset();
    spec.inputs[kDy] = dy;
    // After a skip, backward takes the sum as x, and dx serves as the addend's gradient too.
    if (!std::exchange(spec.outputs, {}).empty())
      spec.inputs[kX] = spec.inputs[kDsum] = std::exchange(spec.inputs[kAddend], std::nullopt);
    if (spec.norm.mode == Mode::kInference && spec.inputs[kRunningMean]) return spec;
    spec.inputs[kRunningMean] = spec.inputs[kRunningVariance] = std::nullopt;
    if (saving.has(kSavedMeanOut)) spec.inputs[kSavedMean] = saving.spec(kSavedMeanOut);
    spec.inputs[kSavedInvVariance] = saving.spec(kSavedInvVarianceOut);
  } else if (pass != "forward") {
    return Invalid("the pass is '", pass, "'; expected one that kernel_bench --help lists");
  }
  return spec;
}

absl::StatusOr<Case> ParseCase(absl::string_view line) {
  Row row{};
  if (!ParseRow(absl::StrSplit(line, ','), row))
    return Invalid("the row '", line, "' does not have the columns ", kCaseColumns);
  return MakeCase(row);
}

absl::StatusOr<std::vector<Case>> ReadCases(const std::string& path) {
  std::ifstream file(path);
  std::string line;
  if (!std::getline(file, line)) return Invalid("cannot read ", path);
  if (!absl::StrContains(line, "name,kind,dtype,layout,shape,groups,activation"))
    return Invalid(path, " does not start with the line ", kCaseColumns);
  std::vector<Case> cases;
  while (std::getline(file, line)) {
    const absl::string_view row = absl::StripAsciiWhitespace(line);
    if (row.empty()) continue;
    NORMD_ASSIGN_OR_RETURN(cases.emplace_back(), ParseCase(row));
  }
  return cases;
}

std::vector<int64_t> DrawLengths(const Problem& problem) {
  const internal::Padding& padding = problem.form().padding;
  std::mt19937_64 random(1);
  std::vector<int64_t> lengths(padding.samples);
  for (int64_t& length : lengths)
    length = padding.extent - static_cast<int64_t>(random() % (padding.extent / 2 + 1));
  return lengths;
}

int64_t MovedBytes(const Problem& problem) {
  int64_t bytes = 0;
  for (const Operand operand : internal::MovedTensors(problem.form()))
    bytes += (internal::kBroadcastSet.has(operand) ? problem.spec(operand).Elements()
                                                   : problem.elements()) *
             SizeOf(problem.form().dtype[operand]);
  return bytes;
}

}  // namespace normd::bench
