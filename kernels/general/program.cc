#include "kernels/general/program.h"

#include <algorithm>
#include <bit>

#include "kernels/general/formulas.h"

namespace normd::internal {
namespace {

int LanesFor(int64_t wanted, int max_lanes) {
  return static_cast<int>(
      std::bit_floor(static_cast<uint64_t>(std::clamp<int64_t>(wanted, 1, max_lanes))));
}

// Sums over the axes on which `operand` does not vary.
Reduction ReduceTo(const Form& form, int operand, Width width) {
  Reduction r{.outputs = 1, .terms = 1};
  for (int i = 0; i < form.rank; ++i) {
    const Axis& axis = form.axes[i];
    const bool summed = operand == kStatisticId ? axis.reduced : axis.stride[operand] == 0;
    (summed ? r.summed_axes : r.kept_axes) |= 1U << i;
    (summed ? r.terms : r.outputs) *= axis.extent;
  }
  const int64_t spare = width.threads / std::max<int64_t>(r.outputs, 1);
  const bool contiguous = r.summed_axes > r.kept_axes;
  // Lanes read neighbouring terms, which pays only if those lie side by side
  // or the threads would otherwise idle.
  r.lanes = LanesFor(std::min(contiguous ? r.terms / 2 : spare, r.terms), width.max_lanes);
  // Long sums drift, even in float64; short chunks waste workspace.
  constexpr int64_t kMostPerLane = 2048;
  constexpr int64_t kLeastPerLane = 8;
  const int64_t per_lane = CeilDiv<int64_t>(r.terms, r.lanes);
  r.chunks = std::max({int64_t{1}, CeilDiv(per_lane, kMostPerLane),
                       std::min({spare / r.lanes, per_lane / kLeastPerLane, int64_t{4096}})});
  r.combine_lanes = LanesFor(std::min(r.chunks, spare), width.max_lanes);
  return r;
}

int64_t CountPartials(const Program& program) {
  int64_t most = 0;
  for (const Reduction* r :
       {&program.statistics, &program.parameters, &program.bias, &program.addend}) {
    most = std::max(most, r->outputs * r->chunks);
  }
  return most;
}

void AddAverage(Program& program, int max_lanes) {
  const Form& form = program.form;
  if (!form.settings.averages_running) return;
  program.parameters =
      ReduceTo(form, form.has(kRunningMeanOut) ? kRunningMeanOut : kRunningVarianceOut, {1, 1});
  program.parameters.chunks = 0;
  program.parameters.combine_lanes =
      LanesFor(form.statistics / std::max<int64_t>(program.parameters.outputs, 1), max_lanes);
}

bool NeedsTotals(const Form& form) { return form.backward() || form.settings.averages_running; }

}  // namespace

Program MakeProgram(const Form& form, Width width) {
  Program program{.form = form};
  const auto add = [&](Step step, bool needed) {
    if (needed) program.steps[program.step_count++] = step;
  };
  program.statistics = ReduceTo(form, kStatisticId, width);
  AddAverage(program, width.max_lanes);
  const bool parameters = form.has_parameter_gradients();
  if (parameters) program.parameters = ReduceTo(form, form.has(kDscale) ? kDscale : kDbias, width);
  if (form.has(kDbias)) program.bias = ReduceTo(form, kDbias, width);
  program.sums_bias_apart =
      form.has(kDbias) && program.bias.kept_axes != program.parameters.kept_axes;
  if (form.has(kDaddend)) {
    const Reduction addend = ReduceTo(form, kDaddend, width);
    program.sums_addend = addend.summed_axes != 0;
    if (program.sums_addend) program.addend = addend;
  }

  add(Step::kReduceMoments, form.settings.source == Source::kData);
  add(Step::kCombineMoments, true);
  add(Step::kAverageRunning, form.settings.averages_running);
  add(Step::kReduceGradients, form.sums_gradients());
  add(Step::kCombineGradients, form.sums_gradients());
  add(Step::kApply, form.applies());
  add(Step::kReduceParameters, parameters);
  add(Step::kCombineParameters, parameters);
  add(Step::kReduceBias, program.sums_bias_apart);
  add(Step::kCombineBias, program.sums_bias_apart);
  add(Step::kReduceAddend, program.sums_addend);
  add(Step::kCombineAddend, program.sums_addend);
  return program;
}

Program MakeCombiner(const Form& form, int64_t chunks, int max_lanes) {
  Program program{.form = form};
  program.statistics = ReduceTo(form, kStatisticId, {1, 1});
  program.statistics.chunks = chunks;
  program.statistics.combine_lanes = LanesFor(chunks, max_lanes);
  AddAverage(program, max_lanes);
  return program;
}

size_t WorkspaceBytes(const Program& program) {
  const Form& form = program.form;
  const int64_t partials = CountPartials(program) + (NeedsTotals(form) ? form.statistics : 0);
  return RoundUp<size_t>(form.statistics * sizeof(Statistic) + partials * sizeof(Partial), 16);
}

void Bind(const Buffers& buffers, void* workspace, Program& program) {
  for (const Operand operand : AllOperands()) program.data[operand] = buffers[operand];
  program.statistic = static_cast<Statistic*>(workspace);
  program.partials = reinterpret_cast<Partial*>(program.statistic + program.form.statistics);
  program.totals = program.partials + CountPartials(program);
}

}  // namespace normd::internal
