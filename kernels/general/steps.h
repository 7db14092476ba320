// The steps of a Program, for host and device alike.

#ifndef KERNELS_GENERAL_STEPS_H_
#define KERNELS_GENERAL_STEPS_H_

#include <cstdint>

#include "kernels/general/formulas.h"
#include "kernels/general/program.h"
#include "kernels/op/activations.h"

namespace normd::internal {

// Runs one item of a step. `Team` is the threads that share the item:
//   int lane, lanes;
//   double Sum(double);  // Over the lanes; every lane gets the same result.
//   static double Load(const void*, DType, int64_t offset);
//   static void Store(void*, DType, int64_t offset, double);
//   static float RoundTo16Bits(DType, float);
template <typename Team>
class Stepper {
 public:
  NORMD_HOST_DEVICE Stepper(const Program& program, Team team)
      : program_(program), form_(program.form), settings_(program.form.settings), team_(team) {}

  NORMD_HOST_DEVICE void Run(Step step, int64_t item) const {
    switch (step) {
      case Step::kReduceMoments:
        return ReduceMoments(item);
      case Step::kCombineMoments:
        return CombineMoments(item);
      case Step::kAverageRunning:
        return AverageRunning(item);
      case Step::kApply:
        return Apply(item);
      case Step::kReduceGradients:
      case Step::kReduceParameters:
      case Step::kReduceBias:
      case Step::kReduceAddend:
        return ReduceGradients(step, item);
      default:
        return CombineGradients(step, item);
    }
  }

 private:
  // Indexed by constants only, so the compiler keeps just the ones in use.
  struct Place {
    int64_t offset[kNumStrides];
  };

  struct Chunk {
    int64_t output;
    int64_t begin;
    int64_t end;
    Partial* result;
  };

  struct Element {
    double x_hat;
    double inv_variance;
    double scale;
    double z;  // The activation's input.
  };

  NORMD_HOST_DEVICE static int64_t Divide(int64_t a, int64_t b) {
    if (a < b) return 0;
    // 64-bit division is several times slower, on either processor.
    return (a >> 32) == 0 ? static_cast<uint32_t>(a) / static_cast<uint32_t>(b) : a / b;
  }

  // Moves the listed operands to the index-th position on `axes`.
  template <int... kOperands>
  NORMD_HOST_DEVICE Place Move(Place place, uint32_t axes, int64_t index) const {
    for (int i = form_.rank - 1; index != 0; --i) {
      if (((axes >> i) & 1U) == 0) continue;
      const Axis& axis = form_.axes[i];
      const int64_t rest = Divide(index, axis.extent);
      const int64_t position = index - rest * axis.extent;
      ((place.offset[kOperands] += position * axis.stride[kOperands]), ...);
      index = rest;
    }
    return place;
  }

  // As Move, for x and all that says what its elements are. Most calls have none of the rest.
  template <int... kOthers>
  NORMD_HOST_DEVICE Place MoveX(Place place, uint32_t axes, int64_t index) const {
    if (form_.has(kAddend) || form_.has(kLengths) || form_.has(kDsum))
      place = Move<kAddend, kDsum, kLengths, kPosition>(place, axes, index);
    return Move<kX, kOthers...>(place, axes, index);
  }

  NORMD_HOST_DEVICE Place MoveInputs(Place place, uint32_t axes, int64_t index) const {
    return MoveX<kDy, kResidual, kScale, kBias, kStatisticId>(place, axes, index);
  }

  NORMD_HOST_DEVICE Place MoveRunning(uint32_t axes, int64_t index) const {
    return Move<kRunningMean, kRunningVariance, kRunningMeanOut, kRunningVarianceOut, kStatisticId>(
        {}, axes, index);
  }

  NORMD_HOST_DEVICE double Load(Operand operand, const Place& place, double absent = 0) const {
    if (!form_.has(operand)) return absent;
    return Team::Load(program_.data[operand], form_.dtype[operand], place.offset[operand]);
  }

  NORMD_HOST_DEVICE void Store(Operand operand, const Place& place, double value) const {
    if (!form_.has(operand)) return;
    Team::Store(program_.data[operand], form_.dtype[operand], place.offset[operand], value);
  }

  NORMD_HOST_DEVICE int64_t Length(int64_t sample) const {
    return static_cast<const int64_t*>(program_.data[kLengths])[sample];
  }

  NORMD_HOST_DEVICE bool IsPadding(const Place& place) const {
    return form_.has(kLengths) &&
           place.offset[kPosition] >= form_.padding.Positions(Length(place.offset[kLengths]));
  }

