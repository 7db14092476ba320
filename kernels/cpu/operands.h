#ifndef KERNELS_CPU_OPERANDS_H_
#define KERNELS_CPU_OPERANDS_H_

#include <algorithm>
#include <cstdint>

#include "kernels/cpu/host.h"
#include "kernels/cpu/spans.h"
#include "kernels/problem/layouts.h"

namespace normd::internal {

enum class Phase : uint8_t { kMoments, kGradients, kApply };

// What one channel needs to be normalized, in float32.
struct ChannelValues {
  float mean = 0;
  float inv_variance = 0;
  float offset = 0;
  float slope = 0;
  float scale = 1;
  float bias = 0;

  spans::Coefficients AsUniform() const {
    return {false, false, &mean, &inv_variance, &offset, &slope, &scale, &bias};
  }
};

// Reads and writes a dense problem's tensors, a channel or a span at a time.
class Operands {
 public:
  Operands(const Program& program, const Dense& dense)
      : program_(program), form_(program.form), dense_(dense), prefetch_end_(PrefetchEnd(form_)) {}

  int64_t Offset(Operand operand, int64_t statistic, int64_t depth) const {
    int64_t offset =
        dense_.depth_axis < 0 ? 0 : depth * form_.axes[dense_.depth_axis].stride[operand];
    auto rest = static_cast<uint32_t>(statistic);
    for (int i = kMaxKeptAxes; i-- > 0 && rest != 0;) {
      const Axis& axis = form_.axes[dense_.kept_axes[i]];
      if (rest < axis.extent) return offset + rest * axis.stride[operand];
      offset += rest % static_cast<uint32_t>(axis.extent) * axis.stride[operand];
      rest /= static_cast<uint32_t>(axis.extent);
    }
    return offset;
  }

  // The scale or bias of `n` consecutive channels of one statistic.
  void Parameters(Operand operand, int64_t statistic, int64_t depth, int64_t n, float* to) const {
    if (!form_.has(operand)) {
      std::fill_n(to, n, operand == kScale ? 1 : 0);
      return;
    }
    const void* data = program_.data[operand];
    const DType dtype = form_.dtype[operand];
    const int64_t first = Offset(operand, statistic, depth);
    const int64_t stride = Offset(operand, 0, 1);
    for (int64_t i = 0; i < n; ++i)
      to[i] = static_cast<float>(LoadElement(data, dtype, first + i * stride));
  }

  float Parameter(Operand operand, int64_t statistic, int64_t depth) const {
    float value = 0;
    Parameters(operand, statistic, depth, 1, &value);
    return value;
  }

  // The statistic must have been combined; for `with_sums`, its gradient sums
  // too. An int8 x stays in whole steps.
  ChannelValues Channel(int64_t statistic, int64_t depth, bool with_sums) const {
    const Settings& settings = form_.settings;
    const Statistic& known = program_.statistic[statistic];
    // Past this, x - mean may overflow float32.
    const bool in_range = known.inv_variance == 0 || known.inv_variance > 1e-30;
    ChannelValues values{
        .mean = static_cast<float>(known.mean / settings.x_quant_scale),
        .inv_variance =
            in_range ? static_cast<float>(known.inv_variance * settings.x_quant_scale) : NAN,
        .scale = Parameter(kScale, statistic, depth),
        .bias = Parameter(kBias, statistic, depth)};
    if (with_sums && form_.has(kDx) && !settings.frozen) {
      const Partial& sums =
          (form_.has(kGlobalSums) ? static_cast<Partial*>(program_.data[kGlobalSums])
                                  : program_.totals)[statistic];
      const double weight = (settings.uniform_scale ? values.scale : 1) / sums.count;
      values.offset = settings.centered ? static_cast<float>(sums.first * weight) : 0;
      values.slope = static_cast<float>(sums.second * weight);
    }
    return values;
  }

  double First(int64_t offset) const {
    return LoadElement(program_.data[kX], form_.dtype[kX], offset);
  }

