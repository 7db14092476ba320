#include "bench/kernels/random_cases.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace normd::bench {
namespace {

class CaseDrawer {
 public:
  explicit CaseDrawer(uint64_t seed) : random_(seed) {}

  // Empty if the draw fell outside its limits.
  std::optional<Case> Next(const std::string& name, Draw draw) {
    if (draw == Draw::kAnything) return Anything(name);
    Row row{name};
    row.dtype = Float();
    if (!(draw == Draw::kVariants ? DrawVariant(row) : DrawDense(row, draw == Draw::kUsual)))
      return std::nullopt;
    const int64_t bytes = TensorSpec{row.dtype, row.shape}.Bytes();
    if (bytes < (draw == Draw::kVariants ? 1 << 16 : 1 << 20) || bytes > 1 << 28)
      return std::nullopt;
    return *MakeCase(row);
  }

 private:
  template <typename T>
  T Pick(std::initializer_list<T> options) {
    return options.begin()[random_() % options.size()];
  }
  bool OneIn(int n) { return random_() % n == 0; }
  DType Float() { return Pick({DType::kFloat32, DType::kFloat16, DType::kBFloat16}); }
  Activation AnyActivation() {
    return Pick({Activation::kNone, Activation::kRelu, Activation::kSilu});
  }

  // Uniform in the logarithm.
  int64_t Between(double low, double high) {
    return static_cast<int64_t>(
        low * std::pow(high / low, static_cast<double>(random_() >> 11) * 0x1p-53));
  }

  // The largest `odd` times a power of two that is at most `extent`.
  static int64_t Round(int64_t extent, int64_t odd) {
    return odd * static_cast<int64_t>(std::bit_floor(std::max<uint64_t>(extent / odd, 1)));
  }

  bool DrawDense(Row& row, bool usual) {
    Descriptor& norm = row.norm;
    norm.kind = Pick({Kind::kBatch, Kind::kBatch, Kind::kGroup, Kind::kGroup, Kind::kInstance,
                      Kind::kInstance, Kind::kLayer, Kind::kRms});
    if (norm.kind != Kind::kLayer && norm.kind != Kind::kRms) return DrawImage(row, usual);
    const int64_t multiple = Pick({1, 32});
    int64_t width = Between(64, 16384) / multiple * multiple;
    if (usual) width = Round(width, Pick({32, 32, 96, 160}));
    const int64_t rows = Between(1 << 20, 1 << 28) / SizeOf(row.dtype) / width;
    norm.layout = Layout::kChannelsLast;
    row.shape = {usual ? Round(rows, Pick({1, 197, 77})) : rows, width};
    return true;
  }

  bool DrawImage(Row& row, bool usual) {
    Descriptor& norm = row.norm;
    norm.layout = Pick({Layout::kChannelsFirst, Layout::kChannelsLast});
    norm.activation = AnyActivation();
    const int64_t multiple = Pick({1, 32});
    const int64_t channels = Between(multiple == 1 ? 3 : 32, 2048) / multiple * multiple;
    const int64_t samples = Between(1, 256);
    const int64_t elements = Between(1 << 20, 1 << 28) / SizeOf(row.dtype);
    const double side =
        std::sqrt(static_cast<double>(elements) / static_cast<double>(channels * samples));
    if (side < 6) return false;
    row.shape = {samples, channels, Between(side * 0.8, side * 1.3),
                 Between(side * 0.8, side * 1.3)};
    if (usual) {
      const int64_t edge = Round(row.shape[2], Pick({1, 1, 7, 3}));
      row.shape = {Round(samples, 1),
                   Round(std::max<int64_t>(channels, 32), Pick({32, 32, 96, 160})), edge, edge};
    }
    if (norm.kind == Kind::kGroup)
      norm.groups = usual ? 32 : std::gcd<int64_t>(channels, Pick({32, 8, 30}));
    return true;
  }

  bool DrawVariant(Row& row) {
    row.variant = Pick({"residual", "frozen", "out32", "out32", "out16", "out16", "over_c",
                        "over_c", "over_c", "adaptive", "qk", "", "", "+skip"});
    const bool converts = row.variant.starts_with("out");
    if (converts) row.dtype = row.variant == "out32" ? DType::kFloat16 : DType::kFloat32;
    Descriptor& norm = row.norm;
    if (row.variant == "residual" || row.variant == "frozen" || (converts && OneIn(2))) {
      norm.kind = converts ? Pick({Kind::kGroup, Kind::kInstance, Kind::kBatch}) : Kind::kBatch;
      return DrawImage(row, !OneIn(4));
    }
    norm.kind = Pick({Kind::kLayer, Kind::kRms});
    if (row.variant == "over_c") {
      if (!DrawImage(row, !OneIn(4))) return false;
      norm.layout = Layout::kChannelsFirst;
      if (OneIn(2)) return true;
      // The last stages of a network have few positions.
      const int64_t side = Between(5, 20);
      row.shape = {Between(2, 256), Round(Between(64, 2048), Pick({32, 96})), side, side};
      norm.activation = Activation::kNone;
      return true;
    }
    norm.layout = Layout::kChannelsLast;
    if (OneIn(5)) norm.activation = Activation::kSilu;
    int64_t width = row.variant == "qk" ? Pick({64, 96, 128, 256})
                                        : Round(Between(32, row.variant.empty() ? 4e5 : 16384),
                                                Pick({32, 32, 96, 160}));
    if (row.variant != "qk" && OneIn(4)) width += Between(1, 32);
    const int64_t rows =
        Round(Between(1 << 16, 1 << 28) / SizeOf(row.dtype) / width, Pick({1, 1, 197, 77}));
    row.shape = {rows, width};
    const int64_t some = Pick({2, 8, 24});
    if (row.variant == "adaptive") row.shape = {some, rows / some + 1, width};
    if (row.variant == "qk") row.shape = {1, rows / some + 1, some, width};
    return true;
  }

