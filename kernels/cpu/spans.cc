#include "kernels/cpu/spans.h"

#include <bit>
#include <type_traits>

#include "kernels/cpu/blocks.h"
#include "kernels/op/activations.h"

namespace normd::internal::spans {
namespace {

// These two index alike, from the start of a block.
struct Uniform {
  float value;
  Uniform(const float* from, int /*start*/) : value(*from) {}
  float operator[](int /*index*/) const { return value; }
};

struct Varying {
  const float* values;
  Varying(const float* from, int start) : values(from + start) {}
  float operator[](int index) const { return values[index]; }
};

template <typename Statistic, typename Parameter>
struct View {
  static constexpr bool kParametersVary = std::is_same_v<Parameter, Varying>;
  Statistic mean, inv_variance, offset, slope;
  Parameter scale, bias;

  View(const Coefficients& c, int start)
      : mean(c.mean, start),
        inv_variance(c.inv_variance, start),
        offset(c.offset, start),
        slope(c.slope, start),
        scale(c.scale, start),
        bias(c.bias, start) {}
  float Normalized(const float* x, int i) const { return (x[i] - mean[i]) * inv_variance[i]; }
  float Affine(const float* x, int i) const { return Normalized(x, i) * scale[i] + bias[i]; }
};

template <typename Body>
void WithView(const Coefficients& c, int start, const Body& body) {
  if (c.statistics_vary && c.parameters_vary) return body(View<Varying, Varying>(c, start));
  if (c.statistics_vary) return body(View<Varying, Uniform>(c, start));
  if (c.parameters_vary) return body(View<Uniform, Varying>(c, start));
  body(View<Uniform, Uniform>(c, start));
}

// Adds up pairs in fixed lanes, so that the order is the same whatever the vectors' width.
class Lanes {
 public:
  // GCC would write positive zeros with a string instruction, which is slow to start.
  Lanes() {
    for (int j = 0; j < kLanes; ++j) firsts_[j] = seconds_[j] = -0.0;
  }

  template <typename Term>
  void Add(int n, const Term& term) {
    int i = 0;
    for (; i + kLanes <= n; i += kLanes) {
#pragma omp simd
      for (int j = 0; j < kLanes; ++j) term(i + j, firsts_[j], seconds_[j]);
    }
    for (int j = 0; i + j < n; ++j) term(i + j, firsts_[j], seconds_[j]);
  }

  void AddTo(Sums whole) {
    for (int half = kLanes / 2; half > 0; half /= 2) {
      for (int j = 0; j < half; ++j) {
        firsts_[j] += firsts_[j + half];
        seconds_[j] += seconds_[j + half];
      }
    }
    *whole.first += firsts_[0];
    *whole.second += seconds_[0];
  }

 private:
  static constexpr int kLanes = 16;
  alignas(64) double firsts_[kLanes];
  alignas(64) double seconds_[kLanes];
};

template <typename Block, typename Term>
void AddEach(Block block, Sums each, const Term& term) {
  double* const first = each.first + block.start;
  double* const second = each.second + block.start;
  block.ForEach([=](int i) { term(i, first[i], second[i]); });
}

// The activations' arithmetic, in forms that the compiler can vectorize.
struct VectorMath {
  static constexpr bool kFuses = false;

