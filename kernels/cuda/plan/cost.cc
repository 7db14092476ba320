#include "kernels/cuda/plan/cost.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/cuda/plan/cost_weights.h"

namespace normd::internal {
namespace {

using cuda::Tier;

// What a multiprocessor gets of the memory's bandwidth, and what it issues, in
// a microsecond on an H100. Other devices differ less here than in size.
constexpr double kBytesPerMicrosecond = 22e3;
constexpr double kWarpInstructionsPerMicrosecond = 7e3;

double Past(double value, double threshold) { return std::max(value - threshold, 0.0); }
double If(bool condition, double value = 1) { return condition ? value : 0; }

// Of one thread for one step, counted from the disassembly.
double Instructions(const Task& task, const Tiling& t, bool ragged) {
  const int passes = task.reduces && task.applies ? 2 : 1;
  double per_element = task.backward ? 6 : 4;
  if (task.form.settings.activation == Activation::kSilu) per_element += task.backward ? 9 : 3;
  const double packets = t.walk == Walk::kRows ? std::ceil(1.0 * t.packets_per_run / t.lanes) : 1;
  return passes * packets * (per_element * task.packet() + (ragged ? 55 : 22)) +
         If(t.walk == Walk::kRows, 170);
}

// The bytes that one row of threads reads side by side.
double SegmentBytes(const Task& task, const Tiling& t) {
  const Dense& d = t.dense;
  const bool whole_rows = t.walk == Walk::kInterleaved ? t.width == d.channels() : d.rows == 1;
  const double packet_bytes = task.packet() * task.element_bytes();
  if (t.walk == Walk::kInterleaved) return (whole_rows ? t.threads : t.lanes) * packet_bytes;
  return (t.lanes >= t.packets_per_run ? t.width * t.packets_per_run : t.lanes) * packet_bytes;
}

// How many blocks the chip holds at `each` on a multiprocessor. A cluster stays
// within one group of multiprocessors. The groups differ from card to card, and
// a plan must not, so this assumes the usual ones and one short group.
int Places(const cuda::DeviceInfo& device, int each, int cluster) {
  constexpr int kGroup = 17;
  if (cluster <= 2) return device.multiprocessors * each;
  const int last = std::max(device.multiprocessors % kGroup - 3, 0);
  return std::max(1, device.multiprocessors / kGroup * (kGroup * each / cluster) +
                         last * each / cluster) *
         cluster;
}

}  // namespace

CostTerms TermsOf(const Task& task, const Tiling& t, const cuda::DeviceInfo& device) {
  const bool rows = t.walk == Walk::kRows;
  const bool columns = t.walk == Walk::kInterleaved;
  const bool ragged = t.ragged();
  const bool twice = t.tier == Tier::kSplit && task.reduces && task.applies;
  const double chips = device.multiprocessors;
  const double bandwidth = chips * kBytesPerMicrosecond;
  const double bytes = static_cast<double>(task.form.elements()) * task.element_bytes();
  const auto l2 = static_cast<double>(device.l2_bytes);

  // How the blocks fall on the chip.
  const auto blocks = static_cast<double>(t.blocks());
  const int cluster = t.tier == Tier::kCluster ? t.team() : 1;
  const double places = Places(device, t.resident, cluster);
  const double waves = std::ceil(blocks / places);
  double turns = std::ceil(blocks / places * t.resident);
  if (waves == 1) {
    turns = 1;
    while (Places(device, static_cast<int>(turns), cluster) < blocks) ++turns;
  }
  const double together = std::min<double>(t.resident, turns);
  const double warps = t.threads / static_cast<double>(kWarp);
  const double launches = twice ? 2 : 1;

  const double memory = bytes * (t.streams + If(task.applies)) / bandwidth;
  const double dropped =
      twice ? 1 : If(!rows && task.reduces && task.applies, 1 - 1.0 * (t.slots + t.held) / t.steps);
  const double again = bytes * t.streams * dropped;
  const double again_live = twice ? again : again * std::min(1.0, places / blocks);
  const double per_step = Instructions(task, t, ragged);
  const double issue = turns * warps * t.steps * per_step / kWarpInstructionsPerMicrosecond;
  const double depth = rows ? t.slots * std::ceil(1.0 * t.packets_per_run / t.lanes)
                            : std::min(t.steps, task.backward ? kBackwardDepth : kForwardDepth);
  const double in_flight =
      together * t.threads * depth * t.streams * task.packet() * task.element_bytes();
  const double segment = SegmentBytes(task, t);
  const int64_t edge = std::gcd<int64_t>(t.width, t.dense.channels()) * task.element_bytes();
  const bool splits_sectors =
      columns ? t.width < t.dense.channels() && edge % 32 != 0 : t.lanes % 2 != 0;
  const double sums = If(task.backward && !t.rereads,
                         8.0 * t.splits * static_cast<double>(t.dense.outer * t.dense.channels()));
  const double moved = memory + again / bandwidth;

  return {
      memory,
      // Reading again what did not stay on chip, and the part that L2 lost.
      again / bandwidth,
      again / bandwidth * std::min(1.0, again_live / l2),
      // Multiprocessors with nothing to do: all along, and in the last wave.
      moved * Past(chips / blocks, 1.1),
      moved * std::min(1.0, turns * chips / blocks - 1),
      If(waves > 1, moved * (waves * places / blocks - 1)),
      // Too few bytes in flight, or too few warps to hide latency.
      moved * Past(48e3 / in_flight, 1),
      moved / (together * warps),
      If(t.slots == 1 && t.steps > 1, moved),
      // Too many in flight, and too few blocks to even out their progress.
      moved * Past(std::log2(in_flight / 48e3), 0),
      moved / waves,
      moved / together,
      // The longer a block lives, the longer the last ones run alone.
      moved / std::sqrt(waves),
      moved * std::log2(t.steps + 1) / 8,
      moved * warps / 16,
      If(t.slots < std::min(t.steps, 3), moved),
      moved * std::min(t.steps, 12) / 12,
      // Short and unaligned stretches of memory.
      moved * 16 / segment,
      moved * Past(64 / segment, 1),
      If(splits_sectors, moved * 32 / segment),
      // Instructions of the loops, and those that memory does not hide.
      issue,
      Past(issue, moved * 0.5),
      waves * t.steps * per_step / 1e3,
      // Instructions around the loops.
      launches * turns * warps / 8 * (rows ? t.elements_per_thread / 16.0 : 1),
      launches * waves *
          (rows ? t.elements_per_thread / 16.0 : std::ceil(1.0 * t.width / t.threads)),
      // Registers that spill, edges, and blocks that cannot start early.
      If(t.elements_per_thread == (task.backward ? 32 : 16) && !t.rereads, issue),
      If(ragged, moved),
      If(!t.admits_early),
      // The merges, during which a lone block leaves memory idle.
      If(task.reduces && !rows, waves / together),
      If(task.reduces && !rows, waves * std::max(t.slices * t.width / (1.0 * t.threads),
                                                 t.slices * t.width / (32.0 * t.groups()))),
      // The exchange.
      If(t.tier == Tier::kCluster, waves * cluster / 16),
      If(t.tier == Tier::kCluster),
      If(t.tier == Tier::kCluster, moved * std::log2(cluster) / 4),
      If(t.tier == Tier::kGrid),
      If(t.tier == Tier::kGrid, together * t.team() * t.groups() / 1e3),
      If(t.tier == Tier::kSplit && task.reduces),
      If(t.tier == Tier::kSplit && task.reduces,
         t.team() / 1e2 + blocks * t.groups() * 48 / bandwidth),
      // Finishing dscale and dbias.
      2 * sums / bandwidth,
      If(t.rereads, memory + static_cast<double>(t.dense.rows) / 128),
      // Moving packets to registers and back.
      waves * t.held * t.streams * warps / 256,
      // A narrow block streams better than its few warps suggest, unless instructions bind it.
      If(t.hold() != Hold::kNarrowBlock, moved),
      If(t.hold() == Hold::kNarrowBlock, issue),
      // It also has too few requests in flight to hide half-used lines.
      If(t.hold() == Hold::kNarrowBlock, moved * Past(128 / segment, 1)),
  };
}

double Cost(const Task& task, const Tiling& tiling, const cuda::DeviceInfo& device) {
  // It is offered only where it wins.
  if (tiling.slab) return 0;
  const CostTerms terms = TermsOf(task, tiling, device);
  const CostTerms& weights =
      kCostWeights[static_cast<int>(tiling.walk)][task.backward ? 1 : (task.reduces ? 0 : 2)];
  return std::inner_product(terms.begin(), terms.end(), weights.begin(), 0.0);
}

}  // namespace normd::internal
