#include "kernels/cuda/plan/tiling.h"

#include "absl/strings/str_cat.h"

namespace normd::cuda {

const char* Name(Tier tier) {
  constexpr const char* kNames[] = {"block", "cluster", "grid", "split", "general", "small"};
  static_assert(std::size(kNames) == static_cast<size_t>(Tier::kSmall) + 1);
  return kNames[static_cast<int>(tier)];
}

}  // namespace normd::cuda

namespace normd::internal {
namespace {

const char* WalkOf(const TileTiling& t) {
  return t.walk == TileWalk::kRuns ? "runs" : "interleaved";
}
const char* WalkOf(const SlabTiling& /*t*/) { return "slab"; }
const char* WalkOf(const RowsTiling& /*t*/) { return "rows"; }
const char* WalkOf(const DirectTiling& t) { return t.across ? "across" : "direct"; }
const char* WalkOf(const ColumnsTiling& /*t*/) { return "columns"; }

std::string Details(const TileTiling& t) {
  const int lanes =
      t.walk == TileWalk::kRuns ? t.runs.threads_per_channel : t.interleaved.threads_per_row;
  return absl::StrCat("width=", t.width, " lanes=", lanes, " team=", t.parts, "x", t.splits,
                      " steps=", t.steps, " slots=", t.slots,
                      t.held > 0 ? absl::StrCat(" held=", t.held) : "",
                      t.collects ? " collects" : "", t.frozen ? " frozen" : "");
}

std::string Details(const SlabTiling& t) {
  return absl::StrCat("lanes=", t.threads_per_row, " steps=", t.steps, " writers=", t.writers);
}

std::string Details(const RowShare& t) {
  return absl::StrCat("lanes=", t.threads_per_row, " packets=", t.packets_per_thread);
}

std::string Details(const RowsTiling& t) {
  return absl::StrCat(Details(static_cast<const RowShare&>(t)), " parts=", t.parts,
                      " steps=", t.steps, " stages=", t.stages, t.rereads ? " rereads" : "");
}

std::string Details(const ColumnsTiling& t) {
  return absl::StrCat("width=", t.width, " lanes=", t.threads_per_row, " steps=", t.steps,
                      " rounds=", t.rounds);
}

}  // namespace

void ForEachTiling(const Task& task, const cuda::DeviceInfo& device, TilingVisitor visit) {
  const auto& [dense, rows, columns] = task.layouts;
  if (rows || columns) ForEachRowsTiling(task, device, visit);
  if (columns) ForEachColumnsTiling(task, device, visit);
  // A tile keeps a table entry for each channel, which many rows with the same parameters avoid.
  const bool rows_win = rows && dense && dense->depth > 1 && rows->rows_per_set >= 4;
  if (dense && !rows_win) ForEachTileTiling(task, device, visit);
}

std::span<const Variant> VariantsOf(const Tiling& tiling, bool backward) {
  if (tiling.As<TileTiling>() != nullptr) return TileVariants(backward, tiling.frozen());
  if (tiling.As<SlabTiling>() != nullptr) return kSlabVariants;
  if (tiling.As<DirectTiling>() != nullptr) return kDirectVariants;
  if (tiling.As<ColumnsTiling>() != nullptr) return kColumnsVariants;
  if (backward) return kRowsBackwardVariants;
  return kRowsForwardVariants;
}

const char* WalkName(const Tiling& tiling) {
  return std::visit([](const auto& own) { return WalkOf(own); }, tiling.family);
}

std::string Describe(const Tiling& tiling) {
  return absl::StrCat(cuda::Name(tiling.tier), " ", WalkName(tiling),
                      " blocks=", tiling.grid.blocks, " threads=", tiling.grid.threads, " ",
                      std::visit([](const auto& own) { return Details(own); }, tiling.family),
                      tiling.types == Types::kMixed ? " mixed" : "");
}

}  // namespace normd::internal
