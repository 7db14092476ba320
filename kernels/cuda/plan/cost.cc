#include "kernels/cuda/plan/cost.h"

#include <cmath>

#include "kernels/cuda/plan/cost_weights.h"
#include "kernels/cuda/plan/fit.h"
#include "kernels/cuda/plan/sequence.h"
#include "kernels/op/activations.h"

namespace normd::internal {
namespace {

using cuda::Tier;

// What a multiprocessor issues in a microsecond. Devices differ less here than in their size.
constexpr double kWarpInstructionsPerMicrosecond = 7e3;

double Past(double value, double threshold) { return std::max(value - threshold, 0.0); }
double If(bool condition, double value = 1) { return condition ? value : 0; }

// What a plain copy moves in a microsecond. On an H100 or an H200 that is about 87% of the memory's
// peak.
double Bandwidth(const cuda::DeviceInfo& device) {
  // A DeviceInfo that was filled in by hand may lack the peak.
  if (device.memory_bytes_per_second == 0) return device.multiprocessors * 22e3;
  return static_cast<double>(device.memory_bytes_per_second) * 0.8663e-6;
}

// A tiling of any family, as the cost terms see it.
struct Workload {
  int steps = 1;                 // Of the busiest thread.
  int slots = 1;                 // The steps that have a place on the chip.
  int merges = 1;                // How often a block pools its sums.
  double packets_per_step = 1;   // For one thread and one tensor.
  double packets_in_flight = 1;  // Likewise.
  double step_overhead = 0;      // The instructions of a step, apart from those of its packets.
  double packet_overhead = 22;   // Those of a packet, apart from its elements'.
  double dropped = 0;            // The share of the inputs that is read twice.
  double segment_packets = 1;    // What neighbouring threads read side by side.
  double serial_setup = 1;       // One thread's set-up, against that of a plain tile.
  int statistics_per_block = 1;
  bool splits_sectors = false;
  bool rereads = false;
};

Workload WorkloadOf(const Task& task, const TileTiling& t, const Tiling& tiling) {
  const Dense& d = t.dense;
  const int threads = tiling.grid.threads;
  Workload w{.steps = t.steps, .slots = t.slots, .merges = task.reduces ? 1 : 0};
  w.packets_in_flight = std::min(t.steps, StepsInFlight(task.backward));
  if (task.reduces && task.applies && !t.one_pass)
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
  w.serial_setup = std::ceil(1.0 * t.width / threads);
  w.statistics_per_block = t.groups();
  return w;
}

Workload WorkloadOf(const Task& /*task*/, const SlabTiling& /*t*/, const Tiling& /*tiling*/) {
  return {};
}

Workload WorkloadOf(const RowShare& t, const Tiling& tiling) {
  const int64_t packets = PacketsToCover(t.rows.width, t.rows.width, PacketElements(tiling.types));
  Workload w;
  w.packets_per_step = w.packets_in_flight = t.packets_per_thread;
  w.step_overhead = t.threads_per_row > kWarp ? 220 : 110 + 12 * std::log2(t.threads_per_row);
  w.segment_packets =
      t.threads_per_row >= packets && !t.rows.gapped ? tiling.grid.threads : t.threads_per_row;
  w.splits_sectors = t.threads_per_row == 1 && packets > 1;
  return w;
}

Workload WorkloadOf(const Task& /*task*/, const RowsTiling& t, const Tiling& tiling) {
  Workload w = WorkloadOf(t, tiling);
  w.steps = w.merges = t.steps;
  w.slots = t.stages;
  w.packets_in_flight *= t.stages;
  w.dropped = If(tiling.tier == Tier::kSplit);
  w.rereads = t.rereads;
  return w;
}

Workload WorkloadOf(const Task& task, const DirectTiling& t, const Tiling& tiling) {
  const int packet = PacketElements(tiling.types);
  Workload w = WorkloadOf(t, tiling);
  w.packet_overhead = t.across ? 5 * packet : 8;
  if (t.across) {
    w.step_overhead = 350;
    w.segment_packets = 1.0 * t.rows_per_step / packet;
    w.splits_sectors = false;
    return w;
  }
  if (!task.form.settings.centered) w.step_overhead /= 2;
  // With more packets, each one's parameters are waited for in turn.
  w.serial_setup = If(t.packets_per_thread > kDirectFewPackets, t.packets_per_thread);
  return w;
}

Workload WorkloadOf(const Task& task, const ColumnsTiling& t, const Tiling& tiling) {
  Workload w{.steps = t.steps * t.rounds, .slots = t.steps, .merges = t.rounds};
  w.packets_in_flight = t.steps;
  w.step_overhead = 300.0 / t.steps;
  w.segment_packets = t.width == t.columns.inner ? tiling.grid.threads
                                                 : 1.0 * t.width / PacketElements(tiling.types);
  w.serial_setup = std::ceil(static_cast<double>(t.columns.depth) / tiling.grid.threads);
  w.splits_sectors = t.width < t.columns.inner &&
                     std::gcd<int64_t>(t.width, t.columns.inner) * task.x_bytes() % 32 != 0;
  return w;
}

// One thread's instructions for one step, counted from the disassembly.
double StepInstructions(const Task& task, const Tiling& tiling, const Workload& w) {
  const int passes = task.reduces && task.applies && !tiling.one_pass() ? 2 : 1;
  double per_element = tiling.frozen() ? 12 : task.backward ? 6 : 4;
  WithActivation(task.form.settings.activation, [&](auto function) {
    per_element += task.backward ? function.kInstructions.gradient : function.kInstructions.value;
  });
  const Features features = task.features() | tiling.features();
  const Variant& variant = *FindVariant(VariantsOf(tiling, task.backward), tiling.types, features);
  const bool learns_types = tiling.types == Types::kMixed && variant.maybe.has(kFloatX);
  const double per_packet =
      w.packet_overhead + If(features.has(kEdges), 33) + If(learns_types, task.backward ? 30 : 24);
  return passes * w.packets_per_step * (per_element * PacketElements(tiling.types) + per_packet) +
         w.step_overhead;
}

}  // namespace

#define NORMD_MODEL(name) \
  CostModel { #name, k##name }

CostModel ModelOf(const Task& task, const Tiling& tiling) {
  if (const auto* direct = tiling.As<DirectTiling>())
    return direct->across ? NORMD_MODEL(DirectAcross) : NORMD_MODEL(Direct);
  if (tiling.As<ColumnsTiling>() != nullptr)
    return task.backward ? NORMD_MODEL(ColumnsBackward) : NORMD_MODEL(ColumnsForward);
  const auto* tile = tiling.As<TileTiling>();
  if (tile == nullptr) return task.backward ? NORMD_MODEL(RowsBackward) : NORMD_MODEL(RowsForward);
  if (tile->frozen) return NORMD_MODEL(FrozenBackward);
  if (tile->walk == TileWalk::kRuns) {
    if (task.backward) return NORMD_MODEL(RunsBackward);
    return task.reduces ? NORMD_MODEL(RunsForward) : NORMD_MODEL(RunsInference);
  }
  if (task.backward) return NORMD_MODEL(InterleavedBackward);
  return task.reduces ? NORMD_MODEL(InterleavedForward) : NORMD_MODEL(InterleavedInference);
}

CostTerms TermsOf(const Task& task, const Tiling& tiling, const cuda::DeviceInfo& device) {
  const Workload w =
      std::visit([&](const auto& own) { return WorkloadOf(task, own, tiling); }, tiling.family);
  const Grid& grid = tiling.grid;
  const bool clustered = tiling.tier == Tier::kCluster;
  const bool cooperative = tiling.tier == Tier::kGrid;
  const bool combines = task.reduces && tiling.defers();
  const double launches = (combines && task.applies) || tiling.collects() ? 2 : 1;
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
  const int packet = PacketElements(tiling.types);
  const int read_bytes = task.Bytes(task.reads);
  const auto parameter_sums = static_cast<double>(ParameterSumBytes(task, tiling));
  const double memory = elements * task.Bytes(task.reads | task.writes) / bandwidth;
  const double again = elements * task.Bytes(task.reads - OperandSet{kResidual}) * w.dropped;
  const double again_live = launches > 1 ? again : again * std::min(1.0, places / blocks);
  const double moved = memory + again / bandwidth;
  const double per_step = StepInstructions(task, tiling, w);
  const double issue = turns * warps * w.steps * per_step / kWarpInstructionsPerMicrosecond;
  const double in_flight = together * grid.threads * w.packets_in_flight * packet * read_bytes;
  const double segment = w.segment_packets * packet * task.x_bytes();

  return {
      .memory = memory,
      .reread =
          again / bandwidth * std::min(1.0, again_live / static_cast<double>(device.l2_bytes)),
      .imbalance = moved * (turns * chips / blocks - 1),
      .single_stage = If(w.slots == 1 && w.steps > 1, moved),
      .queueing = moved * Past(std::log2(in_flight / 48e3), 0),
      .few_blocks_together = moved / together,
      .drift = moved * std::log2(w.steps + 1) / 8,
      .short_segments = moved * 16 / segment,
      .half_lines = moved * Past(64 / segment, 1),
      .split_sectors = If(w.splits_sectors, moved * 32 / segment),
      .unhidden_issue = Past(issue, moved * 0.5),
      .serial_steps = waves * w.steps * per_step / 1e3,
      .block_setup = launches * turns * warps / 8,
      .serial_setup = launches * waves * w.serial_setup,
      .idle_while_merging = waves * w.merges / together,
      .cluster_exchange = If(clustered, waves * w.merges * cluster / 16),
      .cluster_launch = If(clustered),
      .grid_barrier = If(cooperative),
      .team_partials = If(cooperative || tiling.collects(),
                          together * tiling.team() * w.statistics_per_block / 1e3),
      .parameter_sums = 2 * parameter_sums / bandwidth,
      .column_sum = If(w.rereads, memory + static_cast<double>(task.form.statistics) / 128 +
                                      static_cast<double>(task.form.count) / kWarp / chips),
      .late_successor = If(!grid.admits_early),
      .combine_launch = If(combines, 1 + tiling.team() / 256.0),
      .extra_launches = If(tiling.collects()) + If(parameter_sums > 0),
      .launch = 1,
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

double CopyCost(const Copy& copy, const cuda::DeviceInfo& device) {
  return PassCost(2 * copy.elements() * copy.element_bytes, device);
}

double PassCost(int64_t bytes, const cuda::DeviceInfo& device) {
  return 2 + 1.3 * static_cast<double>(bytes) / Bandwidth(device);
}

double CostWorthRepacking(const Form& form, const cuda::DeviceInfo& device) {
  int bytes = 0;
  for (const Operand operand : MovedTensors(form)) bytes += SizeOf(form.dtype[operand]);
  return 12 + 2.5 * static_cast<double>(form.elements() * bytes) / Bandwidth(device);
}

}  // namespace normd::internal
