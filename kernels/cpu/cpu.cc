#include "normd/kernels/cpu.h"

#include <algorithm>
#include <utility>

#include "kernels/cpu/operands.h"
#include "kernels/cpu/walks.h"
#include "kernels/problem/checks.h"
#include "normd/kernels/status.h"

namespace normd::cpu {
namespace {

using namespace internal;  // NOLINT(google-build-using-namespace): this file is its front.

// The general path is cut up as if for this many threads, however many run it.
constexpr Width kGeneralWidth = {64, 1};

// Runs a problem that CutUp accepted.
class DenseRun {
 public:
  DenseRun(const Problem& problem, const Cuts& cuts)
      : problem_(problem),
        cuts_(cuts),
        dense_(cuts_.dense),
        rows_(cuts.walk == Walk::kRows),
        program_(MakeCombiner(problem.form(), rows_ ? 1 : dense_.depth * cuts.splits, 1)),
        form_(program_.form) {
    size_t next = internal::WorkspaceBytes(program_);
    const auto take = [&](int64_t bytes) {
      return std::exchange(next, next + RoundUp<int64_t>(bytes, 16));
    };
    const int64_t per_row = rows_ ? cuts.units * 2 * dense_.depth : 0;
    row_parameters_ = take(per_row * 4);
    row_sums_ = take(form_.backward() ? per_row * 8 : 0);
    totals_ = take(std::max(Elements(kDscale), Elements(kDbias)) * 8);
    workspace_bytes_ = next;
  }

  size_t workspace_bytes() const { return workspace_bytes_; }

  void Run(const Buffers& buffers, void* workspace, int threads) {
    Bind(buffers, workspace, program_);
    workspace_ = static_cast<char*>(workspace);
    if (rows_) {
      ParallelFor(threads, cuts_.units, [&](int64_t unit) {
        const int64_t first = unit * 2 * dense_.depth;
        RunRows(program_, cuts_, unit, At<float>(row_parameters_) + first,
                form_.backward() ? At<double>(row_sums_) + first : nullptr);
      });
    } else if (cuts_.units >= int64_t{4} * threads || threads == 1 || cuts_.pieces() == 1) {
      // A unit at a time, while its data is still in cache.
      ParallelFor(threads, cuts_.units, [&](int64_t unit) { RunUnits(unit, 1, 1); });
    } else {
      RunUnits(0, cuts_.units, threads);
    }
    if (form_.settings.averages_running) RunStep(program_, Step::kAverageRunning, 1);
    SumParameter(kDscale);
    SumParameter(kDbias);
  }

 private:
  template <typename T>
  T* At(size_t offset) const {
    return reinterpret_cast<T*>(workspace_ + offset);
  }

  int64_t Elements(Operand operand) const {
    return problem_.has(operand) ? problem_.spec(operand).Elements() : 0;
  }

  int64_t FirstStatistic(int64_t unit) const {
    const int64_t per_outer = cuts_.units_per_outer();
    return unit / per_outer * dense_.groups + unit % per_outer * cuts_.groups_per_unit;
  }

  void RunUnits(int64_t first, int64_t count, int threads) const {
    const auto run = [&](Phase phase) {
      ParallelFor(threads, count * cuts_.pieces(), [&](int64_t i) {
        RunPiece(program_, cuts_, phase, first + i / cuts_.pieces(), i % cuts_.pieces());
      });
    };
    const int64_t begin = FirstStatistic(first);
    const int64_t statistics = FirstStatistic(first + count) - begin;
    if (form_.settings.source == Source::kData) run(Phase::kMoments);
    ParallelFor(threads, statistics, [&](int64_t i) { CombineMoments(program_, begin + i); });
    if (form_.sums_gradients() || form_.has_parameter_gradients()) run(Phase::kGradients);
    if (form_.sums_gradients())
      ParallelFor(threads, statistics, [&](int64_t i) { CombineGradients(begin + i); });
    if (form_.applies()) run(Phase::kApply);
  }

  Partial ChannelSums(int64_t statistic, int64_t depth) const {
    const Partial* partials = program_.partials + (statistic * dense_.depth + depth) * cuts_.splits;
    Partial sums{};
    for (int64_t split = 0; split < cuts_.splits; ++split) sums = MergeSums(sums, partials[split]);
    return sums;
  }

  void CombineGradients(int64_t statistic) const {
    const Operands operands(program_, dense_);
    Partial total{};
    for (int64_t depth = 0; depth < dense_.depth; ++depth) {
      const double weight =
          form_.settings.uniform_scale ? 1 : operands.Parameter(kScale, statistic, depth);
      const Partial sums = ChannelSums(statistic, depth);
      total = MergeSums(total, {sums.count, sums.first * weight, sums.second * weight});
    }
    (form_.has(kShardOut) ? static_cast<Partial*>(program_.data[kShardOut])
                          : program_.totals)[statistic] = total;
  }

  void SumParameter(Operand out) const {
    if (!form_.has(out)) return;
    const Operands operands(program_, dense_);
    auto* totals = At<double>(totals_);
    const int64_t elements = Elements(out);
    std::fill_n(totals, elements, 0);
    const int64_t stride = operands.Offset(out, 0, 1);
    for (int64_t i = 0; i < (rows_ ? cuts_.units : form_.statistics); ++i) {
      double* into = totals + operands.Offset(out, rows_ ? FirstStatistic(i) : i, 0);
      for (int64_t depth = 0; depth < dense_.depth; ++depth) {
        if (rows_) {
          into[depth * stride] +=
              At<double>(row_sums_)[(2 * i + (out == kDscale ? 1 : 0)) * dense_.depth + depth];
        } else {
          const Partial sums = ChannelSums(i, depth);
          into[depth * stride] += out == kDscale ? sums.second : sums.first;
        }
      }
    }
    for (int64_t i = 0; i < elements; ++i)
      StoreElement(program_.data[out], form_.dtype[out], i, totals[i]);
  }

  const Problem& problem_;
  const Cuts cuts_;
  const Dense& dense_;
  const bool rows_;
  Program program_;
  const Form& form_;
  char* workspace_ = nullptr;
  size_t row_parameters_;
  size_t row_sums_;
  size_t totals_;
  size_t workspace_bytes_;
};

}  // namespace

size_t WorkspaceBytes(const Problem& problem) {
  if (const auto cuts = CutUp(problem.form())) return DenseRun(problem, *cuts).workspace_bytes();
  return internal::WorkspaceBytes(MakeProgram(problem.form(), kGeneralWidth));
}

absl::Status Run(const Problem& problem, const Buffers& buffers, void* workspace, int threads) {
  NORMD_RETURN_IF_ERROR(problem.CheckBuffers(buffers));
  NORMD_RETURN_IF_ERROR(CheckWorkspace(workspace, WorkspaceBytes(problem)));
  // Waking threads costs more than a small problem does.
  if (problem.elements() < (1 << 15)) threads = 1;
  if (const auto cuts = CutUp(problem.form())) {
    DenseRun(problem, *cuts).Run(buffers, workspace, std::max(threads, 1));
    return absl::OkStatus();
  }
  Program program = MakeProgram(problem.form(), kGeneralWidth);
  Bind(buffers, workspace, program);
  for (int i = 0; i < program.step_count; ++i) RunStep(program, program.steps[i], threads);
  return absl::OkStatus();
}

}  // namespace normd::cpu
