#ifndef KERNELS_CPU_OPERANDS_H_
#define KERNELS_CPU_OPERANDS_H_

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "kernels/cpu/channels.h"
#include "kernels/cpu/host.h"
#include "kernels/cpu/spans.h"
#include "kernels/problem/layouts.h"

namespace normd::internal {

// A piece of work has this many elements: enough pieces for many threads, each long enough to hide
// its set-up.
inline int64_t PieceElements(const Form& form) {
  return std::clamp<int64_t>(form.elements() / 128, 1 << 13, 1 << 18);
}

// How many steps of this many elements a walk looks ahead to prefetch. Half or twice the distance
// does about as well.
inline int64_t StepsAhead(int64_t elements) { return CeilDiv<int64_t>(spans::kMaxSpan, elements); }

template <typename Body>
void ForEachSpan(int64_t offset, int64_t length, const Body& body) {
  for (int64_t done = 0; done < length; done += spans::kMaxSpan)
    body(offset + done, static_cast<int>(std::min<int64_t>(spans::kMaxSpan, length - done)));
}

// Reads and writes a problem's tensors of the shape of x, a span at a time.
class Operands {
 public:
  Operands(const Program& program, const SmallAxes& axes)
      : program_(program), form_(program.form), channels_(program, axes) {}

  // From here on, each span prefetches the one that lies this much further on.
  void LookAhead(int64_t elements) {
    for (const Operand operand : tensors_) ahead_[operand] = elements;
  }

  // From here on, offsets count from the start of `row` in each tensor, and `later` is prefetched.
  void StartAtRow(const Rows& rows, int64_t row, int64_t later) {
    for (const Operand operand : tensors_) {
      start_[operand] = rows.gapped ? channels_.Offset(operand, row, 0) : row * rows.width;
      ahead_[operand] = (rows.gapped ? channels_.Offset(operand, later, 0) : later * rows.width) -
                        start_[operand];
    }
  }

  // Gives the place for a small addend's values, which every span from here on starts with.
  float* UseSmallAddend() {
    tensors_ -= kBroadcastSet;
    return addend_;
  }

  // From here on, spans belong to this sample. Returns how many of its positions are real.
  int64_t EnterSample(int64_t sample) {
    const int64_t length = static_cast<const int64_t*>(program_.data[kLengths])[sample];
    bad_length_ = !form_.padding.Allows(length);
    return form_.padding.Positions(length);
  }

  // Writes the outputs of padding.
  void Clear(int64_t offset, int64_t n) const {
    for (const Operand output : tensors_& kOutputSet) {
      const int64_t size = SizeOf(form_.dtype[output]);
      std::memset(static_cast<char*>(program_.data[output]) + offset * size, 0, n * size);
    }
  }

  double First(int64_t offset) {
    const spans::Input& x = X(offset, 1);
    return LoadElement(x.data, x.dtype, 0);
  }

  void Pivots(int64_t offset, int n, double* pivots) {
    spans::Convert(X(offset, n), n, {dx_});
    std::copy_n(dx_, n, pivots);
  }

  // Element i of a span belongs to statistic (first_channel + i % width) / depth. Only frozen
  // statistics need to know.
  void PlaceChannels(int64_t first_channel, int width, int64_t depth) {
    place_ = {first_channel, width, depth};
  }
  int64_t StatisticOf(int i) const { return (place_.first + i % place_.width) / place_.depth; }

  // Gives x + addend, rounded to the type of x. It stays valid until the next call.
  const spans::Input& X(int64_t offset, int n) {
    AimAtSample(inputs_.x, kX, offset, n);
    if (form_.has(kAddend)) AddAddend(offset, n);
    return inputs_.x;
  }

  void SumGradients(const spans::Coefficients& c, int64_t offset, int n, spans::Sums whole,
                    spans::Sums each, float weight = 1) {
    const spans::Inputs& inputs = InputsOf(c, offset, n);
    spans::SumGradients(c, inputs, n, {whole, each, weight, form_.settings.frozen},
                        stores_gradient_ ? Write(kDresidual, offset, n) : spans::Output{});
    for (int k = 0; k < far_count_; ++k) {
      const auto [i, lost] = far_[k];
      const spans::Sums sums =
          whole.first != nullptr ? whole : spans::Sums{each.first + i, each.second + i};
      *sums.first += lost;
      *sums.second += lost * LoadElement(inputs.x.data, inputs.x.dtype, i);
    }
  }

  // Writes the outputs of the shape of x.
  void Apply(const spans::Coefficients& c, int64_t offset, int n) {
    if (!form_.backward()) {
      const spans::Inputs& inputs = InputsOf(c, offset, n);
      if (tensors_.has(kSum)) spans::Convert(inputs.x, n, Write(kSum, offset, n));
      spans::Forward(c, inputs, n, Write(kY, offset, n));
    } else if (tensors_.has_any({kDsum, kDaddend})) {
      ApplyAndKeepDx(c, offset, n);
    } else {
      Backward(c, offset, n, Write(kDx, offset, n));
    }
  }

  // Also returns dx as it was before rounding, which stays valid until the next call.
  const float* ApplyAndKeepDx(const spans::Coefficients& c, int64_t offset, int n) {
    Backward(c, offset, n, {dx_});
    if (tensors_.has(kDsum)) spans::Add({dx_}, Read(kDsum, offset, n), n, {dx_});
    for (const Operand output : tensors_& OperandSet{kDx, kDaddend})
      spans::Convert({dx_}, n, Write(output, offset, n));
    return dx_;
  }

