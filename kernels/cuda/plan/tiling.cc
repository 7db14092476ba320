#include "kernels/cuda/plan/tiling.h"

#include "absl/strings/str_cat.h"

namespace normd::cuda {

const char* Name(Tier tier) {
  switch (tier) {
    case Tier::kBlock:
      return "block";
    case Tier::kCluster:
      return "cluster";
    case Tier::kGrid:
      return "grid";
    case Tier::kSplit:
      return "split";
    case Tier::kGeneral:
      return "general";
    case Tier::kSmall:
      return "small";
  }
  return "";
}

}  // namespace normd::cuda

namespace normd::internal {
namespace {

const char* WalkOf(const TileTiling& t) {
  return t.walk == TileWalk::kRuns ? "runs" : "interleaved";
}
const char* WalkOf(const SlabTiling&) { return "interleaved"; }
const char* WalkOf(const RowsTiling&) { return "rows"; }

std::string Details(const TileTiling& t) {
  const int lanes =
      t.walk == TileWalk::kRuns ? t.runs.threads_per_channel : t.interleaved.threads_per_row;
  return absl::StrCat("width=", t.width, " lanes=", lanes, " team=", t.parts, "x", t.splits,
                      " steps=", t.steps, " slots=", t.slots,
                      t.held > 0 ? absl::StrCat(" held=", t.held) : "");
}

std::string Details(const SlabTiling& t) {
  return absl::StrCat("width=", t.dense.depth, " lanes=", t.threads_per_row, " team=1x", t.writers,
                      " steps=", t.steps, " slots=", t.steps, " slab");
}

std::string Details(const RowsTiling& t) {
  return absl::StrCat("width=", t.dense.depth, " lanes=", t.threads_per_row, " team=1x", t.splits,
                      " steps=", t.steps, " slots=", t.stages, t.rereads ? " rereads" : "");
}

}  // namespace

void ForEachTiling(const Task& task, const cuda::DeviceInfo& device, TilingVisitor visit) {
  if (!ForEachRowsTiling(task, device, visit)) ForEachTileTiling(task, device, visit);
}

std::string Describe(const Tiling& tiling) {
  return std::visit(
      [&](const auto& own) {
        return absl::StrCat(cuda::Name(tiling.tier), " ", WalkOf(own),
                            " blocks=", tiling.grid.blocks, " threads=", tiling.grid.threads, " ",
                            Details(own));
      },
      tiling.family);
}

}  // namespace normd::internal