  static float Exp(float x) {
    float power = x * 1.4426950408889634F;
    power = power > -126 ? power : -126;
    power = power < 128 ? power : 128;
    const float shifted = power + kRounder;
    // This is exp(t) by its series, for |t| up to ln(2) / 2.
    const float t = (power - (shifted - kRounder)) * 0.6931471805599453F;
    const float square = t * t;
    // The terms go in pairs, which do not wait for each other.
    const float tail = (1.0F / 24 + t * (1.0F / 120)) + square * (1.0F / 720);
    const float series = 1 + ((t + square * (1.0F / 2 + t * (1.0F / 6))) + square * square * tail);
    return series * std::bit_cast<float>((std::bit_cast<uint32_t>(shifted) + 127U) << 23);
  }
  static float Divide(float a, float b) { return a * (1 / b); }
  static float PositivePart(float x) { return x < 0 ? 0 : x; }
};

std::optional<DType> PlainType(const Inputs& inputs, DType other) {
  const bool plain = inputs.activation == Activation::kNone && inputs.residual.data == nullptr &&
                     (inputs.dy.data == nullptr || inputs.dy.dtype == other) &&
                     inputs.x.dtype == other;
  return plain ? std::optional(other) : std::nullopt;
}

template <typename Block>
void FindZ(Block block, const Coefficients& c, const float* x, const Input& residual, float* z) {
  WithView(c, block.start,
           [=](const auto view) { block.ForEach([=](int i) { z[i] = view.Affine(x, i); }); });
  if (residual.data == nullptr) return;
  Buffer buffer;
  const float* values = block.Load(residual, buffer);
  block.ForEach([=](int i) { z[i] += values[i]; });
}

template <typename Block>
const float* FindGradient(Block block, const Coefficients& c, const Inputs& inputs, const float* x,
                          Buffer& buffer) {
  const float* dy = block.Load(inputs.dy, buffer);
  if constexpr (!Block::kPlain) {
    if (inputs.activation == Activation::kNone) return dy;
    Buffer found;
    if (!inputs.slope_from_y) FindZ(block, c, x, inputs.residual, found.values);
    const float* z = inputs.slope_from_y ? block.Load(inputs.residual, found) : found.values;
    WithActivation(inputs.activation, [&](auto function) {
      block.ForEach([&](int i) {
        buffer.values[i] = function.Gradient(VectorMath(), z[i], dy[i], inputs.alpha);
      });
    });
    return buffer.values;
  }
  return dy;
}

}  // namespace

void Convert(const Input& from, int n, const Output& to) {
  WithInstructionSet([&](auto set) {
    ForEachBlock(set, n, std::nullopt, [&](auto block) {
      Buffer buffer;
      block.Store(block.Load(from, buffer), to);
    });
  });
}

void Add(const Input& a, const Input& b, int n, const Output& sum) {
  WithInstructionSet([&](auto set) {
    ForEachBlock(set, n, std::nullopt, [&](auto block) {
      Buffer buffer, other;
      const float* left = block.Load(a, buffer);
      const float* right = block.Load(b, other);
      block.ForEach([&](int i) { buffer.values[i] = left[i] + right[i]; });
      block.Store(buffer.values, sum);
    });
  });
}

void Accumulate(const float* values, int n, double* sum) {
  WithInstructionSet([=](auto /*set*/) {
    for (int i = 0; i < n; ++i) sum[i] += values[i];
  });
}

void SumMoments(const Input& x, int n, double pivot, Sums whole) {
  WithInstructionSet([&](auto set) {
    Lanes lanes;
    ForEachBlock(set, n, x.dtype, [&](auto block) {
      Buffer buffer;
      const float* values = block.Load(x, buffer);
      lanes.Add(block.n, [=](int i, double& sum, double& squares) {
        const double gap = values[i] - pivot;
        sum += gap;
        squares += gap * gap;
      });
    });
    lanes.AddTo(whole);
  });
}

void AddMoments(const Input& x, int n, const double* pivot, Sums each) {
  WithInstructionSet([&](auto set) {
    ForEachBlock(set, n, x.dtype, [&](auto block) {
      Buffer buffer;
      const float* values = block.Load(x, buffer);
      AddEach(block, each, [=, pivots = pivot + block.start](int i, double& sum, double& squares) {
        const double gap = values[i] - pivots[i];
        sum += gap;
        squares += gap * gap;
      });
    });
  });
}

void Forward(const Coefficients& c, const Inputs& inputs, int n, const Output& y) {
  WithInstructionSet([&](auto set) {
    ForEachBlock(set, n, PlainType(inputs, y.dtype), [&](auto block) {
      Buffer buffer;
      float* const z = buffer.values;
      const float* x = block.Load(inputs.x, buffer);
      if constexpr (decltype(block)::kPlain) {
        WithView(c, block.start, [&](const auto view) {
          block.ForEach([=](int i) { z[i] = view.Affine(x, i); });
          block.Store(z, y);
        });
      } else {
        FindZ(block, c, x, inputs.residual, z);
        WithActivation(inputs.activation, [&](auto function) {
          block.ForEach([&](int i) { z[i] = function.Value(VectorMath(), z[i], inputs.alpha); });
        });
        block.Store(z, y);
      }
    });
  });
}

void SumGradients(const Coefficients& c, const Inputs& inputs, int n, const GradientSums& sums,
                  const Output& gradient) {
  const auto plain_type =
      gradient.data == nullptr ? PlainType(inputs, inputs.x.dtype) : std::nullopt;
  WithInstructionSet([&](auto set) {
    Lanes lanes;
    ForEachBlock(set, n, plain_type, [&](auto block) {
      Buffer buffer, other;
      const float* x = block.Load(inputs.x, buffer);
      const float* g = FindGradient(block, c, inputs, x, other);
      if (!block.kPlain) block.Store(g, gradient);
      const auto add = [&](const auto& to_whole, const auto& to_each) {
        if (sums.whole.first != nullptr) lanes.Add(block.n, to_whole);
        if (sums.each.first != nullptr) AddEach(block, sums.each, to_each);
      };
      if (sums.frozen) {
        const auto exact = [=](int i, double& sum, double& product) {
          sum += g[i];
          product += double{g[i]} * x[i];
        };
        return add(exact, exact);
      }
      WithView(c, block.start, [&](const auto view) {
        const auto weighted_by = [=](auto weight) {
          return [=](int i, double& sum, double& moment) {
            const float weighted = g[i] * weight(i);
            sum += weighted;
            moment += weighted * view.Normalized(x, i);
          };
        };
        add(weighted_by([=](int i) { return view.kParametersVary ? view.scale[i] : 1.0F; }),
            weighted_by([weight = sums.weight](int /*index*/) { return weight; }));
      });
    });
    if (sums.whole.first != nullptr) lanes.AddTo(sums.whole);
  });
}

void Backward(const Coefficients& c, const Inputs& inputs, bool frozen, int n,
              const Output& gradient, const Output& dx) {
  const auto plain_type =
      gradient.data == nullptr && !frozen ? PlainType(inputs, dx.dtype) : std::nullopt;
  WithInstructionSet([&](auto set) {
    ForEachBlock(set, n, plain_type, [&](auto block) {
      Buffer buffer, other;
      const float* x = block.Load(inputs.x, buffer);
      const float* g = FindGradient(block, c, inputs, x, other);
      if (!block.kPlain) block.Store(g, gradient);
      float* const result = buffer.values;
      WithView(c, block.start, [&](const auto view) {
        if (!block.kPlain && frozen) {
          block.ForEach([=](int i) { result[i] = g[i] * view.scale[i] * view.inv_variance[i]; });
        } else {
          block.ForEach([=](int i) {
            result[i] =
                (g[i] * view.scale[i] - view.offset[i] - view.Normalized(x, i) * view.slope[i]) *
                view.inv_variance[i];
          });
        }
        block.Store(result, dx);
      });
    });
  });
}

void MarkFar(const Coefficients& c, const Input& x, int n, uint8_t* far) {
  WithInstructionSet([&](auto set) {
    ForEachBlock(set, n, std::nullopt, [&](auto block) {
      Buffer buffer;
      const float* values = block.Load(x, buffer);
      uint8_t* const marks = far + block.start;
      WithView(c, block.start, [=](const auto view) {
        block.ForEach([=](int i) {
          marks[i] = std::abs(view.Normalized(values, i)) > kFarDeviations ? 1 : 0;
        });
      });
    });
  });
}

}  // namespace normd::internal::spans