 private:
  void Backward(const spans::Coefficients& c, int64_t offset, int n, const spans::Output& dx) {
    const bool frozen = form_.settings.frozen;
    if (!stores_gradient_)
      return spans::Backward(c, InputsOf(c, offset, n), frozen, n, Write(kDresidual, offset, n),
                             dx);
    X(offset, n);
    Aim(inputs_.dy, kDresidual, offset, n);
    inputs_.activation = Activation::kNone;
    spans::Backward(c, inputs_, frozen, n, {}, dx);
  }

  void AddAddend(int64_t offset, int n) {
    spans::Add(inputs_.x, tensors_.has(kAddend) ? Read(kAddend, offset, n) : spans::Input{addend_},
               n, {x_, form_.dtype[kX]});
    inputs_.x = {x_, form_.dtype[kX]};
  }

  const spans::Inputs& InputsOf(const spans::Coefficients& c, int64_t offset, int n) {
    X(offset, n);
    if (form_.backward()) AimAtSample(inputs_.dy, kDy, offset, n);
    Aim(inputs_.residual, kResidual, offset, n);
    inputs_.activation = form_.settings.activation;
    if (redoes_far_gradients_) RedoFarGradients(c, offset, n);
    return inputs_;
  }

  // Puts the gradient in the place of dy, and notes what each far one loses in becoming a float.
  void RedoFarGradients(const spans::Coefficients& c, int64_t offset, int n) {
    spans::SumGradients(c, inputs_, n, {}, {gradient_});
    inputs_.dy = {gradient_};
    inputs_.activation = Activation::kNone;
    const spans::Input& x = inputs_.x;
    const auto load = [&](Operand operand, int64_t at, double absent) {
      return form_.has(operand) ? LoadElement(program_.data[operand], form_.dtype[operand], at)
                                : absent;
    };
    uint8_t marks[spans::kMaxSpan];
    spans::MarkFar(c, x, n, marks);
    far_count_ = 0;
    for (int i = 0; const void* found = std::memchr(marks + i, 1, n - i); ++i) {
      i = static_cast<int>(static_cast<const uint8_t*>(found) - marks);
      const int64_t statistic = StatisticOf(i);
      const Statistic& known = program_.statistic[statistic];
      const double scale =
          load(kScale, channels_.Offset(kScale, statistic, 0), 1) + form_.settings.scale_offset;
      const double z = (LoadElement(x.data, x.dtype, i) - known.mean) * known.inv_variance * scale +
                       load(kBias, channels_.Offset(kBias, statistic, 0), 0) +
                       load(kResidual, offset + i, 0);
      const double exact = ActivationGradient(form_.settings.activation, form_.settings.alpha, z,
                                              load(kDy, offset + i, 0));
      gradient_[i] = static_cast<float>(exact);
      far_[far_count_++] = {i, static_cast<float>(exact - gradient_[i])};
    }
  }

  // This fills in a span where it lies. A copy of one that was just written would stall the load.
  template <typename Span>
  void Aim(Span& span, Operand operand, int64_t offset, int n) const {
    if (!tensors_.has(operand)) return;
    span.dtype = form_.dtype[operand];
    span.data = static_cast<char*>(program_.data[operand]) +
                (start_[operand] + offset) * SizeOf(span.dtype);
    span.ahead = offset + ahead_[operand] + n > form_.elements() ? 0 : ahead_[operand];
  }

  void AimAtSample(spans::Input& span, Operand operand, int64_t offset, int n) {
    if (!bad_length_) return Aim(span, operand, offset, n);
    std::fill_n(nans_, n, NAN);
    span = {nans_};
  }

  spans::Input Read(Operand operand, int64_t offset, int n) const {
    spans::Input span;
    Aim(span, operand, offset, n);
    return span;
  }

  spans::Output Write(Operand operand, int64_t offset, int n) const {
    spans::Output span{.multiplier = multiplier_};
    Aim(span, operand, offset, n);
    return span;
  }

  const Program& program_;
  const Form& form_;
  const Channels channels_;
  // SumGradients writes the gradient to dresidual, and Apply reads it from there.
  const bool stores_gradient_ = form_.sums_gradients() && DresidualHoldsGradient(form_);
  const bool redoes_far_gradients_ = form_.settings.frozen && form_.backward() &&
                                     !form_.settings.slope_from_y &&
                                     !OnlySelects(form_.settings.activation);
  const float multiplier_ = static_cast<float>(1 / form_.settings.out_quant_scale);
  OperandSet tensors_ = MovedTensors(form_);
  spans::Inputs inputs_{.alpha = static_cast<float>(form_.settings.alpha),
                        .slope_from_y = form_.settings.slope_from_y};
  bool bad_length_ = false;
  int64_t start_[kNumOperands] = {};
  int64_t ahead_[kNumOperands] = {};
  struct {
    int64_t first = 0;
    int width = 1;
    int64_t depth = 1;
  } place_;
  struct Far {
    int index;
    float lost;
  };
  int far_count_ = 0;
  Far far_[spans::kMaxSpan];
  alignas(64) float x_[spans::kMaxSpan];
  alignas(64) float addend_[spans::kMaxSpan];
  alignas(64) float gradient_[spans::kMaxSpan];
  alignas(64) float dx_[spans::kMaxSpan];
  alignas(64) float nans_[spans::kMaxSpan];
};

}  // namespace normd::internal

#endif  // KERNELS_CPU_OPERANDS_H_
