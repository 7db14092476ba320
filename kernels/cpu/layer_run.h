// The CPU's rows and columns walks. A unit of work holds whole statistics and does everything for
// them while they are in cache. The units depend on the problem alone, so the sums are the same
// however many threads take them.

#ifndef KERNELS_CPU_LAYER_RUN_H_
#define KERNELS_CPU_LAYER_RUN_H_

#include <optional>

#include "kernels/cpu/threads.h"
#include "kernels/general/program.h"
#include "kernels/problem/layouts.h"

namespace normd::internal {

class LayerRun {
 public:
  LayerRun(const Form& form, const Rows& rows);
  LayerRun(const Form& form, const Columns& columns);

  size_t workspace_bytes() const { return workspace_bytes_; }
  void Run(const Buffers& buffers, void* workspace, Threads threads);

 private:
  // A unit's own memory: the scale and then the bias, and the sums for dbias and then for dscale.
  struct Scratch {
    float* parameters;
    double* sums;
  };

  void LayOut();
  int64_t FirstStatistic(int64_t unit) const;
  void RunRows(int64_t unit, const Scratch& scratch) const;
  void RunTile(int64_t tile, const Scratch& scratch) const;

  Program program_;
  SmallAxes axes_;
  std::optional<Rows> rows_;
  std::optional<Columns> columns_;
  int64_t units_;
  int64_t items_per_unit_;  // Rows, or tiles of columns.
  int64_t tile_width_ = 0;
  int64_t tiles_per_outer_ = 0;
  // Byte offsets into the workspace.
  size_t parameters_;
  size_t sums_;
  size_t totals_;
  size_t workspace_bytes_;
};

}  // namespace normd::internal

#endif  // KERNELS_CPU_LAYER_RUN_H_
