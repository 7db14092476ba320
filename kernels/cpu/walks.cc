#include "kernels/cpu/walks.h"

#include <algorithm>

namespace normd::internal {
namespace {

using spans::kMaxSpan;

// Arrays of this length do not lie a multiple of 4 KiB apart, where a load from one would wait for
// a store to another.
constexpr int kPadded = kMaxSpan + 80;

// A piece is part of one channel.
void RunRuns(const Program& program, const Cuts& cuts, Phase phase, int64_t statistic,
             int64_t piece, Partial* results) {
  const Dense& d = cuts.dense;
  const Channels channels(program, d.axes);
  Operands operands(program, d.axes);
  operands.PlaceChannels(statistic, 1, 1);
  const int64_t depth = piece / cuts.splits;
  const int64_t begin = piece % cuts.splits * cuts.span;
  const int64_t end = std::min(begin + cuts.span, d.rows * d.length);
  const int64_t pitch = d.channels() * d.length;
  const int64_t base =
      statistic / d.groups * d.rows * pitch + (statistic % d.groups * d.depth + depth) * d.length;
  const bool short_rows = d.rows > 1 && d.length <= int64_t{2} * kMaxSpan;
  operands.LookAhead(short_rows ? StepsAhead(d.length) * pitch : kMaxSpan);
  if (d.small_addend) {
    std::fill_n(operands.UseSmallAddend(), std::min<int64_t>(d.length, kMaxSpan),
                channels.Parameter(kAddend, statistic, depth));
  }
  Partial sums{};
  const spans::Sums whole{&sums.first, &sums.second};
  const auto walk = [&](const auto& body) {
    for (int64_t row = begin / d.length; row * d.length < end; ++row) {
      const int64_t run = base + row * pitch;
      const int64_t from = std::max<int64_t>(begin - row * d.length, 0);
      const int64_t to = std::min(end - row * d.length, d.length);
      const int64_t real_end =
          d.lines_per_sample == 0
              ? to
              : std::clamp(operands.EnterSample(run / d.length / d.lines_per_sample), from, to);
      ForEachSpan(run + from, real_end - from, [&](int64_t at, int n) {
        body(at, n);
        sums.count += n;
      });
      if (phase == Phase::kApply && real_end < to) operands.Clear(run + real_end, to - real_end);
    }
  };
  if (phase == Phase::kMoments) {
    double pivot = 0;
    walk([&](int64_t offset, int n) {
      if (sums.count == 0) pivot = operands.First(offset);
      spans::SumMoments(operands.X(offset, n), n, pivot, whole);
    });
    sums = channels.Moments(sums.count, pivot, sums.first, sums.second);
  } else {
    const ChannelValues values = channels.Channel(statistic, depth, phase == Phase::kApply);
    const spans::Coefficients c = values.AsUniform();
    walk([&](int64_t offset, int n) {
      if (phase == Phase::kGradients) return operands.SumGradients(c, offset, n, whole, {});
      if (results == nullptr) return operands.Apply(c, offset, n);
      spans::SumMoments({operands.ApplyAndKeepDx(c, offset, n)}, n, 0, whole);
    });
    if (program.form.settings.frozen) sums = channels.Normalized(statistic, sums);
  }
  if (results != nullptr) results[statistic * cuts.pieces() + piece] = sums;
}

// A piece is some rows of a block of channels.
class Interleaved {
 public:
  Interleaved(const Program& program, const Cuts& cuts, Phase phase, int64_t unit, int64_t piece,
              Partial* results)
      : program_(program),
        results_(results),
        cuts_(cuts),
        phase_(phase),
        channels_(program, cuts.dense.axes),
        operands_(program, cuts.dense.axes),
        split_(piece % cuts.splits) {
    const Dense& d = cuts.dense;
    const int64_t outer = unit / cuts.units_per_outer();
    const int64_t unit_begin = unit % cuts.units_per_outer() * cuts.groups_per_unit * d.depth;
    const int64_t unit_end = std::min(unit_begin + cuts.groups_per_unit * d.depth, d.channels());
    const int64_t begin = unit_begin + piece / cuts.splits * cuts.block_width;
    first_channel_ = outer * d.channels() + begin;
    width_ = static_cast<int>(std::min(cuts.block_width, unit_end - begin));
    operands_.PlaceChannels(first_channel_, width_, d.depth);
    rows_ = std::min(cuts.span, d.rows - split_ * cuts.span);
    first_line_ = outer * d.rows + split_ * cuts.span;
    start_ = first_line_ * d.channels() + begin;
    // Whole rows lie end to end, so short ones are taken several at a time.
    fold_ = width_ == d.channels() && d.lines_per_sample == 0
                ? static_cast<int>(std::clamp<int64_t>(kMaxSpan / 2 / width_, 1, rows_))
                : 1;
  }

