// The CPU's arithmetic, on spans short enough to stay in L1. These functions
// are built for several instruction sets and chosen at run time.

#ifndef KERNELS_CPU_SPANS_H_
#define KERNELS_CPU_SPANS_H_

#include <cstdint>

#include "normd/kernels/types.h"

namespace normd::internal::spans {

inline constexpr int kMaxSpan = 1024;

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

// Returns the elements as floats: in place if they already are, else in
// `buffer`.
const float* Widen(const void* tensor, DType dtype, int64_t offset, int n, float* buffer);
// `multiplier` applies to int8 only.
void Narrow(const float* values, int n, float multiplier, void* tensor, DType dtype,
            int64_t offset);

// `sum` may be `a`.
void Add(const float* a, const float* b, int n, float* sum);
void Accumulate(const float* values, int n, double* sum);

// Add x - pivot to `sum` and its square to `squares`: of the whole span, or
// element by element.
void SumMoments(const float* x, int n, double pivot, double& sum, double& squares);
void AddMoments(const float* x, int n, const double* pivot, double* sum, double* squares);

// z = (x - mean) * inv_variance * scale + bias + residual, which may be null.
void Normalize(const Coefficients& c, const float* x, const float* residual, int n, float* z);
void Activate(Activation activation, float alpha, int n, float* z);
// Replaces z with the gradient there.
void ActivationGradient(Activation activation, float alpha, const float* dy, int n, float* z);

// Add the gradient to `sum` and its product with the normalized x to `moment`.
// SumGradients weights both by the scale where that varies, and AddGradients by `weight`.
void SumGradients(const Coefficients& c, const float* x, const float* gradient, int n, double& sum,
                  double& moment);
void AddGradients(const Coefficients& c, const float* x, const float* gradient, int n, float weight,
                  double* sum, double* moment);

// These two are the same with x itself in place of the normalized x, and with exact products.
void SumProducts(const float* x, const float* gradient, int n, double& sum, double& product);
void AddProducts(const float* x, const float* gradient, int n, double* sum, double* product);

// Sets far[i] to whether x[i] lies more than kFarDeviations from the mean.
void MarkFar(const Coefficients& c, const float* x, int n, uint8_t* far);

// dx = (gradient * scale - offset - normalized x * slope) * inv_variance, or
// without the middle terms if `frozen`.
void InputGradient(const Coefficients& c, bool frozen, const float* x, const float* gradient, int n,
                   float* dx);

}  // namespace normd::internal::spans

#endif  // KERNELS_CPU_SPANS_H_