  NORMD_HOST_DEVICE bool HasBadLength(const Place& place) const {
    return form_.has(kLengths) && !form_.padding.Allows(Length(place.offset[kLengths]));
  }

  // Gives x + addend, rounded to the type of x.
  NORMD_HOST_DEVICE double LoadX(const Place& place) const {
    if (HasBadLength(place)) return NAN;
    const double x = Load(kX, place) * settings_.x_quant_scale;
    if (!form_.has(kAddend)) return x;
    const DType dtype = form_.dtype[kX];
    const double sum = x + Load(kAddend, place);
    if (dtype == DType::kFloat64) return sum;
    if (dtype == DType::kFloat32) return static_cast<float>(sum);
    const bool wide = form_.dtype[kAddend] == DType::kFloat64;
    return Team::RoundTo16Bits(dtype, wide ? RoundToOdd(sum) : static_cast<float>(sum));
  }

  // The elements of a statistic that are not padding. Every lane must call it.
  NORMD_HOST_DEVICE double RealCount(int64_t id) const {
    const Padding& padding = form_.padding;
    const int64_t first = Move<kLengths>({}, program_.statistics.kept_axes, id).offset[kLengths];
    int64_t steps = 0;
    for (int64_t n = team_.lane; n < (padding.spans_samples ? padding.samples : 1);
         n += team_.lanes)
      steps += padding.Steps(Length(first + n));
    return team_.Sum(static_cast<double>(steps * padding.count_per_step));
  }

  template <Operand kShard>
  NORMD_HOST_DEVICE Partial& Shard(int64_t id) const {
    const Place place = Move<kShard>({}, program_.statistics.kept_axes, id);
    return static_cast<Partial*>(program_.data[kShard])[place.offset[kShard]];
  }

  NORMD_HOST_DEVICE Chunk FindChunk(const Reduction& r, int64_t item) const {
    const int64_t chunk = Divide(item, r.outputs);
    const int64_t output = item - chunk * r.outputs;
    const int64_t length = r.chunks == 1 ? r.terms : Divide(r.terms + r.chunks - 1, r.chunks);
    const int64_t begin = chunk * length < r.terms ? chunk * length : r.terms;
    return {output, begin, begin + length < r.terms ? begin + length : r.terms,
            program_.partials + output * r.chunks + chunk};
  }

  // The value of the first lane that has one.
  NORMD_HOST_DEVICE double FirstAmongLanes(bool has, double value) const {
    const uint64_t own = uint64_t{1} << team_.lane;
    const auto all = static_cast<uint64_t>(team_.Sum(has ? static_cast<double>(own) : 0));
    return team_.Sum(has && (all & (own - 1)) == 0 ? value : 0);
  }

  // Two passes, about a value of the data, so that constants come out exact.
  NORMD_HOST_DEVICE void ReduceMoments(int64_t item) const {
    const Reduction& r = program_.statistics;
    const Chunk chunk = FindChunk(r, item);
    Partial result{static_cast<double>(chunk.end - chunk.begin), 0, 0};
    const Place base = result.count > 0 ? MoveX({}, r.kept_axes, chunk.output) : Place{};
    const auto for_each_x = [&](const auto& visit) {
      for (int64_t i = chunk.begin + team_.lane; i < chunk.end; i += team_.lanes) {
        const Place place = MoveX(base, r.summed_axes, i);
        if (!IsPadding(place)) visit(LoadX(place));
      }
    };
    double pivot = 0;
    if (form_.has(kLengths)) {
      double count = 0;
      for_each_x([&](double x) { pivot = ++count == 1 ? x : pivot; });
      pivot = FirstAmongLanes(count > 0, pivot);
      result.count = team_.Sum(count);
    } else if (result.count > 0) {
      pivot = LoadX(MoveX(base, r.summed_axes, chunk.begin));
    }
    if (result.count > 0) {
      double sum = 0;
      for_each_x([&](double x) { sum += x - pivot; });
      result.first = pivot + team_.Sum(sum) / result.count;
      double squares = 0;
      for_each_x([&](double x) { squares += (x - result.first) * (x - result.first); });
      result.second = team_.Sum(squares);
    }
    if (team_.lane == 0) *chunk.result = result;
  }