  void Run() {
    if (cuts_.dense.small_addend) LoadAddend();
    if (phase_ == Phase::kMoments) return ReduceMoments();
    alignas(64) float mean[kPadded], inv_variance[kPadded], offset[kPadded], slope[kPadded],
        scale[kPadded], bias[kPadded];
    for (int i = 0, n = 0; i < width_; i += n) {
      const int64_t statistic = (first_channel_ + i) / cuts_.dense.depth;
      const int64_t depth = (first_channel_ + i) % cuts_.dense.depth;
      n = static_cast<int>(std::min<int64_t>(width_ - i, cuts_.dense.depth - depth));
      const ChannelValues values = channels_.Channel(statistic, depth, phase_ == Phase::kApply);
      std::fill_n(mean + i, n, values.mean);
      std::fill_n(inv_variance + i, n, values.inv_variance);
      std::fill_n(offset + i, n, values.offset);
      std::fill_n(slope + i, n, values.slope);
      scale[i] = values.scale;
      bias[i] = values.bias;
      if (n == 1) continue;
      channels_.Parameters(kScale, statistic, depth, n, scale + i);
      channels_.Parameters(kBias, statistic, depth, n, bias + i);
    }
    for (float* values : {mean, inv_variance, offset, slope, scale, bias}) Repeat(values);
    const spans::Coefficients c{true, true, mean, inv_variance, offset, slope, scale, bias};
    if (phase_ == Phase::kApply) return Apply(c);
    Sum([&](int64_t at, int n, spans::Sums each) { operands_.SumGradients(c, at, n, {}, each); },
        [&](int i, const Partial& sums) {
          if (!program_.form.settings.frozen) return sums;
          return channels_.Normalized(operands_.StatisticOf(i), sums);
        });
  }

 private:
  void LoadAddend() {
    float* addend = operands_.UseSmallAddend();
    const int64_t depth = cuts_.dense.depth;
    for (int64_t i = 0, channel = first_channel_; i < width_; ++i, ++channel)
      addend[i] = channels_.Parameter(kAddend, channel / depth, channel % depth);
    Repeat(addend);
  }

  void Apply(const spans::Coefficients& c) {
    if (results_ == nullptr) {
      Walk([&](int64_t at, int n) { operands_.Apply(c, at, n); });
      return;
    }
    Sum(
        [&](int64_t at, int n, spans::Sums each) {
          spans::Accumulate(operands_.ApplyAndKeepDx(c, at, n), n, each.first);
        },
        [](int, const Partial& sums) { return sums; });
  }

  bool IsReal(int64_t row) {
    const int64_t lines = cuts_.dense.lines_per_sample;
    const int64_t line = first_line_ + row;
    return lines == 0 || line % lines < operands_.EnterSample(line / lines);
  }

  // Copies the first row's values to the rows that are taken with it.
  template <typename T>
  void Repeat(T* values) const {
    const int total = width_ * fold_;
    for (int done = width_; done < total; done *= 2)
      std::copy_n(values, std::min(done, total - done), values + done);
  }

