// The CPU's walk for a few very wide rows. LayerRun would keep several times their size in
// parameters and sums, so this takes the rows for their statistics, and then the columns in spans.

#ifndef KERNELS_CPU_WIDE_RUN_H_
#define KERNELS_CPU_WIDE_RUN_H_

#include "kernels/cpu/threads.h"
#include "kernels/general/program.h"
#include "kernels/problem/layouts.h"

namespace normd::internal {

class WideRun {
 public:
  // Whether each set of rows has a dscale and a dbias of its own, with a value for each column.
  static bool Suits(const Form& form, const Rows& rows);

  WideRun(const Form& form, const Rows& rows) : program_(MakeCombiner(form, 1, 1)), rows_(rows) {}

  size_t workspace_bytes() const { return WorkspaceBytes(program_); }
  void Run(const Buffers& buffers, void* workspace, Threads threads);

 private:
  void ReduceRow(int64_t row) const;
  void ApplySpan(int64_t set, int64_t at) const;

  Program program_;
  Rows rows_;
};

}  // namespace normd::internal

#endif  // KERNELS_CPU_WIDE_RUN_H_