  NORMD_HOST_DEVICE Partial MergeChunks(int64_t id) const {
    const int64_t chunks = program_.statistics.chunks;
    const Partial* partials = program_.partials + id * chunks;
    if (chunks == 1) return partials[0];
    int64_t first = 0;
    while (first < chunks && partials[first].count == 0) ++first;
    if (first == chunks) return {};
    const double pivot = partials[first].first;
    double count = 0;
    double sum = 0;
    for (int64_t i = team_.lane; i < chunks; i += team_.lanes) {
      count += partials[i].count;
      sum += partials[i].count * (partials[i].first - pivot);
    }
    count = team_.Sum(count);
    const double mean = pivot + team_.Sum(sum) / count;
    double squares = 0;
    for (int64_t i = team_.lane; i < chunks; i += team_.lanes) {
      const double gap = partials[i].first - mean;
      squares += partials[i].second + partials[i].count * gap * gap;
    }
    return {count, mean, team_.Sum(squares)};
  }

  NORMD_HOST_DEVICE void CombineMoments(int64_t id) const {
    const uint32_t axes = program_.statistics.kept_axes;
    Partial moments{};
    if (settings_.source == Source::kData) moments = MergeChunks(id);
    if (team_.lane != 0) return;
    if (settings_.source == Source::kGlobal) moments = Shard<kGlobalMoments>(id);

    const Place place = Move<kSavedMean, kSavedInvVariance, kSavedMeanOut, kSavedInvVarianceOut>(
        MoveRunning(axes, id), axes, id);
    double mean = moments.first;
    double variance = moments.count > 0 ? moments.second / moments.count : 0;
    const double target = RunningTarget(variance, moments.count, settings_.biased_running_variance);
    if (settings_.averages_running) {
      program_.totals[id] = {moments.count, mean, target};
    } else {
      UpdateRunning(place, moments.count > 0, mean, target);
    }
    if (settings_.source == Source::kRunning) {
      mean = Load(kRunningMean, place);
      variance = Load(kRunningVariance, place);
    } else if (!settings_.centered) {
      variance += mean * mean;
      mean = 0;
    }
    const Statistic statistic =
        settings_.source == Source::kSaved
            ? Statistic{Load(kSavedMean, place), Load(kSavedInvVariance, place)}
            : Statistic{mean, InverseDeviation(variance, settings_.epsilon)};
    program_.statistic[id] = statistic;
    Store(kSavedMeanOut, place, statistic.mean);
    Store(kSavedInvVarianceOut, place, statistic.inv_variance);
    if (settings_.pass == Pass::kMoments) Shard<kShardOut>(id) = moments;
  }

  NORMD_HOST_DEVICE void UpdateRunning(const Place& place, bool seen, double mean,
                                       double variance) const {
    if (!form_.has(kRunningMeanOut) && !form_.has(kRunningVarianceOut)) return;
    const double weight = settings_.momentum;
    const double old_mean = Load(kRunningMean, place);
    const double old_variance = Load(kRunningVariance, place);
    Store(kRunningMeanOut, place, seen ? Blend(old_mean, mean, 1 - weight, weight) : old_mean);
    Store(kRunningVarianceOut, place,
          seen ? Blend(old_variance, variance, 1 - weight, weight) : old_variance);
  }

  NORMD_HOST_DEVICE void AverageRunning(int64_t channel) const {
    const Reduction& r = program_.parameters;
    const Place place = MoveRunning(r.kept_axes, channel);
    const int64_t samples = form_.statistics / r.outputs;
    Partial sum{};
    for (int64_t n = team_.lane; n < samples; n += team_.lanes) {
      const Place sample =
          Move<kStatisticId>(place, r.summed_axes & program_.statistics.kept_axes, n);
      // A sample with no elements stays out of the average.
      const Partial& total = program_.totals[sample.offset[kStatisticId]];
      if (total.count > 0) sum = MergeSums(sum, {1, total.first, total.second});
    }
    sum = {team_.Sum(sum.count), team_.Sum(sum.first), team_.Sum(sum.second)};
    if (team_.lane != 0) return;
    UpdateRunning(place, sum.count > 0, sum.first / sum.count, sum.second / sum.count);
  }

  NORMD_HOST_DEVICE Element Normalize(const Place& place) const {
    const Statistic statistic = program_.statistic[place.offset[kStatisticId]];
    const double x_hat = (LoadX(place) - statistic.mean) * statistic.inv_variance;
    const double scale = Load(kScale, place, 1) + settings_.scale_offset;
    const double affine = settings_.slope_from_y ? 0 : x_hat * scale + Load(kBias, place);
    return {x_hat, statistic.inv_variance, scale, affine + Load(kResidual, place)};
  }

