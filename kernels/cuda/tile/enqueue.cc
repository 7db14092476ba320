#include "kernels/cuda/families.h"
#include "kernels/cuda/tile/args.h"

namespace normd::internal {

absl::Status Enqueue(const TileTiling& t, BoundLaunch& bound) {
  const Dense& dense = t.dense;
  const int threads = bound.tiling().grid.threads;
  TileArgs args{
      .team = Divisor::Of(t.team()),
      .teams_per_outer = Divisor::Of(t.teams_per_outer),
      .splits = Divisor::Of(t.splits),
      .depth = Divisor::Of(dense.depth),
      .width = Divisor::Of(t.width),
      .groups = static_cast<int32_t>(dense.groups),
      .divides_groups = t.parts > 1,
      // Where no team has to run together, the blocks that do should share DRAM pages.
      .tiles_first = t.walk == TileWalk::kInterleaved && bound.tiling().tier == cuda::Tier::kSplit,
      .slots = t.slots,
      .held = t.held,
      .outer_pitch = dense.rows * dense.channels() * dense.length,
      .row_pitch = dense.channels() * dense.length * t.interleaved.fold,
  };
  if (t.walk == TileWalk::kRuns) {
    const auto [lanes, per_run] = t.runs;
    args.step_pitch = args.row_pitch * (lanes / per_run);
    args.runs = {.threads_per_channel = Divisor::Of(lanes),
                 .packets_per_run = Divisor::Of(per_run),
                 .packets = static_cast<int32_t>(dense.rows * per_run),
                 .packets_per_split = t.steps * lanes,
                 .packets_per_step = lanes % per_run,
                 .length = dense.length};
  } else {
    const auto [lanes, rows_per_step, fold] = t.interleaved;
    args.step_pitch = args.row_pitch * rows_per_step;
    args.interleaved = {.threads_per_row = Divisor::Of(lanes),
                        .rows_per_step = Divisor::Of(rows_per_step),
                        .channel_packets = Divisor::Of(t.channel_packets),
                        .rows = static_cast<int32_t>(dense.rows / fold),
                        .rows_per_split = t.steps * rows_per_step,
                        .fold = fold};
  }
  args.slices = Divisor::Of(t.slices);
  args.channel_shift = MergeShift(threads, t.width, t.frozen ? t.sharers() : t.slices);
  args.group_shift = MergeShift(threads, t.groups(), t.slices * (t.width / t.groups()));
  args.team_shift = MergeShift(threads, t.groups(), t.team());
  args.shared = t.shared;
  args.exchange_pairs = bound.family_memory + t.memory.exchange_pairs;
  args.exchange_counts = reinterpret_cast<float*>(bound.family_memory + t.memory.exchange_counts);
  if (t.dense.small_addend && bound.launch.operands.has(kDaddend))
    args.addend_sums = reinterpret_cast<float*>(bound.family_memory);
  args.all_channels = dense.outer * dense.channels();
  args.addend_shift = MergeShift(threads, t.width, t.sharers());
  if (const Form& form = bound.form; form.has(kLengths)) {
    const int64_t samples = form.padding.spans_samples ? 1 : form.padding.samples;
    args.lines = {.lengths = bound.lengths,
                  .padding = form.padding,
                  .pitch = ExactDivisor::Of(dense.length > 1 ? dense.length : dense.channels()),
                  .per_sample = Divisor::Of(dense.lines_per_sample),
                  .statistics_per_sample = Divisor::Of(form.statistics / samples),
                  .tile_samples = t.samples,
                  .biased_running_variance = form.settings.biased_running_variance};
  }
  bound.StageInputs(threads * t.slots);
  bound.PlaceSmallAddend(t.shared.addend);
  args.op = bound.op;
  const Features features = args.op.features;
  args.residual_on_way_back =
      args.op.applies && features.has(kResidual) && !features.has(kStoresGradient) && !t.one_pass;
  args.dy_on_way_back = args.op[features.has(kStoresGradient) ? kDresidual : kDy].data;
  args.exact_count = static_cast<double>(bound.form.count);
  args.exact_alpha = bound.form.settings.alpha;
  args.exact_scale_offset = bound.form.settings.scale_offset;

  // A misaligned address runs the same plan with nothing in registers.
  const int shape =
      TileShape(t.walk, features.has(kEdges) ? RegisterCache::kNone : RegisterCacheOf(t, threads));
  if (t.frozen) return bound.Start(TileFrozenKernels(), shape, args);
  return bound.Start(bound.launch.backward ? TileBackwardKernels() : TileForwardKernels(), shape,
                     args);
}

}  // namespace normd::internal
