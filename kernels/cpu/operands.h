#ifndef KERNELS_CPU_OPERANDS_H_
#define KERNELS_CPU_OPERANDS_H_

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "kernels/cpu/host.h"
#include "kernels/cpu/spans.h"
#include "kernels/problem/layouts.h"

namespace normd::internal {

enum class Phase : uint8_t { kMoments, kGradients, kApply };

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

// Reads and writes a problem's tensors, a channel or a span at a time.
class Operands {
 public:
  Operands(const Program& program, const SmallAxes& axes)
      : program_(program), form_(program.form), axes_(axes), prefetches_(Prefetches(form_)) {}

  int64_t Offset(Operand operand, int64_t statistic, int64_t depth) const {
    int64_t offset = depth * StrideOn(form_, axes_.depth, operand);
    auto rest = static_cast<uint32_t>(statistic);
    for (int i = kMaxKeptAxes; i-- > 0 && rest != 0;) {
      const Axis& axis = form_.axes[axes_.kept[i]];
      if (rest < axis.extent) return offset + rest * axis.stride[operand];
      offset += rest % static_cast<uint32_t>(axis.extent) * axis.stride[operand];
      rest /= static_cast<uint32_t>(axis.extent);
    }
    return offset;
  }

  // The scale, bias or small addend of `n` consecutive channels of one statistic.
  void Parameters(Operand operand, int64_t statistic, int64_t depth, int64_t n, float* to) const {
    if (!form_.has(operand)) {
      std::fill_n(to, n, operand == kScale ? 1 : 0);
      return;
    }
    const void* data = program_.data[operand];
    const DType dtype = form_.dtype[operand];
    const int64_t first = Offset(operand, statistic, depth);
    const int64_t stride = Offset(operand, 0, 1);
    const double offset = operand == kScale ? form_.settings.scale_offset : 0;
    for (int64_t i = 0; i < n; ++i)
      to[i] = static_cast<float>(LoadElement(data, dtype, first + i * stride) + offset);
  }

  float Parameter(Operand operand, int64_t statistic, int64_t depth) const {
    float value = 0;
    Parameters(operand, statistic, depth, 1, &value);
    return value;
  }

