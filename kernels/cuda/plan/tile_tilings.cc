// Lists the tilings of the runs and interleaved walks.

#include "kernels/cuda/plan/fit.h"

namespace normd::internal {
namespace {

using cuda::Tier;

// A thread merges partials about the first one's mean. If that is an outlier, rounding errors grow
// by this factor.
constexpr int kMaxMergesPerThread = 18;

class TileEnumerator {
 public:
  TileEnumerator(const Task& task, const cuda::DeviceInfo& device, TilingVisitor visit)
      : task_(task),
        device_(device),
        visit_(visit),
        types_(task.tile_types()),
        packet_(PacketElements(types_)),
        in_flight_(StepsInFlight(task.backward)),
        extended_(FindVariant(task.tile_variants(), types_, task.features() | Features{kEdges})
                      ->maybe.has(kLengths)) {}

  void Run() {
    Dense dense = *task_.layouts.dense;
    if (dense.length == 1) return TryInterleaved(dense);
    TryRuns(dense);
    // Short runs side by side are also the columns of a wide row.
    if (dense.depth == 1 && dense.rows > 1 && dense.length <= kMaxWidth &&
        dense.lines_per_sample == 0 && dense.outer * dense.groups * dense.length <= kMaxCount) {
      std::swap(dense.depth, dense.length);
      TryInterleaved(dense);
    }
  }

 private:
  // A tiling as it is filled in, step by step.
  struct Draft : TileTiling {
    Tier tier;
    int threads;
  };

  Draft Start(const Dense& dense, TileWalk walk, int64_t width) const {
    Draft t{{.dense = dense, .walk = walk, .width = static_cast<int>(width)}};
    t.frozen = task_.needs_frozen_kernel();
    t.one_pass = t.frozen || task_.has_given_sums();
    t.extended = extended_;
    t.parts = static_cast<int>(CeilDiv(dense.depth, width));
    t.teams_per_outer =
        static_cast<int>(t.parts > 1 ? dense.groups : CeilDiv(dense.channels(), width));
    return t;
  }

  void TryRuns(const Dense& dense) {
    const int64_t per_run = PacketsToCover(dense.length, dense.length, packet_);
    const int64_t packets = dense.rows * per_run;
    if (packets > kMaxCount) return;
    const auto try_width = [&](int64_t width) {
      Draft t = Start(dense, TileWalk::kRuns, width);
      t.runs.packets_per_run = static_cast<int>(per_run);
      t.aligned = dense.length % packet_ == 0;
      t.channel_packets = t.width;
      for (const int threads : kThreadCounts) {
        auto lanes = static_cast<int>(std::min(threads / width, packets));
        // Keep a channel's threads on whole cache lines, or at least on whole sectors.
        if (lanes < packets && lanes > 1) lanes -= lanes % (lanes >= 24 ? 8 : 2);
        if (lanes == t.runs.threads_per_channel || lanes == 0) continue;
        t.runs.threads_per_channel = lanes;
        t.threads = RoundUp(lanes * t.width, kWarp);
        t.slices = lanes % kWarp == 0 ? lanes / kWarp : lanes;
        if (lanes >= 4 || lanes * 8 >= packets) TryTiers(t, CeilDiv<int64_t>(packets, lanes));
      }
    };
    for (int64_t width = dense.depth; width <= std::min<int64_t>(dense.channels(), kMaxThreads);
         width *= 2) {
      try_width(width);
    }
    for (int64_t width = dense.depth; width > 1;) {
      width = CeilDiv<int64_t>(width, 2);
      if (width <= kMaxThreads / 2) try_width(width);
    }
  }

