// The CPU's arithmetic. Each function takes a span of n elements through a whole phase.

#ifndef KERNELS_CPU_SPANS_H_
#define KERNELS_CPU_SPANS_H_

#include <cstdint>

#include "normd/kernels/types.h"

namespace normd::internal::spans {

inline constexpr int kMaxSpan = 1024;

// A span of a tensor, or null. The span that lies `ahead` elements further on is prefetched.
struct Input {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t ahead = 0;
};

struct Output {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t ahead = 0;
  float multiplier = 1;  // This applies to int8 only.
};

// Each pointer leads to one value for the whole span, or to one per element.
struct Coefficients {
  bool statistics_vary;  // mean, inv_variance, offset and slope.
  bool parameters_vary;  // scale and bias.
  const float* mean;
  const float* inv_variance;
  const float* offset;
  const float* slope;
  const float* scale;
  const float* bias;
};

// With these, z = (x - mean) * inv_variance * scale + bias + residual, and y is its activation.
// "The gradient" below is the one at z.
struct Inputs {
  Input x, dy, residual;
  Activation activation = Activation::kNone;
  float alpha = 0;
  bool slope_from_y = false;  // As in Settings.
};

// Two sums to add to: for the whole span, or with a place for each element. Both may be null.
struct Sums {
  double* first = nullptr;
  double* second = nullptr;
};

void Convert(const Input& from, int n, const Output& to);
// `sum` may be `a`.
void Add(const Input& a, const Input& b, int n, const Output& sum);
void Accumulate(const float* values, int n, double* sum);

// Add x - pivot and its square.
void SumMoments(const Input& x, int n, double pivot, Sums whole);
void AddMoments(const Input& x, int n, const double* pivot, Sums each);

void Forward(const Coefficients& c, const Inputs& inputs, int n, const Output& y);

// Adds the gradient and its product with the normalized x. If the scale varies it weights `whole`,
// and `weight` weights `each`. If `frozen`, the products are exact, unweighted and with x itself.
struct GradientSums {
  Sums whole, each;
  float weight = 1;
  bool frozen = false;
};
void SumGradients(const Coefficients& c, const Inputs& inputs, int n, const GradientSums& sums,
                  const Output& gradient);

// dx = (gradient * scale - offset - normalized x * slope) * inv_variance, or without the middle
// terms if `frozen`.
void Backward(const Coefficients& c, const Inputs& inputs, bool frozen, int n,
              const Output& gradient, const Output& dx);

// Sets far[i] to whether x[i] lies more than kFarDeviations from the mean.
void MarkFar(const Coefficients& c, const Input& x, int n, uint8_t* far);

}  // namespace normd::internal::spans

#endif  // KERNELS_CPU_SPANS_H_
