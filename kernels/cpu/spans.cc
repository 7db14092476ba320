#include "kernels/cpu/spans.h"

#include <bit>
#include <type_traits>

#include "kernels/cpu/halves.h"
#include "kernels/op/activations.h"
#include "normd/kernels/elements.h"

// Plain loops that the compiler vectorizes once for each target. The sanitizers
// cannot run the resolvers, which are called before they start.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__) && \
    !defined(__SANITIZE_ADDRESS__)
#define NORMD_VECTORIZED \
  [[gnu::flatten, gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")]]
#else
#define NORMD_VECTORIZED
#endif

namespace normd::internal::spans {
namespace {

// One value that indexes like an array.
struct Uniform {
  float value;
  explicit Uniform(const float* from) : value(*from) {}
  float operator[](int /*index*/) const { return value; }
};

template <typename Statistic, typename Parameter>
struct View {
  static constexpr bool kParametersVary = std::is_pointer_v<Parameter>;
  Statistic mean, inv_variance, offset, slope;
  Parameter scale, bias;

  explicit View(const Coefficients& c)
      : mean(c.mean),
        inv_variance(c.inv_variance),
        offset(c.offset),
        slope(c.slope),
        scale(c.scale),
        bias(c.bias) {}
  float Normalized(const float* x, int i) const { return (x[i] - mean[i]) * inv_variance[i]; }
};

template <typename Body>
void WithView(const Coefficients& c, const Body& body) {
  if (c.statistics_vary && c.parameters_vary) return body(View<const float*, const float*>(c));
  if (c.statistics_vary) return body(View<const float*, Uniform>(c));
  if (c.parameters_vary) return body(View<Uniform, const float*>(c));
  body(View<Uniform, Uniform>(c));
}

// Adds up term(i), a pair, in fixed lanes: the order is the same whatever the
// vectors' width.
template <typename Term>
void SumPairs(int n, double& first, double& second, const Term& term) {
  constexpr int kLanes = 16;
  double firsts[kLanes] = {};
  double seconds[kLanes] = {};
  int i = 0;
  for (; i + kLanes <= n; i += kLanes) {
#pragma omp simd
    for (int j = 0; j < kLanes; ++j) term(i + j, firsts[j], seconds[j]);
  }
  for (int j = 0; i + j < n; ++j) term(i + j, firsts[j], seconds[j]);
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int j = 0; j < half; ++j) {
      firsts[j] += firsts[j + half];
      seconds[j] += seconds[j + half];
    }
  }
  first += firsts[0];
  second += seconds[0];
}

// Adding this rounds a small float to a whole number, left in the low bits.
constexpr float kRounder = 0x1.8p23F;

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

}  // namespace

NORMD_VECTORIZED const float* Widen(const void* tensor, DType dtype, int64_t offset, int n,
                                    float* buffer) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(tensor) + offset;
  if (dtype == DType::kInt8) {
    const int8_t* from = static_cast<const int8_t*>(tensor) + offset;
    for (int i = 0; i < n; ++i) buffer[i] = from[i];
    return buffer;
  }
  const uint16_t* from = static_cast<const uint16_t*>(tensor) + offset;
  if (dtype == DType::kBFloat16) {
    for (int i = 0; i < n; ++i) buffer[i] = BFloat16ToFloat(from[i]);
  } else {
    WidenHalves(from, n, buffer);
  }
  return buffer;
}

NORMD_VECTORIZED void Narrow(const float* values, int n, float multiplier, void* tensor,
                             DType dtype, int64_t offset) {
  if (dtype == DType::kFloat32) {
    float* to = static_cast<float*>(tensor) + offset;
    for (int i = 0; i < n && to != values; ++i) to[i] = values[i];
  } else if (dtype == DType::kInt8) {
    int8_t* to = static_cast<int8_t*>(tensor) + offset;
    for (int i = 0; i < n; ++i) {
      float value = values[i] * multiplier;
      value = std::isnan(value) ? 0 : value;
      value = value > -127 ? value : -127;
      value = value < 127 ? value : 127;
      to[i] = static_cast<int8_t>(std::bit_cast<uint32_t>(value + kRounder));
    }
  } else if (uint16_t* to = static_cast<uint16_t*>(tensor) + offset; dtype == DType::kBFloat16) {
    for (int i = 0; i < n; ++i) to[i] = FloatToBFloat16(values[i]);
  } else {
    NarrowHalves(values, n, to);
  }
}

