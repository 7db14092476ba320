#include "normd/kernels/cpu.h"

#include <algorithm>
#include <variant>

#include "kernels/cpu/copy.h"
#include "kernels/cpu/dense_run.h"
#include "kernels/cpu/layer_run.h"
#include "kernels/cpu/wide_run.h"
#include "kernels/problem/checks.h"
#include "normd/kernels/status.h"

namespace normd::cpu {
namespace {

using namespace internal;  // NOLINT(google-build-using-namespace): this file is its front.

// Up to here, finding a way to repack a problem takes as long as the general path does.
constexpr int64_t kLeastRepackedElements = 1024;

class GeneralRun {
 public:
  // The work is cut up as if for 64 threads, however many run it.
  explicit GeneralRun(const Form& form) : program_(MakeProgram(form, {64, 1})) {}

  size_t workspace_bytes() const { return internal::WorkspaceBytes(program_); }

  void Run(const Buffers& buffers, void* workspace, Threads threads) {
    Bind(buffers, workspace, program_);
    for (int i = 0; i < program_.step_count; ++i) RunStep(program_, program_.steps[i], threads);
  }

 private:
  Program program_;
};

using Path = std::variant<GeneralRun, DenseRun, LayerRun, WideRun>;

Path ChooseRowsPath(const Form& form, const Rows& rows) {
  constexpr size_t kSmallWorkspace = 4 << 20;
  const LayerRun run(form, rows);
  const size_t x_bytes = form.elements() * SizeOf(form.dtype[kX]);
  if (run.workspace_bytes() > std::max(x_bytes, kSmallWorkspace) && WideRun::Suits(form, rows))
    return WideRun(form, rows);
  return run;
}

Path ChoosePath(const Form& form, const Layouts& layouts) {
  const auto& [dense, rows, columns] = layouts;
  // The rows walk needs rows that share their parameters, or else many rows that have none.
  if (rows &&
      (!dense || (dense->depth > 1 ? rows->rows_per_set >= 4 || rows->width > spans::kMaxSpan
                                   : form.statistics >= 256)))
    return ChooseRowsPath(form, *rows);
  if (columns && (!dense || (columns->inner >= 64 && columns->depth <= 1024)))
    return LayerRun(form, *columns);
  if (dense) return DenseRun(form, *dense);
  return GeneralRun(form);
}

// Short columns would leave the vectors mostly empty.
bool Suit(const Layouts& layouts) {
  return layouts.dense || layouts.rows || (layouts.columns && layouts.columns->inner >= 16);
}

struct Plan {
  Path path;
  std::vector<Copy> copies;
  size_t repacked_bytes = 0;

  size_t workspace_bytes() const {
    return repacked_bytes + std::visit([](const auto& run) { return run.workspace_bytes(); }, path);
  }
};

Plan MakePlan(const Form& form) {
  const Layouts layouts = FindLayouts(form);
  if (Suit(layouts) || form.elements() < kLeastRepackedElements) return {ChoosePath(form, layouts)};
  std::vector<Repacking> ways = ListRepackings(form, /*row_alignment=*/1);
  std::erase_if(ways, [](const Repacking& way) { return !Suit(FindLayouts(way.form)); });
  if (ways.empty()) return {ChoosePath(form, layouts)};
  const Repacking& least = *std::ranges::min_element(ways, {}, &Repacking::bytes);
  return {ChoosePath(least.form, FindLayouts(least.form)), least.copies, least.bytes};
}

}  // namespace

size_t WorkspaceBytes(const Problem& problem) { return MakePlan(problem.form()).workspace_bytes(); }

absl::Status Run(const Problem& problem, const Buffers& buffers, void* workspace, int threads) {
  return RunUnlessStopped(problem, buffers, workspace, threads, std::atomic<bool>(false));
}

absl::Status RunUnlessStopped(const Problem& problem, const Buffers& given, void* workspace,
                              int most_threads, const std::atomic<bool>& stop) {
  NORMD_RETURN_IF_ERROR(problem.CheckBuffers(given));
  const Buffers buffers = problem.form().Rename(given);
  Plan plan = MakePlan(problem.form());
  NORMD_RETURN_IF_ERROR(CheckWorkspace(workspace, plan.workspace_bytes()));
  // Waking threads costs more than a small problem does.
  const Threads threads{problem.elements() < (1 << 15) ? 1 : std::max(most_threads, 1), &stop};
  const Buffers packed = Redirect(buffers, plan.copies, workspace);
  for (const Copy& copy : plan.copies) {
    if (IsInput(copy.operand)) RunCopy(copy, buffers[copy.operand], packed[copy.operand], threads);
  }
  void* rest = static_cast<char*>(workspace) + plan.repacked_bytes;
  std::visit([&](auto& run) { run.Run(packed, rest, threads); }, plan.path);
  for (const Copy& copy : plan.copies) {
    if (!IsInput(copy.operand)) RunCopy(copy, packed[copy.operand], buffers[copy.operand], threads);
  }
  return stop ? absl::CancelledError("the run was stopped") : absl::OkStatus();
}

}  // namespace normd::cpu
