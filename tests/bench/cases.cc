#include "tests/bench/cases.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <fstream>
#include <numeric>
#include <random>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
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

bool ParseRow(const std::vector<std::string>& fields, Case& c) {
  if (fields.size() != 7) return false;
  c.name = fields[0];
  for (const absl::string_view extent : absl::StrSplit(fields[4], 'x')) {
    if (!absl::SimpleAtoi(extent, &c.shape.emplace_back())) return false;
  }
  return c.shape.size() >= 2 && Parse(fields[1], kKinds, c.norm.kind) &&
         Parse(fields[2], kDTypes, c.dtype) &&
         Parse(fields[3], std::array{Layout::kChannelsFirst, Layout::kChannelsLast},
               c.norm.layout) &&
         (fields[5].empty() || absl::SimpleAtoi(fields[5], &c.norm.groups)) &&
         (fields[6].empty() || Parse(fields[6], kActivations, c.norm.activation));
}

}  // namespace

absl::StatusOr<ProblemSpec> Case::Spec(const std::string& variant) const {
  ProblemSpec spec{.norm = norm};
  TensorSpec x{dtype, shape};
  if (norm.layout == Layout::kChannelsLast)
    std::rotate(x.shape.begin() + 1, x.shape.begin() + 2, x.shape.end());
  const bool by_axes = norm.kind == Kind::kLayer || norm.kind == Kind::kRms;
  TensorSpec parameter{DType::kFloat32, {by_axes ? x.shape.back() : shape[1]}};
  if (norm.kind == Kind::kBatchPerActivation)
    parameter.shape.assign(x.shape.begin() + 1, x.shape.end());
  if (variant == "int8") {
    x = {DType::kInt8, x.shape, {}, 0.03};
    spec.norm.output_quant_scale = 0.04;
  }
  spec.inputs[kX] = x;
  spec.inputs[kScale] = parameter;
  if (norm.kind != Kind::kRms) spec.inputs[kBias] = parameter;
  spec.norm.mode = variant == "inference" ? Mode::kInference : Mode::kTraining;
  if (variant == "backward") {
    NORMD_ASSIGN_OR_RETURN(const Problem forward, Problem::Create(spec));
    spec.pass = Pass::kBackward;
    spec.inputs[kDy] = x;
    if (norm.kind != Kind::kRms) spec.inputs[kSavedMean] = forward.spec(kSavedMeanOut);
    spec.inputs[kSavedInvVariance] = forward.spec(kSavedInvVarianceOut);
  } else if (variant != "forward" && variant != "inference" && variant != "int8") {
    return Invalid("the pass is '", variant, "'; expected forward, backward, inference or int8");
  } else if (norm.kind == Kind::kBatch || norm.kind == Kind::kBatchPerActivation) {
    spec.inputs[kRunningMean] = spec.inputs[kRunningVariance] = parameter;
  }
  return spec;
}

std::string Case::ToCsv() const {
  return absl::StrCat(name, ",", normd::Name(norm.kind), ",", normd::Name(dtype), ",",
                      Name(norm.layout), ",", absl::StrJoin(shape, "x"), ",",
                      norm.groups == 0 ? "" : absl::StrCat(norm.groups), ",",
                      norm.activation == Activation::kNone ? "" : Name(norm.activation));
}

absl::StatusOr<std::vector<Case>> ReadCases(const std::string& path) {
  std::ifstream file(path);
  std::string line;
  if (!std::getline(file, line)) return Invalid("cannot read ", path);
  std::vector<Case> cases;
  while (std::getline(file, line)) {
    const absl::string_view row = absl::StripAsciiWhitespace(line);
    if (!row.empty() && !ParseRow(absl::StrSplit(row, ','), cases.emplace_back())) {
      return Invalid(path, " has the row '", row,
                     "'; expected name,kind,dtype,layout,NxCx...,groups,activation");
    }
  }
  return cases;
}

std::vector<Case> RandomCases(int count, uint64_t seed, bool usual) {
  std::mt19937_64 random(seed);
  const auto pick = [&]<typename T>(std::initializer_list<T> options) {
    return options.begin()[random() % options.size()];
  };
  // Uniform in the logarithm.
  const auto between = [&](double low, double high) {
    return static_cast<int64_t>(
        low * std::pow(high / low, static_cast<double>(random() >> 11) * 0x1p-53));
  };
  std::vector<Case> cases;
  while (std::ssize(cases) < count) {
    Case c{absl::StrCat("random_", seed, "_", cases.size())};
    c.norm.kind = pick({Kind::kBatch, Kind::kBatch, Kind::kGroup, Kind::kGroup, Kind::kInstance,
                        Kind::kInstance, Kind::kLayer, Kind::kRms});
    c.dtype = pick({DType::kFloat32, DType::kFloat16, DType::kBFloat16});
    const int64_t elements = between(1 << 20, 1 << 28) / SizeOf(c.dtype);
    const int64_t multiple = pick({1, 32});
    if (c.norm.kind == Kind::kLayer || c.norm.kind == Kind::kRms) {
      const int64_t width = between(64, 16384) / multiple * multiple;
      c.norm.layout = Layout::kChannelsLast;
      c.shape = {elements / width, width};
    } else {
      c.norm.layout = pick({Layout::kChannelsFirst, Layout::kChannelsLast});
      c.norm.activation = pick({Activation::kNone, Activation::kRelu, Activation::kSilu});
      const int64_t channels = between(multiple == 1 ? 3 : 32, 2048) / multiple * multiple;
      const int64_t samples = between(1, 256);
      const double side =
          std::sqrt(static_cast<double>(elements) / static_cast<double>(channels * samples));
      if (side < 6) continue;
      c.shape = {samples, channels, between(side * 0.8, side * 1.3),
                 between(side * 0.8, side * 1.3)};
      if (c.norm.kind == Kind::kGroup)
        c.norm.groups = std::gcd<int64_t>(channels, pick({32, 8, 30}));
    }
    if (usual) {
      const auto round = [&](int64_t extent, int64_t odd) {
        return odd * static_cast<int64_t>(std::bit_floor(std::max<uint64_t>(extent / odd, 1)));
      };
      c.shape[0] = round(c.shape[0], c.shape.size() == 2 ? pick({1, 197, 77}) : 1);
      c.shape[1] = round(std::max<int64_t>(c.shape[1], 32), pick({32, 32, 96, 160}));
      if (c.shape.size() > 2) c.shape[2] = c.shape[3] = round(c.shape[2], pick({1, 1, 7, 3}));
      if (c.norm.kind == Kind::kGroup) c.norm.groups = 32;
    }
    const int64_t bytes = TensorSpec{c.dtype, c.shape}.Bytes();
    if (bytes >= (1 << 20) && bytes <= (1 << 28)) cases.push_back(c);
  }
  return cases;
}

}  // namespace normd::bench