  // From sums about a pivot, in the units that x is stored in.
  Partial Moments(double count, double pivot, double sum, double squares) const {
    const double unit = form_.settings.x_quant_scale;
    const double centred = squares - sum * (sum / count);
    return {count, (pivot + sum / count) * unit, (centred < 0 ? 0 : centred) * unit * unit};
  }

  // Asks for a span that `phase` will come to. Without it, memory idles while
  // the span before is worked on in L1.
  void Prefetch(Phase phase, int64_t offset, int n) const {
    if (offset + n > prefetch_end_) return;
    const auto ask = [&](Operand operand) {
      if (!form_.has(operand)) return;
      const int64_t size = SizeOf(form_.dtype[operand]);
      const char* from = static_cast<const char*>(program_.data[operand]) + offset * size;
      for (int64_t i = 0; i < n * size; i += kCacheLine) {
        __builtin_prefetch(from + i);
        asm volatile("");  // GCC deletes a loop that only prefetches.
      }
    };
    ask(kX);
    if (phase == Phase::kMoments) return;
    ask(kDy);
    ask(kResidual);
    if (phase == Phase::kApply) ask(form_.out());
  }

  // The pointers below stay valid until the next call.

  const float* X(int64_t offset, int n) { return Read(kX, offset, n, x_); }

  // The gradient at the activation's input.
  const float* Gradient(const spans::Coefficients& c, const float* x, int64_t offset, int n) {
    const float* dy = Read(kDy, offset, n, dy_);
    if (form_.settings.activation == Activation::kNone) return dy;
    spans::Normalize(c, x, Read(kResidual, offset, n, other_), n, z_);
    spans::ActivationGradient(form_.settings.activation, static_cast<float>(form_.settings.alpha),
                              dy, n, z_);
    return z_;
  }

  void Apply(const spans::Coefficients& c, int64_t offset, int n) {
    const Settings& settings = form_.settings;
    const float* x = X(offset, n);
    const Operand out = form_.out();
    float* result = form_.backward() ? other_ : z_;
    if (form_.has(out) && form_.dtype[out] == DType::kFloat32)
      result = static_cast<float*>(program_.data[out]) + offset;
    if (form_.backward()) {
      const float* gradient = Gradient(c, x, offset, n);
      Write(kDresidual, gradient, offset, n);
      spans::InputGradient(c, settings.frozen, x, gradient, n, result);
    } else {
      spans::Normalize(c, x, Read(kResidual, offset, n, other_), n, result);
      spans::Activate(settings.activation, static_cast<float>(settings.alpha), n, result);
    }
    Write(out, result, offset, n);
  }

 private:
  static constexpr int kCacheLine = 64;

  // A small tensor is likely to be in cache, where asking for it only costs time.
  static int64_t PrefetchEnd(const Form& form) {
    return form.elements() * SizeOf(form.dtype[kX]) < (4 << 20) ? 0 : form.elements();
  }

  const float* Read(Operand operand, int64_t offset, int n, float* buffer) const {
    return form_.has(operand)
               ? spans::Widen(program_.data[operand], form_.dtype[operand], offset, n, buffer)
               : nullptr;
  }

  void Write(Operand operand, const float* values, int64_t offset, int n) const {
    if (!form_.has(operand)) return;
    spans::Narrow(values, n, static_cast<float>(1 / form_.settings.out_quant_scale),
                  program_.data[operand], form_.dtype[operand], offset);
  }

  const Program& program_;
  const Form& form_;
  const Dense& dense_;
  const int64_t prefetch_end_;
  alignas(64) float x_[spans::kMaxSpan];
  alignas(64) float dy_[spans::kMaxSpan];
  alignas(64) float z_[spans::kMaxSpan];
  alignas(64) float other_[spans::kMaxSpan];
};

}  // namespace normd::internal

#endif  // KERNELS_CPU_OPERANDS_H_
