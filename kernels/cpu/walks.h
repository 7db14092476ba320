// The CPU's dense walks. Work is cut into units, which hold whole statistics,
// and those into pieces. The cuts depend on the problem alone, so the sums are
// the same however many threads take the pieces.

#ifndef KERNELS_CPU_WALKS_H_
#define KERNELS_CPU_WALKS_H_

#include <cstdint>

#include "kernels/cpu/operands.h"
#include "kernels/general/program.h"

namespace normd::internal {

enum class Phase : uint8_t { kMoments, kGradients, kApply };

enum class Walk : uint8_t {
  kRuns,         // A piece is part of one channel.
  kInterleaved,  // A piece is some rows of a block of channels.
};

struct Cuts {
  Walk walk;
  Dense dense;
  int64_t units;
  int64_t groups_per_unit;  // Statistics, that is.
  int64_t blocks;           // Of channels, in a unit.
  int64_t block_width;
  int64_t splits;  // Of each block's rows.
  int64_t span;    // Rows in a split; for runs, elements.

  int64_t pieces() const { return blocks * splits; }
  int64_t units_per_outer() const { return units / dense.outer; }
};

Cuts CutUp(const Form& form, const Dense& dense);

// Leaves a Partial for each channel and split in `results`. Phase::kApply leaves the sum of dx
// there, unless `results` is null.
void RunPiece(const Program& program, const Cuts& cuts, Phase phase, int64_t unit, int64_t piece,
              Partial* results);

}  // namespace normd::internal

#endif  // KERNELS_CPU_WALKS_H_
