#include "kernels/cuda/plan/cost.h"

#include <cmath>

#include "kernels/cuda/plan/cost_weights.h"
#include "kernels/cuda/plan/fit.h"

namespace normd::internal {
namespace {

using cuda::Tier;

// What a multiprocessor issues in a microsecond. Devices differ less here than in their size.
constexpr double kWarpInstructionsPerMicrosecond = 7e3;

double Past(double value, double threshold) { return std::max(value - threshold, 0.0); }
double If(bool condition, double value = 1) { return condition ? value : 0; }

// What a plain copy moves in a microsecond. On an H100 that is 86.6% of the memory's peak.
double Bandwidth(const cuda::DeviceInfo& device) {
  // A DeviceInfo that was filled in by hand may lack the peak.
  if (device.memory_bytes_per_second == 0) return device.multiprocessors * 22e3;
  return static_cast<double>(device.memory_bytes_per_second) * 0.8663e-6;
}

// A tiling of any family, as the cost terms see it.
struct Workload {
  int steps;                 // Of the busiest thread.
  int slots;                 // The steps that have a place in shared memory.
  double packets_per_step;   // For one thread and one tensor.
  double packets_in_flight;  // Likewise.
  double step_overhead;      // The instructions of a step, apart from those of its packets.
  double dropped;            // The share of the inputs that is read twice.
  double segment_packets;    // What neighbouring threads read side by side.
  double setup;              // A block's set-up, against that of a plain tile.
  double serial_setup;       // Likewise for one of its threads.
  double merge_length;       // 0 if there is no merge between the passes.
  double parameter_sums;     // The pairs that all blocks leave.
  int statistics_per_block;
  int held;
  Hold hold;
  bool ragged;
  bool splits_sectors;
  bool spills;
  bool rereads;
};

Workload WorkloadOf(const Task& task, const TileTiling& t, const Tiling& tiling) {
  const Dense& d = t.dense;
  const int threads = tiling.grid.threads;
  Workload w{.steps = t.steps, .slots = t.slots, .packets_per_step = 1};
  w.packets_in_flight = std::min(t.steps, StepsInFlight(task.backward));
  if (task.reduces && task.applies)
    w.dropped = tiling.tier == Tier::kSplit ? 1 : 1 - 1.0 * (t.slots + t.held) / t.steps;
  if (t.walk == TileWalk::kInterleaved) {
    w.segment_packets = t.width == d.channels() ? threads : t.interleaved.threads_per_row;
    const int64_t edge = std::gcd<int64_t>(t.width, d.channels()) * task.x_bytes();
    w.splits_sectors = t.width < d.channels() && edge % 32 != 0;
  } else {
    const auto [lanes, per_run] = t.runs;
    w.segment_packets = lanes >= per_run ? t.width * per_run : lanes;
    w.splits_sectors = lanes % 2 != 0;
  }
  w.setup = 1;
  w.serial_setup = std::ceil(1.0 * t.width / threads);
  w.merge_length =
      If(task.reduces, t.slices * t.width / (1.0 * std::min(threads, kWarp * t.groups())));
  w.parameter_sums =
      If(task.backward, 1.0 * t.splits * static_cast<double>(d.outer * d.channels()));
  w.statistics_per_block = t.groups();
  w.held = t.held;
  w.hold = HoldOf(t, threads);
  w.ragged = t.ragged();
  return w;
}

Workload WorkloadOf(const Task&, const SlabTiling&, const Tiling&) { return {}; }

Workload WorkloadOf(const Task& task, const RowsTiling& t, const Tiling&) {
  const Dense& d = t.dense;
  Workload w{.steps = t.steps, .slots = t.stages};
  w.packets_per_step = t.packets_per_thread;
  w.packets_in_flight = t.stages * t.packets_per_thread;
  w.step_overhead = 170;
  const int64_t per_row = PacketsToCover(d.depth, d.depth, task.packet());
  w.segment_packets =
      t.threads_per_row >= per_row ? static_cast<double>(d.depth * per_row) : t.threads_per_row;
  w.setup = w.serial_setup = t.elements_per_thread / 16.0;
  w.parameter_sums =
      If(task.backward && !t.rereads, 1.0 * t.splits * static_cast<double>(d.outer * d.depth));
  w.ragged = !t.aligned;
  w.splits_sectors = t.threads_per_row % 2 != 0;
  w.spills = t.elements_per_thread == (task.backward ? 32 : 16) && !t.rereads;
  w.rereads = t.rereads;
  return w;
}

// One thread's instructions for one step, counted from the disassembly.
double Instructions(const Task& task, const Workload& w) {
  const int passes = task.reduces && task.applies ? 2 : 1;
  double per_element = task.backward ? 6 : 4;
  if (task.form.settings.activation == Activation::kSilu) per_element += task.backward ? 9 : 3;
  return passes * w.packets_per_step * (per_element * task.packet() + (w.ragged ? 55 : 22)) +
         w.step_overhead;
}

}  // namespace

CostModel ModelOf(const Task& task, const Tiling& tiling) {
  const auto* tile = tiling.As<TileTiling>();
  if (tile == nullptr) {
    return task.backward ? CostModel{"RowsBackward", kRowsBackward}
                         : CostModel{"RowsForward", kRowsForward};
  }
  if (tile->walk == TileWalk::kRuns) {
    if (task.backward) return {"RunsBackward", kRunsBackward};
    return task.reduces ? CostModel{"RunsForward", kRunsForward}
                        : CostModel{"RunsInference", kRunsInference};
  }
  if (task.backward) return {"InterleavedBackward", kInterleavedBackward};
  return task.reduces ? CostModel{"InterleavedForward", kInterleavedForward}
                      : CostModel{"InterleavedInference", kInterleavedInference};
}

CostTerms TermsOf(const Task& task, const Tiling& tiling, const cuda::DeviceInfo& device) {
  const Workload w =
      std::visit([&](const auto& own) { return WorkloadOf(task, own, tiling); }, tiling.family);
  const Grid& grid = tiling.grid;
  const bool clustered = tiling.tier == Tier::kCluster;
  const bool cooperative = tiling.tier == Tier::kGrid;
  const bool combines = tiling.tier == Tier::kSplit && task.reduces;
  const bool narrow = w.hold == Hold::kNarrowBlock;
  const double launches = combines && task.applies ? 2 : 1;
  const double chips = device.multiprocessors;
  const double bandwidth = Bandwidth(device);

  // How the blocks fall on the chip.
  const auto blocks = static_cast<double>(grid.blocks);
  const int cluster = clustered ? tiling.team() : 1;
  const double places = Places(device, grid.resident, cluster);
  const double waves = std::ceil(blocks / places);
  double turns = std::ceil(blocks / places * grid.resident);
  if (waves == 1) {
    turns = 1;
    while (Places(device, static_cast<int>(turns), cluster) < blocks) ++turns;
  }
  const double together = std::min<double>(grid.resident, turns);
  const double warps = grid.threads / static_cast<double>(kWarp);

  const auto elements = static_cast<double>(task.form.elements());
  const int read_bytes = task.Bytes(task.reads);
  const double memory = elements * (read_bytes + If(task.applies, task.x_bytes())) / bandwidth;
  const double again = elements * read_bytes * w.dropped;
  const double again_live = launches > 1 ? again : again * std::min(1.0, places / blocks);
  const double moved = memory + again / bandwidth;
  const double per_step = Instructions(task, w);
  const double issue = turns * warps * w.steps * per_step / kWarpInstructionsPerMicrosecond;
  const double in_flight =
      together * grid.threads * w.packets_in_flight * task.packet() * read_bytes;
  const double segment = w.segment_packets * task.packet() * task.x_bytes();

  return {
      .memory = memory,
      .reread_from_dram =
          again / bandwidth * std::min(1.0, again_live / static_cast<double>(device.l2_bytes)),
      .idle_multiprocessors = moved * Past(chips / blocks, 1.1),
      .uneven_multiprocessors = moved * std::min(1.0, turns * chips / blocks - 1),
      .last_wave = If(waves > 1, moved * (waves * places / blocks - 1)),
      .too_little_in_flight = moved * Past(48e3 / in_flight, 1),
      .too_few_warps = moved / (together * warps),
      .single_stage = If(w.slots == 1 && w.steps > 1, moved),
      .too_much_in_flight = moved * Past(std::log2(in_flight / 48e3), 0),
      .few_waves = moved / waves,
      .few_blocks_together = moved / together,
      .long_tail = moved / std::sqrt(waves),
      .many_steps = moved * std::log2(w.steps + 1) / 8,
      .wide_blocks = moved * warps / 16,
      .few_slots = If(w.slots < std::min(w.steps, 3), moved),
      .long_blocks = moved * std::min(w.steps, 12) / 12,
      .short_segments = moved * 16 / segment,
      .half_lines = moved * Past(64 / segment, 1),
      .split_sectors = If(w.splits_sectors, moved * 32 / segment),
      .issue = issue,
      .unhidden_issue = Past(issue, moved * 0.5),
      .serial_steps = waves * w.steps * per_step / 1e3,
      .block_setup = launches * turns * warps / 8 * w.setup,
      .serial_setup = launches * waves * w.serial_setup,
      .spills = If(w.spills, issue),
      .edges = If(w.ragged, moved),
      .late_successor = If(!grid.admits_early),
      .idle_while_merging = If(w.merge_length > 0, waves / together),
      .merge_length = waves * w.merge_length,
      .cluster_waves = If(clustered, waves * cluster / 16),
      .cluster_launch = If(clustered),
      .cluster_size = If(clustered, moved * std::log2(cluster) / 4),
      .grid_barrier = If(cooperative),
      .grid_merge = If(cooperative, together * tiling.team() * w.statistics_per_block / 1e3),
      .combine_launch = If(combines),
      .combine_partials =
          If(combines, tiling.team() / 1e2 + blocks * w.statistics_per_block * 48 / bandwidth),
      .parameter_sums = 16 * w.parameter_sums / bandwidth,
      .column_sum = If(w.rereads, memory + static_cast<double>(tiling.dense().rows) / 128),
      .holding = waves * w.held * (task.backward ? 2 : 1) * warps / 256,
      .not_narrow = If(!narrow, moved),
      .narrow_issue = If(narrow, issue),
      .narrow_short_segments = If(narrow, moved * Past(128 / segment, 1)),
  };
}

double Cost(const Task& task, const Tiling& tiling, const cuda::DeviceInfo& device) {
  // The slab kernel is offered only where it wins.
  if (tiling.As<SlabTiling>() != nullptr) return 0;
  const CostTerms terms = TermsOf(task, tiling, device);
  const CostTerms& weights = ModelOf(task, tiling).weights;
  double cost = 0;
  for (const NamedTerm& term : kCostTerms) cost += terms.*term.value * weights.*term.value;
  return cost;
}

}  // namespace normd::internal
