#include "kernels/cpu/dense_run.h"

#include "kernels/cpu/parameter_totals.h"

namespace normd::internal {

DenseRun::DenseRun(const Form& form, const Dense& dense)
    : cuts_(CutUp(form, dense)),
      program_(MakeCombiner(form, cuts_.dense.depth * cuts_.splits, 1)) {}

size_t DenseRun::workspace_bytes() const {
  return WorkspaceBytes(program_) + AddendSumBytes() +
         ParameterTotals::Bytes(program_.form, cuts_.dense.small_addend);
}

size_t DenseRun::AddendSumBytes() const {
  if (!cuts_.dense.small_addend || !program_.form.has(kDaddend)) return 0;
  return program_.form.statistics * program_.statistics.chunks * sizeof(Partial);
}

void DenseRun::Run(const Buffers& buffers, void* workspace, Threads threads) {
  Bind(buffers, workspace, program_);
  char* const own_memory = static_cast<char*>(workspace) + WorkspaceBytes(program_);
  if (AddendSumBytes() > 0) addend_sums_ = reinterpret_cast<Partial*>(own_memory);
  if (cuts_.units >= int64_t{4} * threads.count || threads.count == 1 || cuts_.pieces() == 1) {
    // Each unit goes through all phases while its data is still in cache.
    ParallelFor(threads, cuts_.units, [&](int64_t unit) { RunUnits(unit, 1, threads.Single()); });
  } else {
    RunUnits(0, cuts_.units, threads);
  }
  if (threads.stopped()) return;
  if (program_.form.settings.averages_running)
    RunStep(program_, Step::kAverageRunning, threads.Single());
  for (const Operand out : {kDscale, kDbias, kDaddend}) {
    if (out == kDaddend ? addend_sums_ != nullptr : program_.form.has(out))
      SumParameter(out, own_memory + AddendSumBytes());
  }
}

int64_t DenseRun::FirstStatistic(int64_t unit) const {
  const int64_t per_outer = cuts_.units_per_outer();
  return unit / per_outer * cuts_.dense.groups + unit % per_outer * cuts_.groups_per_unit;
}

void DenseRun::RunUnits(int64_t first, int64_t count, Threads threads) const {
  const Form& form = program_.form;
  const auto run = [&](Phase phase) {
    ParallelFor(threads, count * cuts_.pieces(), [&](int64_t i) {
      RunPiece(program_, cuts_, phase, first + i / cuts_.pieces(), i % cuts_.pieces(),
               phase == Phase::kApply ? addend_sums_ : program_.partials);
    });
  };
  const int64_t begin = FirstStatistic(first);
  const int64_t statistics = FirstStatistic(first + count) - begin;
  if (form.settings.source == Source::kData) run(Phase::kMoments);
  ParallelFor(threads, statistics, [&](int64_t i) { CombineMoments(program_, begin + i); });
  if (form.sums_gradients() || form.has_parameter_gradients()) run(Phase::kGradients);
  if (form.sums_gradients())
    ParallelFor(threads, statistics, [&](int64_t i) { CombineGradients(begin + i); });
  if (form.applies()) run(Phase::kApply);
}

Partial DenseRun::ChannelSums(const Partial* all, int64_t statistic, int64_t depth) const {
  const Partial* partials = all + (statistic * cuts_.dense.depth + depth) * cuts_.splits;
  Partial sums{};
  for (int64_t split = 0; split < cuts_.splits; ++split) sums = MergeSums(sums, partials[split]);
  return sums;
}

void DenseRun::CombineGradients(int64_t statistic) const {
  const Form& form = program_.form;
  const Channels channels(program_, cuts_.dense.axes);
  Partial total{};
  for (int64_t depth = 0; depth < cuts_.dense.depth; ++depth) {
    const double weight =
        form.settings.uniform_scale ? 1 : channels.Parameter(kScale, statistic, depth);
    const Partial sums = ChannelSums(program_.partials, statistic, depth);
    total = MergeSums(total, {sums.count, sums.first * weight, sums.second * weight});
  }
  channels.Sums(kShardOut, statistic) = total;
}

void DenseRun::SumParameter(Operand out, void* memory) const {
  const Channels channels(program_, cuts_.dense.axes);
  const ParameterTotals totals(program_, out, memory);
  const int64_t stride = channels.Offset(out, 0, 1);
  for (int64_t statistic = 0; statistic < program_.form.statistics; ++statistic) {
    double* into = totals.At(channels.Offset(out, statistic, 0));
    for (int64_t depth = 0; depth < cuts_.dense.depth; ++depth) {
      const Partial sums =
          ChannelSums(out == kDaddend ? addend_sums_ : program_.partials, statistic, depth);
      into[depth * stride] += out == kDscale ? sums.second : sums.first;
    }
  }
  totals.Store();
}

}  // namespace normd::internal