  NORMD_HOST_DEVICE double Gradient(const Place& place, const Element& element) const {
    if (HasBadLength(place)) return NAN;
    return ActivationGradient(settings_.activation, settings_.alpha, element.z, Load(kDy, place));
  }

  // Gives dx, from the gradient at the activation's input.
  NORMD_HOST_DEVICE double InputGradient(const Place& place, const Element& element,
                                         double gradient) const {
    double dx = gradient * element.scale;
    if (!settings_.frozen) {
      const int64_t id = place.offset[kStatisticId];
      const Partial sums = form_.has(kGlobalSums) ? Shard<kGlobalSums>(id) : program_.totals[id];
      const double pull = (settings_.centered ? sums.first : 0) + element.x_hat * sums.second;
      dx -= pull / sums.count * (settings_.uniform_scale ? element.scale : 1);
    }
    return dx * element.inv_variance + Load(kDsum, place);
  }

  NORMD_HOST_DEVICE void ReduceGradients(Step step, int64_t item) const {
    const Reduction& r = program_.reduction(step);
    const Chunk chunk = FindChunk(r, item);
    const bool weighted = step == Step::kReduceGradients && !settings_.uniform_scale;
    const Place base = MoveInputs({}, r.kept_axes, chunk.output);
    double sum = 0;
    double moment = 0;
    for (int64_t i = chunk.begin + team_.lane; i < chunk.end; i += team_.lanes) {
      const Place place = MoveInputs(base, r.summed_axes, i);
      if (IsPadding(place)) continue;
      const Element element = Normalize(place);
      const double gradient = Gradient(place, element) * (weighted ? element.scale : 1);
      sum += step == Step::kReduceAddend ? InputGradient(place, element, gradient) : gradient;
      moment += gradient * element.x_hat;
    }
    const Partial result{static_cast<double>(chunk.end - chunk.begin), team_.Sum(sum),
                         team_.Sum(moment)};
    if (team_.lane == 0) *chunk.result = result;
  }

  NORMD_HOST_DEVICE void CombineGradients(Step step, int64_t output) const {
    const Reduction& r = program_.reduction(step);
    Partial sums{};
    for (int64_t i = team_.lane; i < r.chunks; i += team_.lanes) {
      sums = MergeSums(sums, program_.partials[output * r.chunks + i]);
    }
    sums = {static_cast<double>(r.terms), team_.Sum(sums.first), team_.Sum(sums.second)};
    if (step == Step::kCombineGradients && form_.has(kLengths)) sums.count = RealCount(output);
    if (team_.lane != 0) return;
    if (step == Step::kCombineGradients) {
      (form_.has(kShardOut) ? Shard<kShardOut>(output) : program_.totals[output]) = sums;
      return;
    }
    const Place place = Move<kDscale, kDbias, kDaddend>({}, r.kept_axes, output);
    if (step == Step::kCombineAddend) return Store(kDaddend, place, sums.first);
    if (step == Step::kCombineParameters) Store(kDscale, place, sums.second);
    if (step == Step::kCombineBias || !program_.sums_bias_apart) Store(kDbias, place, sums.first);
  }

  NORMD_HOST_DEVICE void Apply(int64_t index) const {
    const Place place =
        MoveX<kDy, kResidual, kScale, kBias, kStatisticId, kY, kDx, kDresidual>({}, ~0U, index);
    const bool real = !IsPadding(place);
    const Element element = Normalize(place);
    if (!form_.backward()) {
      const double y = real ? Activate(settings_.activation, settings_.alpha, element.z) : 0;
      Store(kY, place, settings_.out_quant_scale == 1 ? y : y / settings_.out_quant_scale);
      if (form_.has(kSum)) Store(kSum, Move<kSum>({}, ~0U, index), real ? LoadX(place) : 0);
      return;
    }
    const double gradient = real ? Gradient(place, element) : 0;
    Store(kDresidual, place, gradient);
    if (!form_.finds_dx()) return;
    const double dx = real ? InputGradient(place, element, gradient) : 0;
    Store(kDx, place, dx);
    if (form_.has(kDaddend) && !program_.sums_addend)
      Store(kDaddend, Move<kDaddend>({}, ~0U, index), dx);
  }

  const Program& program_;
  const Form& form_;
  const Settings& settings_;
  Team team_;
};

}  // namespace normd::internal

#endif  // KERNELS_GENERAL_STEPS_H_