  void TryInterleaved(const Dense& dense) {
    if (dense.rows > kMaxCount) return;
    ForEachSlabTiling(task_, dense, device_, visit_);
    const int64_t channels = dense.channels();
    // This is the narrowest tile of whole groups that keeps packets aligned.
    int64_t unit = std::lcm<int64_t>(dense.depth, packet_);
    if (unit > kMaxWidth || (channels % packet_ != 0 && dense.depth > 1)) unit = dense.depth;
    for (int64_t most = unit; most <= kMaxWidth && most < channels; most *= 2) {
      // Below a 32-byte sector, part of every read is wasted.
      if (most * task_.x_bytes() < 32) continue;
      TryWidth(dense, RoundUp(CeilDiv(channels, CeilDiv(channels, most)), unit), 1);
    }
    if (channels <= kMaxWidth) {
      TryWidth(dense, channels, 1);
      if (const int fold = ChooseFold(dense); fold > 1) TryWidth(dense, channels, fold);
    }
    for (int64_t most = 64; most <= kMaxWidth && most < dense.depth; most *= 2) {
      TryWidth(dense, RoundUp<int64_t>(CeilDiv(dense.depth, CeilDiv(dense.depth, most)), packet_),
               1);
    }
  }

  int ChooseFold(const Dense& dense) const {
    // A packet must be all real or all padding.
    if (dense.lines_per_sample > 0) return 1;
    const int64_t channels = dense.channels();
    const auto fits = [&](int64_t fold, int threads) {
      const int64_t pitch = channels * fold;
      return dense.rows % fold == 0 &&
             PacketsToCover(pitch, pitch, packet_) * Period(pitch, packet_) <= threads;
    };
    if (const int period = Period(channels, packet_); fits(period, kMaxThreads)) return period;
    // No fold removes the edges, but a longer row makes them rarer.
    for (const int threads : {kMaxThreads / 2, kMaxThreads}) {
      for (auto fold = static_cast<int>(threads * 4 / channels); fold > 1; --fold) {
        if (fits(fold, threads) && fold * channels >= 8 * packet_) return fold;
      }
    }
    for (auto fold = static_cast<int>(8 * packet_ / channels); fold > 1; --fold) {
      if (dense.rows % fold == 0) return fold;
    }
    return 1;
  }

  void TryWidth(const Dense& dense, int64_t width, int fold) {
    Draft t = Start(dense, TileWalk::kInterleaved, width);
    const int64_t pitch = dense.channels() * fold;
    const int64_t rows = dense.rows / fold;
    int64_t start = std::gcd(pitch, width * fold);
    if (t.parts > 1) start = std::gcd(start, dense.depth);
    t.aligned = start % packet_ == 0;
    auto& shape = t.interleaved;
    shape.fold = fold;
    shape.threads_per_row = static_cast<int>(PacketsToCover(width * fold, start, packet_));
    for (const int threads : kThreadCounts) {
      int64_t per_step = threads / shape.threads_per_row;
      per_step = per_step >= rows ? rows : per_step - per_step % Period(pitch, packet_);
      if (per_step == shape.rows_per_step || per_step == 0) continue;
      shape.rows_per_step = static_cast<int>(per_step);
      t.threads = RoundUp(shape.threads_per_row * shape.rows_per_step, kWarp);
      t.channel_packets =
          shape.threads_per_row * std::min(shape.rows_per_step, Period(pitch, packet_));
      t.slices = CeilDiv(shape.rows_per_step * fold, kRowsPerSlice);
      TryTiers(t, CeilDiv(rows, per_step));
    }
  }

