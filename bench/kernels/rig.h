#ifndef BENCH_KERNELS_RIG_H_
#define BENCH_KERNELS_RIG_H_

#include <functional>
#include <vector>

#include "bench/kernels/device_ops.h"
#include "tests/support/gpu.h"

namespace normd::bench {

// Times one problem by the method of docs/performance.md.
class Rig {
 public:
  using Call = std::function<absl::Status(const Buffers&, void* workspace, cudaStream_t)>;

  struct Options {
    bool quick;         // Fewer sets of tensors and fewer replays, for a sweep.
    bool back_to_back;  // No other kernel runs between the calls.
  };

  // `spec` must be valid.
  Rig(const ProblemSpec& spec, Options options);

  const Problem& problem() const { return problem_; }

  // The median time of one call, in microseconds. It stops after one replay if that was slower than
  // `give_up`.
  absl::StatusOr<double> Time(const Call& call, size_t workspace_bytes,
                              double give_up = 1e30) const;
  absl::StatusOr<double> TimeCopy() const;
  // The time of one call while another stream holds 16 multiprocessors for 5 ms.
  absl::StatusOr<double> TimeBesideAnother(const Call& call, size_t workspace_bytes) const;

  // Compares the last call's outputs with the float64 general path's.
  absl::Status Check() const;

 private:
  DeviceArray Array(const Buffers& buffers, Operand operand) const;
  void RunGeneral(const Problem& problem, const Buffers& buffers, char* workspace) const;
  void PrepareBackward(const ProblemSpec& spec) const;
  void PrepareShard(ProblemSpec spec, Operand shard) const;
  absl::Status Prepare(const Buffers& set, size_t workspace_bytes) const;

  Problem problem_;
  Options options_;
  std::vector<Buffers> sets_;
  Buffers expected_;
  char* workspace_;
};

}  // namespace normd::bench

#endif  // BENCH_KERNELS_RIG_H_
