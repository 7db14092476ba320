#ifndef KERNELS_CPU_DENSE_RUN_H_
#define KERNELS_CPU_DENSE_RUN_H_

#include "kernels/cpu/walks.h"

namespace normd::internal {

// Takes a dense problem through its phases, on the runs or the interleaved walk.
class DenseRun {
 public:
  DenseRun(const Form& form, const Dense& dense);

  size_t workspace_bytes() const;
  void Run(const Buffers& buffers, void* workspace, Threads threads);

 private:
  int64_t FirstStatistic(int64_t unit) const;
  void RunUnits(int64_t first, int64_t count, Threads threads) const;
  size_t AddendSumBytes() const;
  Partial ChannelSums(const Partial* all, int64_t statistic, int64_t depth) const;
  void CombineGradients(int64_t statistic) const;
  void SumParameter(Operand out, void* memory) const;

  Cuts cuts_;
  Program program_;
  Partial* addend_sums_ = nullptr;  // These are laid out like the program's partials.
};

}  // namespace normd::internal

#endif  // KERNELS_CPU_DENSE_RUN_H_