  // One block would need `all_steps` to cover a tile.
  void TryTiers(Draft t, int64_t all_steps) {
    const int64_t tiles = t.dense.outer * t.teams_per_outer * t.parts;
    const auto cut = [&](Tier tier, int64_t splits) {
      const int64_t steps = CeilDiv(all_steps, splits);
      if (steps > kMaxSteps) return false;
      t.tier = tier;
      t.steps = static_cast<int>(steps);
      t.splits = static_cast<int>(CeilDiv(all_steps, steps));
      return tiles * t.splits <= kMaxCount;
    };
    const int64_t chips = device_.multiprocessors;
    if (t.one_pass) {
      for (const int blocks_each : {1, 2, 4}) {
        if (chips * blocks_each >= tiles && cut(Tier::kSplit, chips * blocks_each / tiles))
          Offer(t, 0);
      }
    } else if (task_.reduces && (task_.applies || task_.writes_shard())) {
      if (t.parts == 1 && cut(Tier::kBlock, 1)) TryResidencies(t);
      for (int splits = 1; splits * t.parts <= device_.max_cluster_blocks && splits <= all_steps;
           splits *= 2) {
        // A launch that only reads has no writes to overlap, and more clusters only slow it.
        if (!task_.applies && tiles * splits > 2 * chips) break;
        if (cut(Tier::kCluster, splits) && t.team() > 1) TryResidencies(t);
      }
      const auto fills_chip = [&](Tier tier, int blocks_each) {
        return chips * blocks_each >= tiles && cut(tier, chips * blocks_each / tiles) &&
               t.team() > 1 && t.team() * t.groups() <= kMaxMergesPerThread * t.threads;
      };
      for (int resident = 1; resident <= 2 && device_.cooperative_launch; ++resident) {
        if (fills_chip(Tier::kGrid, resident)) Offer(t, resident);
      }
      t.collects = true;
      for (const int blocks_each : {1, 2, 4, 8}) {
        if (task_.applies && fills_chip(Tier::kSplit, blocks_each)) Offer(t, 0);
      }
      t.collects = false;
    }
    int last = 0;
    for (const int steps : {4, 8, 32, 128}) {
      if (cut(Tier::kSplit, CeilDiv<int64_t>(all_steps, steps)) && t.steps != last) Offer(t, 0);
      last = t.steps;
    }
  }

  // Keeps everything on the chip if it fits. If not, it trades what is kept against the number of
  // blocks that overlap their reads and writes.
  void TryResidencies(const Draft& t) {
    if (Offer(t, 1) <= 1) Offer(t, 2);
  }

  // Gives each of `wanted` blocks on a multiprocessor as many slots as fit; 0 asks for no more than
  // the pipeline needs. Returns how many blocks really fit.
  int Offer(Draft t, int wanted) {
    const int slot_bytes = t.threads * packet_ * task_.Bytes(task_.reads - OperandSet{kResidual});
    const int least = std::min(t.steps, in_flight_);
    const int budget = wanted == 0 ? device_.shared_bytes_per_block : SharedBudget(device_, wanted);
    const int spare = budget - LayOut(t, least * slot_bytes);
    if (spare < 0) return 0;
    const bool caches = wanted > 0 && task_.applies;
    t.slots = caches ? std::min(t.steps, least + spare / slot_bytes) : least;
    const int shared_bytes = LayOut(t, t.slots * slot_bytes);
    const int resident = ResidentBlocks(
        device_, t.threads, shared_bytes,
        t.frozen ? kFrozenResidentThreads : TileResidentThreads(t.walk, task_.backward, packet_));
    if (resident < std::max(wanted, 1)) return 0;
    LayOutMemory(t);
    Grid grid = MakeGrid(task_, device_, t.blocks(), t.threads, shared_bytes, resident);
    grid.admits_early |= t.tier == Tier::kGrid;
    visit_({t.tier, types_, grid, TileTiling(t)});
    if (caches && wanted == 1 && CacheInRegisters(t)) visit_({t.tier, types_, grid, TileTiling(t)});
    return resident;
  }

  // Puts in registers what shared memory has no room for, and returns whether that can pay.
  bool CacheInRegisters(Draft& t) const {
    if (t.ragged() || !CanCacheInRegisters(types_) || t.threads <= kThreadCounts[0]) {
      return false;
    }
    // The packets move at once, when the ring first wraps, and must have landed by then.
    t.held = std::min(t.steps - t.slots, t.slots - in_flight_ + 1);
    const int most = MostHeldSteps(RegisterCacheOf(t, t.threads), task_.backward);
    t.held = std::min(t.held, most);
    // A narrow block's few warps pay only in one wave, and with every register in use.
    const bool pays = RegisterCacheOf(t, t.threads) != RegisterCache::kNarrowBlock ||
                      (t.blocks() <= device_.multiprocessors && t.steps - t.slots >= most);
    return t.held > 0 && pays;
  }