  // A third of the time row-major, a third channels last, and a third any order.
  Dims Strides(const TensorSpec& tensor, bool may_have_gaps) {
    Dims order(tensor.shape.size());
    std::iota(order.rbegin(), order.rend(), 0);
    const int choice = Pick({0, 1, 2});
    if (choice == 1) std::rotate(order.begin(), order.end() - 2, order.end() - 1);
    for (size_t i = order.size(); choice == 2 && i > 1; --i)
      std::swap(order[i - 1], order[random_() % i]);
    Dims strides(order.size());
    int64_t stride = 1;
    for (const int64_t axis : order) {
      strides[axis] = stride;
      stride *= tensor.shape[axis];
      if (!may_have_gaps || stride * SizeOf(tensor.dtype) < 128 || !OneIn(4)) continue;
      stride += Pick<int64_t>({1, 8, stride});
      may_have_gaps = false;
    }
    return strides;
  }

  // A tensor of the shape of x, which is usually laid out like it.
  TensorSpec Beside(const TensorSpec& x, DType dtype) {
    TensorSpec tensor{dtype, x.shape};
    const bool alike = x.Bytes() == x.Elements() * SizeOf(x.dtype) && !OneIn(3);
    tensor.strides = alike ? x.strides : Strides(tensor, true);
    return tensor;
  }

  std::optional<Case> Anything(const std::string& name) {
    Case c{name};
    Descriptor& norm = c.forward.norm;
    norm.kind = Pick({Kind::kBatch, Kind::kBatch, Kind::kBatchPerActivation, Kind::kGroup,
                      Kind::kGroup, Kind::kInstance, Kind::kLayer, Kind::kLayer, Kind::kRms});
    norm.activation = AnyActivation();
    TensorSpec x{
        Float(),
        {Between(1, 128), Pick({Between(8, 1024), Round(Between(32, 2048), Pick({32, 96}))})}};
    const int spatial = Pick({1, 2, 2, 3});
    const auto left =
        static_cast<double>(Between(4 << 20, 1 << 28)) / static_cast<double>(x.Bytes());
    const double side = std::pow(left, 1.0 / spatial);
    if (side < 5) return std::nullopt;
    for (int i = 0; i < spatial; ++i)
      x.shape.push_back(OneIn(2) ? Between(side * 0.8, side * 1.3)
                                 : Round(Between(side, side * 1.5), 1));
    if (x.Bytes() < 4 << 20 || x.Bytes() > 1 << 28) return std::nullopt;
    x.strides = Strides(x, true);

    TensorSpec parameter{OneIn(2) ? DType::kFloat32 : x.dtype, {x.shape[1]}};
    if (norm.kind == Kind::kGroup) norm.groups = std::gcd<int64_t>(x.shape[1], Pick({32, 8, 30}));
    if (norm.kind == Kind::kBatchPerActivation)
      parameter.shape.assign(x.shape.begin() + 1, x.shape.end());
    if (norm.kind == Kind::kLayer || norm.kind == Kind::kRms) {
      parameter.shape = x.shape;
      for (size_t axis = 0; axis < x.shape.size(); ++axis) {
        if (axis > 0 && OneIn(2)) {
          norm.axes.push_back(static_cast<int64_t>(axis));
        } else {
          parameter.shape[axis] = 1;
        }
      }
      if (norm.axes.empty()) return std::nullopt;
    }
    auto& inputs = c.forward.inputs;
    inputs[kX] = x;
    inputs[kScale] = parameter;
    if (norm.kind != Kind::kRms) inputs[kBias] = parameter;
    norm.mode = Mode::kTraining;
    if (norm.kind == Kind::kBatch || norm.kind == Kind::kBatchPerActivation ||
        (norm.kind == Kind::kInstance && OneIn(3))) {
      inputs[kRunningMean] = inputs[kRunningVariance] = {DType::kFloat32, parameter.shape};
      if (OneIn(3)) norm.mode = Mode::kInference;
    }
    const DType out = OneIn(3) ? Float() : x.dtype;
    norm.output_dtype = out;
    c.dy = Beside(x, out);
    if (OneIn(5)) inputs[kResidual] = Beside(x, out);
    if (OneIn(8))
      c.forward.output_strides = Strides(
          {std::min(out, x.dtype, [](DType a, DType b) { return SizeOf(a) < SizeOf(b); }), x.shape},
          true);

    // The floor counts only the tensors of the shape of x, so the other operands must be small.
    const Problem problem = *Problem::Create(c.forward);
    if (problem.form().count < 32 || parameter.Elements() * 32 > x.Elements()) return std::nullopt;
    const auto list = [](const Dims& dims) { return absl::StrJoin(dims, "/"); };
    c.csv = Row{name, norm, x.dtype, x.shape,
                absl::StrCat("axes=", list(norm.axes), " x=", list(x.strides),
                             " dy=", list(c.dy.strides), " y=", list(c.forward.output_strides),
                             " to=", Name(out), inputs[kResidual] ? " residual" : "",
                             norm.mode == Mode::kInference ? " frozen" : "")}
                .ToCsv();
    return c;
  }

  std::mt19937_64 random_;
};

}  // namespace

std::vector<Case> RandomCases(int count, uint64_t seed, Draw draw) {
  CaseDrawer drawer(seed);
  std::vector<Case> cases;
  while (std::ssize(cases) < count) {
    if (auto c = drawer.Next(absl::StrCat("random_", seed, "_", cases.size()), draw))
      cases.push_back(*std::move(c));
  }
  return cases;
}

}  // namespace normd::bench
