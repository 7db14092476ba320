#include "kernels/cpu/layer_run.h"

#include <algorithm>

#include "kernels/cpu/operands.h"
#include "kernels/cpu/parameter_totals.h"

namespace normd::internal {
namespace {

// A tile of columns has at most this many positions, and about this many elements, which fit L2.
constexpr int kMostPositions = 512;
constexpr int64_t kTileElements = 1 << 16;

constexpr int kMostRows = 16;

}  // namespace

LayerRun::LayerRun(const Form& form, const Rows& rows)
    : program_(MakeCombiner(form, 1, 1)), axes_(rows.axes), rows_(rows) {
  // A unit converts its parameters once, and needs some rows to spread that over.
  const int64_t least = std::min<int64_t>(16, CeilDiv<int64_t>(form.statistics, 16));
  items_per_unit_ =
      std::min(rows.rows_per_set,
               std::max({least, PieceElements(form) / rows.width, form.statistics / 128}));
  units_ = rows.sets * CeilDiv(rows.rows_per_set, items_per_unit_);
  LayOut();
}

LayerRun::LayerRun(const Form& form, const Columns& columns)
    : program_(MakeCombiner(form, 1, 1)), axes_(columns.axes), columns_(columns) {
  const int64_t widest =
      std::clamp<int64_t>(kTileElements / columns.depth / 64 * 64, 128, kMostPositions);
  tile_width_ = RoundUp<int64_t>(CeilDiv(columns.inner, CeilDiv(columns.inner, widest)), 32);
  tiles_per_outer_ = CeilDiv(columns.inner, tile_width_);
  items_per_unit_ = CeilDiv<int64_t>(columns.outer * tiles_per_outer_, 128);
  units_ = CeilDiv(columns.outer * tiles_per_outer_, items_per_unit_);
  LayOut();
}

void LayerRun::LayOut() {
  const Form& form = program_.form;
  const int64_t pairs = units_ * form.count * 2;
  parameters_ = WorkspaceBytes(program_);
  sums_ = parameters_ + RoundUp<size_t>(pairs * sizeof(float), 16);
  totals_ = sums_ + (form.backward() ? pairs * sizeof(double) : 0);
  workspace_bytes_ = totals_ + ParameterTotals::Bytes(form);
}

int64_t LayerRun::FirstStatistic(int64_t unit) const {
  // All columns have the same parameters, so any statistic will do for them.
  if (!rows_) return 0;
  const int64_t per_set = units_ / rows_->sets;
  return unit / per_set * rows_->rows_per_set + unit % per_set * items_per_unit_;
}

void LayerRun::Run(const Buffers& buffers, void* workspace, Threads threads) {
  Bind(buffers, workspace, program_);
  const Form& form = program_.form;
  const Channels channels(program_, axes_);
  char* const memory = static_cast<char*>(workspace);
  const auto scratch_of = [&](int64_t unit) {
    return Scratch{reinterpret_cast<float*>(memory + parameters_) + unit * 2 * form.count,
                   form.backward()
                       ? reinterpret_cast<double*>(memory + sums_) + unit * 2 * form.count
                       : nullptr};
  };
  ParallelFor(threads, units_, [&](int64_t unit) {
    const Scratch scratch = scratch_of(unit);
    channels.Parameters(kScale, FirstStatistic(unit), 0, form.count, scratch.parameters);
    channels.Parameters(kBias, FirstStatistic(unit), 0, form.count,
                        scratch.parameters + form.count);
    if (form.backward()) std::fill_n(scratch.sums, 2 * form.count, 0);
    if (rows_) return RunRows(unit, scratch);
    const int64_t end = std::min((unit + 1) * items_per_unit_, columns_->outer * tiles_per_outer_);
    for (int64_t tile = unit * items_per_unit_; tile < end; ++tile) RunTile(tile, scratch);
  });
  for (const Operand out : {kDscale, kDbias}) {
    if (!form.has(out)) continue;
    const ParameterTotals totals(program_, out, memory + totals_);
    const int64_t stride = channels.Offset(out, 0, 1);
    for (int64_t unit = 0; unit < units_; ++unit) {
      double* into = totals.At(channels.Offset(out, FirstStatistic(unit), 0));
      const double* sums = scratch_of(unit).sums + (out == kDscale ? form.count : 0);
      for (int64_t depth = 0; depth < form.count; ++depth) into[depth * stride] += sums[depth];
    }
    totals.Store();
  }
}

void LayerRun::RunRows(int64_t unit, const Scratch& scratch) const {
  const Form& form = program_.form;
  const int64_t width = rows_->width;
  const auto count = static_cast<double>(width);
  const int64_t begin = FirstStatistic(unit);
  const int64_t end = std::min(begin + items_per_unit_, RoundUp(begin + 1, rows_->rows_per_set));
  // Narrow rows go through each phase several at a time, so that their divisions and roots overlap.
  const int64_t together = std::min<int64_t>(StepsAhead(width), kMostRows);
  const Channels channels(program_, axes_);
  Operands operands(program_, axes_);
  ChannelValues values[kMostRows];
  const auto walk = [&](int64_t row, const auto& body) {
    operands.StartAtRow(*rows_, row, std::min(row + together, form.statistics - 1));
    ForEachSpan(0, width, body);
  };

  for (int64_t first = begin; first < end; first += together) {
    const int64_t last = std::min(first + together, end);
    for (int64_t row = first; row < last && form.settings.source == Source::kData; ++row) {
      double pivot = 0, sum = 0, squares = 0;
      walk(row, [&](int64_t at, int n) {
        if (at == 0) pivot = operands.First(0);
        spans::SumMoments(operands.X(at, n), n, pivot, {&sum, &squares});
      });
      program_.partials[row] = channels.Moments(count, pivot, sum, squares);
    }
    for (int64_t row = first; row < last; ++row) CombineMoments(program_, row);
    for (int64_t row = first; row < last; ++row) values[row - first] = channels.Statistics(row);
    const auto coefficients = [&](int64_t row, int64_t at) {
      spans::Coefficients c = values[row - first].AsUniform();
      c.parameters_vary = true;
      c.scale = scratch.parameters + at;
      c.bias = c.scale + width;
      return c;
    };
    for (int64_t row = first; row < last && form.backward(); ++row) {
      double sum = 0, moment = 0;
      walk(row, [&](int64_t at, int n) {
        operands.SumGradients(coefficients(row, at), at, n, {&sum, &moment},
                              {scratch.sums + at, scratch.sums + width + at});
      });
      values[row - first].offset = form.settings.centered ? static_cast<float>(sum / count) : 0;
      values[row - first].slope = static_cast<float>(moment / count);
    }
    for (int64_t row = first; row < last && form.applies(); ++row)
      walk(row, [&](int64_t at, int n) { operands.Apply(coefficients(row, at), at, n); });
  }
}

void LayerRun::RunTile(int64_t tile, const Scratch& scratch) const {
  const Form& form = program_.form;
  const auto [outers, depth, inner, axes] = *columns_;
  const auto count = static_cast<double>(depth);
  const int64_t position = tile % tiles_per_outer_ * tile_width_;
  const int64_t first = tile / tiles_per_outer_ * inner + position;
  const int64_t start = tile / tiles_per_outer_ * depth * inner + position;
  const auto n = static_cast<int>(std::min(tile_width_, inner - position));
  const Channels channels(program_, axes_);
  Operands operands(program_, axes_);
  operands.LookAhead(StepsAhead(n) * inner);
  alignas(64) float mean[kMostPositions], inv_variance[kMostPositions], offset[kMostPositions],
      slope[kMostPositions];
  const auto walk = [&, depth = depth, inner = inner](const auto& body) {
    for (int64_t d = 0; d < depth; ++d) {
      body(d, start + d * inner,
           spans::Coefficients{true, false, mean, inv_variance, offset, slope,
                               scratch.parameters + d, scratch.parameters + depth + d});
    }
  };

  alignas(64) double firsts[kMostPositions] = {}, seconds[kMostPositions] = {};
  if (form.settings.source == Source::kData) {
    alignas(64) double pivot[kMostPositions];
    operands.Pivots(start, n, pivot);
    walk([&](int64_t /*d*/, int64_t at, const spans::Coefficients& /*c*/) {
      spans::AddMoments(operands.X(at, n), n, pivot, {firsts, seconds});
    });
    for (int i = 0; i < n; ++i)
      program_.partials[first + i] = channels.Moments(count, pivot[i], std::exchange(firsts[i], 0),
                                                      std::exchange(seconds[i], 0));
  }
  for (int i = 0; i < n; ++i) {
    CombineMoments(program_, first + i);
    const ChannelValues values = channels.Statistics(first + i);
    mean[i] = values.mean;
    inv_variance[i] = values.inv_variance;
  }
  if (form.backward()) {
    double* const dscale = scratch.sums + depth;
    walk([&](int64_t d, int64_t at, const spans::Coefficients& c) {
      operands.SumGradients(c, at, n, {scratch.sums + d, dscale + d}, {firsts, seconds}, *c.scale);
    });
    for (int i = 0; i < n; ++i) {
      offset[i] = form.settings.centered ? static_cast<float>(firsts[i] / count) : 0;
      slope[i] = static_cast<float>(seconds[i] / count);
    }
  }
  if (form.applies())
    walk(
        [&](int64_t /*d*/, int64_t at, const spans::Coefficients& c) { operands.Apply(c, at, n); });
}

}  // namespace normd::internal