  // Either end of a block's lines may fall within a sample.
  int SamplesMet(const Draft& t) const {
    if (t.dense.lines_per_sample == 0) return 0;
    int64_t lines = int64_t{t.steps} * t.interleaved.rows_per_step;
    if (t.walk == TileWalk::kRuns) {
      const int64_t packets = int64_t{t.steps} * t.runs.threads_per_channel;
      const int64_t rows = std::min(t.dense.rows, packets / t.runs.packets_per_run + 2);
      lines = (rows - 1) * t.dense.channels() + t.width;
    }
    return static_cast<int>(
        std::min(task_.form.padding.samples, lines / t.dense.lines_per_sample + 2));
  }

  void LayOutMemory(Draft& t) const {
    const int64_t terms = task_.sums_addend() ? t.splits * t.dense.outer * t.dense.channels() : 0;
    const int64_t posts =
        t.tier == Tier::kGrid || t.collects ? task_.form.statistics * t.team() : 0;
    t.memory.exchange_pairs = RoundUp<size_t>(terms * sizeof(float), 16);
    t.memory.exchange_counts = t.memory.exchange_pairs + posts * 2 * sizeof(float);
    t.memory.end = RoundUp<size_t>(t.memory.exchange_counts + posts * sizeof(float), 16);
  }

  // Fills t.shared, and returns the block's bytes.
  int LayOut(Draft& t, int packet_bytes) const {
    const int residual_bytes = std::min(t.steps, kResidualSlots) * t.threads * packet_ *
                               task_.Bytes(task_.reads & OperandSet{kResidual});
    TileShared& shared = t.shared;
    // The spare places in both pitches spread neighbouring threads over the banks.
    shared.table_pitch = RoundUp(t.width + t.width / packet_ + 1, 4);
    shared.scratch_pitch = RoundUp(t.width - 4, 8) + 4;
    // In the end, the packets' memory serves to add up the frozen kernel's float64 pairs, and the
    // terms of a small daddend.
    const int pair_bytes =
        t.frozen ? t.sharers() * t.width * 2 * static_cast<int>(sizeof(double)) : 0;
    const int term_bytes = task_.sums_addend() ? t.sharers() * shared.scratch_pitch * 4 : 0;
    SharedLayout layout(std::max({packet_bytes + residual_bytes, pair_bytes, term_bytes}));
    shared.table =
        layout.Take((kTableColumns + (t.dense.small_addend ? 1 : 0)) * shared.table_pitch * 4);
    shared.addend = layout.Take(t.dense.small_addend ? t.channel_packets * 16 : 0);
    t.samples = SamplesMet(t);
    shared.positions = layout.Take(t.samples * 4);
    shared.exact_table = layout.Take(t.frozen ? t.width * 4 * static_cast<int>(sizeof(double)) : 0);
    if (!task_.reduces || t.frozen) return layout.bytes();
    const int rows = t.interleaved.rows_per_step * t.interleaved.fold;
    shared.scratch_plane = shared.scratch_pitch * rows;
    shared.scratch = layout.Take(2 * shared.scratch_plane * 4);
    shared.counts = layout.Take(t.extended ? rows * 4 : 0);
    shared.partials = layout.Take(t.width * t.slices * kPartialBytes);
    shared.inbox =
        layout.Take(t.tier == Tier::kCluster ? t.groups() * t.team() * kPartialBytes : 0);
    shared.arrivals = layout.Take(8);
    shared.totals = layout.Take(t.groups() * kPartialBytes);
    return layout.bytes();
  }

  const Task& task_;
  const cuda::DeviceInfo& device_;
  const TilingVisitor visit_;
  const Types types_;
  const int packet_;
  const int in_flight_;
  const bool extended_;
};

}  // namespace

void ForEachTileTiling(const Task& task, const cuda::DeviceInfo& device, TilingVisitor visit) {
  TileEnumerator(task, device, visit).Run();
}

}  // namespace normd::internal