  // From here on, offsets count from the start of this row in each tensor.
  void StartAtRow(const Rows& rows, int64_t row) {
    for (const Operand operand : kElementwiseSet& OperandSet(form_.present))
      start_[operand] = rows.gapped ? Offset(operand, row, 0) : row * rows.width;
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

  // The mean and the inverse variance of a statistic that has been combined. An int8 x stays in
  // whole steps.
  ChannelValues Statistics(int64_t statistic) const {
    const double unit = form_.settings.x_quant_scale;
    const Statistic& known = program_.statistic[statistic];
    // Past this, x - mean may overflow float32.
    const bool in_range = known.inv_variance == 0 || known.inv_variance > 1e-30;
    return {.mean = static_cast<float>(known.mean / unit),
            .inv_variance = in_range ? static_cast<float>(known.inv_variance * unit) : NAN};
  }

  // For `with_sums`, the statistic's gradient sums must have been combined too.
  ChannelValues Channel(int64_t statistic, int64_t depth, bool with_sums) const {
    const Settings& settings = form_.settings;
    ChannelValues values = Statistics(statistic);
    values.scale = Parameter(kScale, statistic, depth);
    values.bias = Parameter(kBias, statistic, depth);
    if (with_sums && form_.finds_dx() && !settings.frozen) {
      const Partial& sums =
          (form_.has(kGlobalSums) ? static_cast<Partial*>(program_.data[kGlobalSums])
                                  : program_.totals)[statistic];
      const double weight = (settings.uniform_scale ? values.scale : 1) / sums.count;
      values.offset = settings.centered ? static_cast<float>(sums.first * weight) : 0;
      values.slope = static_cast<float>(sums.second * weight);
    }
    return values;
  }

  double First(int64_t offset) { return *X(offset, 1); }

  // From sums about a pivot, in the units that x is stored in.
  Partial Moments(double count, double pivot, double sum, double squares) const {
    if (count == 0) return {};
    const double unit = form_.settings.x_quant_scale;
    const double centred = squares - sum * (sum / count);
    return {count, (pivot + sum / count) * unit, (centred < 0 ? 0 : centred) * unit * unit};
  }

  // Element i of a span belongs to statistic (first_channel + i % width) / depth. Only frozen
  // statistics need to know.
  void PlaceChannels(int64_t first_channel, int width, int64_t depth) {
    channels_ = {first_channel, width, depth};
  }
  int64_t StatisticOf(int i) const {
    return (channels_.first + i % channels_.width) / channels_.depth;
  }

  // Calls visit(i, lost) for each gradient of the last span that lost digits in becoming a float.
  template <typename Visit>
  void ForEachRounded(const Visit& visit) const {
    for (int k = 0; k < far_count_; ++k) visit(far_[k].index, far_[k].lost);
  }

  // Turns float64 sums of the gradient, and of its product with x itself, into the usual ones.
  Partial Normalized(int64_t statistic, const Partial& sums) const {
    const Statistic& known = program_.statistic[statistic];
    return {sums.count, sums.first, (sums.second - known.mean * sums.first) * known.inv_variance};
  }

  // Asks for a span that `phase` will come to. Without it, memory idles while
  // the span before is worked on in L1.
  void Prefetch(Phase phase, int64_t offset, int n) const {
    if (!prefetches_ || offset + n > form_.elements()) return;
    const auto ask = [&](Operand operand) {
      if (!tensors_.has(operand)) return;
      const int64_t size = SizeOf(form_.dtype[operand]);
      const char* from =
          static_cast<const char*>(program_.data[operand]) + (start_[operand] + offset) * size;
      for (int64_t i = 0; i < n * size; i += kCacheLine) {
        __builtin_prefetch(from + i);
        asm volatile("");  // GCC deletes a loop that only prefetches.
      }
    };
    ask(kX);
    ask(kAddend);
    if (phase == Phase::kMoments) return;
    ask(kDy);
    ask(kResidual);
    if (phase != Phase::kApply) return;
    ask(form_.out());
    ask(form_.backward() ? kDsum : kSum);
  }

  // The pointers below stay valid until the next call.

  // Gives x + addend, rounded to the type of x.
  const float* X(int64_t offset, int n) {
    const float* x = ReadOfSample(kX, offset, n, x_);
    if (!form_.has(kAddend)) return x;
    spans::Add(x, tensors_.has(kAddend) ? Read(kAddend, offset, n, addend_) : addend_, n, x_);
    const DType dtype = form_.dtype[kX];
    if (dtype == DType::kFloat32) return x_;
    uint16_t rounded[spans::kMaxSpan];
    spans::Narrow(x_, n, 1, rounded, dtype, 0);
    return spans::Widen(rounded, dtype, 0, n, x_);
  }

  // The gradient at the activation's input.
  const float* Gradient(const spans::Coefficients& c, const float* x, int64_t offset, int n) {
    const float* dy = ReadOfSample(kDy, offset, n, dy_);
    if (form_.settings.activation == Activation::kNone) return dy;
    spans::Normalize(c, x, Read(kResidual, offset, n, other_), n, z_);
    spans::ActivationGradient(form_.settings.activation, static_cast<float>(form_.settings.alpha),
                              dy, n, z_);
    if (form_.settings.frozen && !OnlySelects(form_.settings.activation))
      RedoFarGradients(c, x, offset, n);
    return z_;
  }

  // Writes the outputs of the shape of x, and returns y or dx as it was before rounding.
  const float* Apply(const spans::Coefficients& c, int64_t offset, int n) {
    const Settings& settings = form_.settings;
    const float* x = X(offset, n);
    const Operand out = form_.out();
    float* result = form_.backward() ? other_ : z_;
    if (form_.has(out) && form_.dtype[out] == DType::kFloat32)
      result = static_cast<float*>(program_.data[out]) + start_[out] + offset;
    if (form_.backward()) {
      const float* gradient = Gradient(c, x, offset, n);
      Write(kDresidual, gradient, offset, n);
      spans::InputGradient(c, settings.frozen, x, gradient, n, result);
      if (const float* dsum = Read(kDsum, offset, n, dy_)) spans::Add(result, dsum, n, result);
      Write(kDaddend, result, offset, n);
    } else {
      Write(kSum, x, offset, n);
      spans::Normalize(c, x, Read(kResidual, offset, n, other_), n, result);
      spans::Activate(settings.activation, static_cast<float>(settings.alpha), n, result);
    }
    Write(out, result, offset, n);
    return result;
  }

 private:
  static constexpr int kCacheLine = 64;

  // A small tensor is likely to be in cache, where asking for it only costs time.
  static bool Prefetches(const Form& form) {
    return form.elements() * SizeOf(form.dtype[kX]) >= (4 << 20);
  }

  void RedoFarGradients(const spans::Coefficients& c, const float* x, int64_t offset, int n) {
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
          load(kScale, Offset(kScale, statistic, 0), 1) + form_.settings.scale_offset;
      const double z = (x[i] - known.mean) * known.inv_variance * scale +
                       load(kBias, Offset(kBias, statistic, 0), 0) + load(kResidual, offset + i, 0);
      const double exact = ActivationGradient(form_.settings.activation, form_.settings.alpha, z,
                                              load(kDy, offset + i, 0));
      z_[i] = static_cast<float>(exact);
      far_[far_count_++] = {i, static_cast<float>(exact - z_[i])};
    }
  }

  const float* Read(Operand operand, int64_t offset, int n, float* buffer) const {
    return tensors_.has(operand) ? spans::Widen(program_.data[operand], form_.dtype[operand],
                                                start_[operand] + offset, n, buffer)
                                 : nullptr;
  }

  const float* ReadOfSample(Operand operand, int64_t offset, int n, float* buffer) const {
    if (!bad_length_) return Read(operand, offset, n, buffer);
    std::fill_n(buffer, n, NAN);
    return buffer;
  }

  void Write(Operand operand, const float* values, int64_t offset, int n) const {
    if (!tensors_.has(operand)) return;
    spans::Narrow(values, n, static_cast<float>(1 / form_.settings.out_quant_scale),
                  program_.data[operand], form_.dtype[operand], start_[operand] + offset);
  }

  const Program& program_;
  const Form& form_;
  const SmallAxes& axes_;
  const bool prefetches_;
  OperandSet tensors_ = MovedTensors(form_);
  bool bad_length_ = false;
  int64_t start_[kNumOperands] = {};
  struct {
    int64_t first = 0;
    int width = 1;
    int64_t depth = 1;
  } channels_;
  struct Far {
    int index;
    float lost;
  };
  int far_count_ = 0;
  Far far_[spans::kMaxSpan];
  alignas(64) float x_[spans::kMaxSpan];
  alignas(64) float addend_[spans::kMaxSpan];
  alignas(64) float dy_[spans::kMaxSpan];
  alignas(64) float z_[spans::kMaxSpan];
  alignas(64) float other_[spans::kMaxSpan];
};

}  // namespace normd::internal

#endif  // KERNELS_CPU_OPERANDS_H_
