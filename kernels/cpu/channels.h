#ifndef KERNELS_CPU_CHANNELS_H_
#define KERNELS_CPU_CHANNELS_H_

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "kernels/cpu/spans.h"
#include "kernels/general/program.h"
#include "kernels/problem/layouts.h"
#include "normd/kernels/elements.h"

namespace normd::internal {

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

// Reads what a problem has for each channel: its parameters, statistics and sums.
class Channels {
 public:
  Channels(const Program& program, const SmallAxes& axes)
      : program_(program), form_(program.form), axes_(axes) {}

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
    if (n >= 64 && n <= spans::kMaxSpan && stride == 1 && offset == 0 && dtype != DType::kFloat64) {
      const char* from = static_cast<const char*>(data) + first * SizeOf(dtype);
      return spans::Convert({from, dtype}, static_cast<int>(n), {to});
    }
    for (int64_t i = 0; i < n; ++i)
      to[i] = static_cast<float>(LoadElement(data, dtype, first + i * stride) + offset);
  }

  float Parameter(Operand operand, int64_t statistic, int64_t depth) const {
    float value = 0;
    Parameters(operand, statistic, depth, 1, &value);
    return value;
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

  // A statistic's gradient sums: in this shard if the call has it, and otherwise in the workspace.
  Partial& Sums(Operand shard, int64_t statistic) const {
    if (!form_.has(shard)) return program_.totals[statistic];
    return static_cast<Partial*>(program_.data[shard])[Offset(shard, statistic, 0)];
  }

  // For `with_sums`, the statistic's gradient sums must have been combined too.
  ChannelValues Channel(int64_t statistic, int64_t depth, bool with_sums) const {
    const Settings& settings = form_.settings;
    ChannelValues values = Statistics(statistic);
    values.scale = Parameter(kScale, statistic, depth);
    values.bias = Parameter(kBias, statistic, depth);
    if (with_sums && form_.finds_dx() && !settings.frozen) {
      const Partial& sums = Sums(kGlobalSums, statistic);
      const double weight = (settings.uniform_scale ? values.scale : 1) / sums.count;
      values.offset = settings.centered ? static_cast<float>(sums.first * weight) : 0;
      values.slope = static_cast<float>(sums.second * weight);
    }
    return values;
  }

  // From sums about a pivot, in the units that x is stored in.
  Partial Moments(double count, double pivot, double sum, double squares) const {
    if (count == 0) return {};
    const double unit = form_.settings.x_quant_scale;
    const double centred = squares - sum * (sum / count);
    return {count, (pivot + sum / count) * unit, (centred < 0 ? 0 : centred) * unit * unit};
  }

  // Turns float64 sums of the gradient, and of its product with x itself, into the usual ones.
  Partial Normalized(int64_t statistic, const Partial& sums) const {
    const Statistic& known = program_.statistic[statistic];
    return {sums.count, sums.first, (sums.second - known.mean * sums.first) * known.inv_variance};
  }

 private:
  const Program& program_;
  const Form& form_;
  const SmallAxes& axes_;
};

}  // namespace normd::internal

#endif  // KERNELS_CPU_CHANNELS_H_