  // Returns how many rows were real.
  template <typename Body>
  int64_t Walk(const Body& body) {
    int64_t real_rows = rows_;
    const int64_t pitch = cuts_.dense.channels();
    operands_.LookAhead(StepsAhead(int64_t{fold_} * width_) * fold_ * pitch);
    for (int64_t row = 0; row < rows_; row += fold_) {
      const int64_t at = start_ + row * pitch;
      const int n = static_cast<int>(std::min<int64_t>(fold_, rows_ - row)) * width_;
      if (!IsReal(row)) {
        --real_rows;
        if (phase_ == Phase::kApply) operands_.Clear(at, n);
        continue;
      }
      body(at, n);
    }
    return real_rows;
  }

  template <typename Add, typename Finish>
  void Sum(const Add& add, const Finish& finish) {
    alignas(64) double first[kPadded], second[kPadded];
    std::fill_n(first, width_ * fold_, 0);
    std::fill_n(second, width_ * fold_, 0);
    const int64_t rows = Walk([&](int64_t at, int n) { add(at, n, spans::Sums{first, second}); });
    for (int i = 0; i < width_; ++i) {
      Partial sums{.count = static_cast<double>(rows)};
      for (int j = i; j < width_ * fold_; j += width_)
        sums = MergeSums(sums, {0, first[j], second[j]});
      results_[(first_channel_ + i) * cuts_.splits + split_] = finish(i, sums);
    }
  }

  void ReduceMoments() {
    alignas(64) double pivot[kPadded];
    int64_t row = 0;
    while (!IsReal(row) && row + 1 < rows_) ++row;
    operands_.Pivots(start_ + row * cuts_.dense.channels(), width_, pivot);
    Repeat(pivot);
    Sum([&](int64_t at, int n,
            spans::Sums each) { spans::AddMoments(operands_.X(at, n), n, pivot, each); },
        [&](int i, const Partial& sums) {
          return channels_.Moments(sums.count, pivot[i], sums.first, sums.second);
        });
  }

  const Program& program_;
  Partial* const results_;
  const Cuts& cuts_;
  const Phase phase_;
  const Channels channels_;
  Operands operands_;
  int64_t split_;
  int64_t first_channel_;
  int64_t first_line_;
  int64_t rows_;
  int64_t start_;
  int width_;
  int fold_;
};

}  // namespace

Cuts CutUp(const Form& form, const Dense& dense) {
  Cuts cuts{.dense = dense, .groups_per_unit = 1, .blocks = 1, .splits = 1};
  Dense& d = cuts.dense;
  const int64_t piece = PieceElements(form);
  if (d.length < 256 && d.depth == 1 && d.rows >= 16 && d.lines_per_sample == 0)
    std::swap(d.depth, d.length);

  if (d.length > 1) {
    cuts.walk = Walk::kRuns;
    cuts.units = form.statistics;
    cuts.blocks = d.depth;
    cuts.span = CeilDiv(d.rows * d.length, CeilDiv(d.rows * d.length, piece));
    cuts.splits = CeilDiv(d.rows * d.length, cuts.span);
  } else {
    cuts.walk = Walk::kInterleaved;
    // Wide blocks read memory in order; with few rows, narrow ones share better.
    const int64_t width = d.rows >= 1024 ? kMaxSpan : kMaxSpan / 2;
    cuts.groups_per_unit =
        CeilDiv(d.groups, CeilDiv(d.groups, std::max<int64_t>(width / d.depth, 1)));
    cuts.units = d.outer * CeilDiv(d.groups, cuts.groups_per_unit);
    cuts.block_width = std::min(width, cuts.groups_per_unit * d.depth);
    cuts.blocks = CeilDiv(cuts.groups_per_unit * d.depth, cuts.block_width);
    cuts.span = CeilDiv(d.rows, CeilDiv(d.rows, std::max<int64_t>(piece / cuts.block_width, 256)));
    cuts.splits = CeilDiv(d.rows, cuts.span);
  }
  return cuts;
}

void RunPiece(const Program& program, const Cuts& cuts, Phase phase, int64_t unit, int64_t piece,
              Partial* results) {
  if (cuts.walk == Walk::kRuns) return RunRuns(program, cuts, phase, unit, piece, results);
  Interleaved(program, cuts, phase, unit, piece, results).Run();
}

}  // namespace normd::internal