NORMD_VECTORIZED void Add(const float* a, const float* b, int n, float* sum) {
#pragma omp simd
  for (int i = 0; i < n; ++i) sum[i] = a[i] + b[i];
}

NORMD_VECTORIZED void Accumulate(const float* values, int n, double* sum) {
  for (int i = 0; i < n; ++i) sum[i] += values[i];
}

NORMD_VECTORIZED void SumMoments(const float* x, int n, double pivot, double& sum,
                                 double& squares) {
  SumPairs(n, sum, squares, [=](int i, double& first, double& second) {
    const double gap = x[i] - pivot;
    first += gap;
    second += gap * gap;
  });
}

NORMD_VECTORIZED void AddMoments(const float* x, int n, const double* pivot, double* sum,
                                 double* squares) {
#pragma omp simd
  for (int i = 0; i < n; ++i) {
    const double gap = x[i] - pivot[i];
    sum[i] += gap;
    squares[i] += gap * gap;
  }
}

NORMD_VECTORIZED void Normalize(const Coefficients& c, const float* x, const float* residual, int n,
                                float* z) {
  WithView(c, [=](const auto view) {
#pragma omp simd
    for (int i = 0; i < n; ++i) z[i] = view.Normalized(x, i) * view.scale[i] + view.bias[i];
  });
  if (residual == nullptr) return;
  for (int i = 0; i < n; ++i) z[i] += residual[i];
}

NORMD_VECTORIZED void Activate(Activation activation, float alpha, int n, float* z) {
  WithActivation(activation, [=](auto function) {
    for (int i = 0; i < n; ++i) z[i] = function.Value(VectorMath(), z[i], alpha);
  });
}

NORMD_VECTORIZED void ActivationGradient(Activation activation, float alpha, const float* dy, int n,
                                         float* z) {
  WithActivation(activation, [=](auto function) {
    for (int i = 0; i < n; ++i) z[i] = function.Gradient(VectorMath(), z[i], dy[i], alpha);
  });
}

NORMD_VECTORIZED void SumGradients(const Coefficients& c, const float* x, const float* gradient,
                                   int n, double& sum, double& moment) {
  WithView(c, [&](const auto view) {
    SumPairs(n, sum, moment, [=](int i, double& first, double& second) {
      const float weighted = view.kParametersVary ? gradient[i] * view.scale[i] : gradient[i];
      first += weighted;
      second += weighted * view.Normalized(x, i);
    });
  });
}

NORMD_VECTORIZED void AddGradients(const Coefficients& c, const float* x, const float* gradient,
                                   int n, float weight, double* sum, double* moment) {
  WithView(c, [=](const auto view) {
#pragma omp simd
    for (int i = 0; i < n; ++i) {
      const float weighted = gradient[i] * weight;
      sum[i] += weighted;
      moment[i] += weighted * view.Normalized(x, i);
    }
  });
}

NORMD_VECTORIZED void SumProducts(const float* x, const float* gradient, int n, double& sum,
                                  double& product) {
  SumPairs(n, sum, product, [=](int i, double& first, double& second) {
    first += gradient[i];
    second += double{gradient[i]} * x[i];
  });
}

NORMD_VECTORIZED void AddProducts(const float* x, const float* gradient, int n, double* sum,
                                  double* product) {
#pragma omp simd
  for (int i = 0; i < n; ++i) {
    sum[i] += gradient[i];
    product[i] += double{gradient[i]} * x[i];
  }
}

NORMD_VECTORIZED void MarkFar(const Coefficients& c, const float* x, int n, uint8_t* far) {
  WithView(c, [=](const auto view) {
#pragma omp simd
    for (int i = 0; i < n; ++i) far[i] = std::abs(view.Normalized(x, i)) > kFarDeviations ? 1 : 0;
  });
}

NORMD_VECTORIZED void InputGradient(const Coefficients& c, bool frozen, const float* x,
                                    const float* gradient, int n, float* dx) {
  WithView(c, [=](const auto view) {
    if (frozen) {
      for (int i = 0; i < n; ++i) dx[i] = gradient[i] * view.scale[i] * view.inv_variance[i];
      return;
    }
#pragma omp simd
    for (int i = 0; i < n; ++i) {
      dx[i] =
          (gradient[i] * view.scale[i] - view.offset[i] - view.Normalized(x, i) * view.slope[i]) *
          view.inv_variance[i];
    }
  });
}

}  // namespace normd::internal::spans
