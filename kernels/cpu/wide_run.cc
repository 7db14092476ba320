#include "kernels/cpu/wide_run.h"

#include <algorithm>
#include <array>

#include "kernels/cpu/operands.h"
#include "kernels/cpu/parameter_totals.h"

namespace normd::internal {
namespace {

// The scale and the bias of one span.
struct SpanParameters {
  alignas(64) float scale[spans::kMaxSpan];
  alignas(64) float bias[spans::kMaxSpan];

  void Load(const Channels& channels, int64_t row, int64_t at, int n) {
    channels.Parameters(kScale, row, at, n, scale);
    channels.Parameters(kBias, row, at, n, bias);
  }

  spans::Coefficients With(const ChannelValues& values) const {
    spans::Coefficients c = values.AsUniform();
    c.parameters_vary = true;
    c.scale = scale;
    c.bias = bias;
    return c;
  }
};

}  // namespace

bool WideRun::Suits(const Form& form, const Rows& rows) {
  return std::ranges::all_of(std::array{kDscale, kDbias}, [&](Operand out) {
    return !form.has(out) || ParameterTotals::Elements(form, out) == rows.sets * rows.width;
  });
}

void WideRun::Run(const Buffers& buffers, void* workspace, Threads threads) {
  Bind(buffers, workspace, program_);
  ParallelFor(threads, program_.form.statistics, [&](int64_t row) { ReduceRow(row); });
  const auto spans = CeilDiv<int64_t>(rows_.width, spans::kMaxSpan);
  ParallelFor(threads, rows_.sets * spans,
              [&](int64_t i) { ApplySpan(i / spans, i % spans * spans::kMaxSpan); });
}

void WideRun::ReduceRow(int64_t row) const {
  const Form& form = program_.form;
  const auto count = static_cast<double>(rows_.width);
  const Channels channels(program_, rows_.axes);
  Operands operands(program_, rows_.axes);
  operands.StartAtRow(rows_, row, row);
  operands.LookAhead(spans::kMaxSpan);
  if (form.settings.source == Source::kData) {
    const double pivot = operands.First(0);
    double sum = 0, squares = 0;
    ForEachSpan(0, rows_.width, [&](int64_t at, int n) {
      spans::SumMoments(operands.X(at, n), n, pivot, {&sum, &squares});
    });
    program_.partials[row] = channels.Moments(count, pivot, sum, squares);
  }
  CombineMoments(program_, row);
  if (!form.sums_gradients()) return;
  const ChannelValues values = channels.Statistics(row);
  SpanParameters parameters;
  Partial total{count};
  ForEachSpan(0, rows_.width, [&](int64_t at, int n) {
    parameters.Load(channels, row, at, n);
    operands.SumGradients(parameters.With(values), at, n, {&total.first, &total.second}, {});
  });
  program_.totals[row] = total;
}

void WideRun::ApplySpan(int64_t set, int64_t at) const {
  const Form& form = program_.form;
  const auto n = static_cast<int>(std::min<int64_t>(spans::kMaxSpan, rows_.width - at));
  const int64_t first = set * rows_.rows_per_set;
  const int64_t end = first + rows_.rows_per_set;
  const Channels channels(program_, rows_.axes);
  Operands operands(program_, rows_.axes);
  SpanParameters parameters;
  parameters.Load(channels, first, at, n);
  alignas(64) double dbias[spans::kMaxSpan] = {}, dscale[spans::kMaxSpan] = {};
  for (int64_t row = first; row < end; ++row) {
    operands.StartAtRow(rows_, row, std::min(row + 1, end - 1));
    ChannelValues values = channels.Statistics(row);
    if (form.sums_gradients()) {
      const Partial& total = program_.totals[row];
      values.offset = form.settings.centered ? static_cast<float>(total.first / total.count) : 0;
      values.slope = static_cast<float>(total.second / total.count);
    }
    if (form.has_parameter_gradients())
      operands.SumGradients(parameters.With(values), at, n, {}, {dbias, dscale});
    if (form.applies()) operands.Apply(parameters.With(values), at, n);
  }
  for (const Operand out : OperandSet(form.present) & OperandSet{kDscale, kDbias}) {
    const int64_t start = channels.Offset(out, first, at);
    const int64_t stride = channels.Offset(out, 0, 1);
    for (int i = 0; i < n; ++i) {
      StoreElement(program_.data[out], form.dtype[out], start + i * stride,
                   out == kDscale ? dscale[i] : dbias[i]);
    }
  }
}

}  // namespace normd::internal
