// Seeded random layers, which show whether the kernels' speed is general.

#ifndef BENCH_KERNELS_RANDOM_CASES_H_
#define BENCH_KERNELS_RANDOM_CASES_H_

#include "bench/kernels/cases.h"

namespace normd::bench {

enum class Draw : uint8_t {
  // Dense layers of 1 to 256 MiB. Half of the channel counts are arbitrary numbers, and so are all
  // spatial extents.
  kOdd,
  // The same with extents that models often have.
  kUsual,
  // Such extents, in each variant of a case list, and rows that are few, narrow or very wide.
  kVariants,
  // Problems of 4 to 256 MiB over kinds, axes, permuted and gapped strides, mixed types and modes.
  // None has float64, and gaps come only between runs of 128 bytes or more.
  kAnything,
};

std::vector<Case> RandomCases(int count, uint64_t seed, Draw draw);

}  // namespace normd::bench

#endif  // BENCH_KERNELS_RANDOM_CASES_H_
