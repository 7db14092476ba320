#ifndef TESTS_BENCH_RIG_H_
#define TESTS_BENCH_RIG_H_

#include <functional>
#include <vector>

#include "tests/bench/device_ops.h"
#include "tests/support/gpu.h"

namespace normd::bench {

// Times one problem inside a replayed CUDA graph that rotates over at least
// three sets of random tensors, 300 MB of inputs or 200 sets, so that L2 does
// not hold them.
class Rig {
 public:
  using Call = std::function<absl::Status(const Buffers&, void* workspace, cudaStream_t)>;

  // `spec` must be valid.
  explicit Rig(const ProblemSpec& spec);

  const Problem& problem() const { return problem_; }

  // The median time of one call, in microseconds. Stops after one replay if
  // that was slower than `give_up`.
  absl::StatusOr<double> Time(const Call& call, size_t workspace_bytes, int replays,
                              double give_up = 1e30) const;
  absl::StatusOr<double> TimeCopy(int replays) const;

  // Compares the last call's outputs with the float64 general path's.
  absl::Status Check() const;

 private:
  DeviceArray Array(const Buffers& buffers, Operand operand) const;
  void RunGeneral(const Problem& problem, const Buffers& buffers) const;
  void PrepareBackward(const ProblemSpec& spec) const;

  Problem problem_;
  std::vector<Buffers> sets_;
  Buffers expected_;
  char* workspace_;
  size_t workspace_room_;
};

}  // namespace normd::bench

#endif  // TESTS_BENCH_RIG_H_
