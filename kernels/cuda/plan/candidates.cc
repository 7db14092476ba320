#include "kernels/cuda/plan/candidates.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>
#include <utility>

#include "kernels/general/formulas.h"

namespace normd::internal {
namespace {

using cuda::Tier;

constexpr int kThreadCounts[] = {128, 256, kMaxThreads};
constexpr int64_t kMaxIndex = std::numeric_limits<int32_t>::max() / 2;
constexpr int kMaxWidth = 1024;

// A float32 sum of n like terms drifts by up to n / 3 * 2^-24, which must stay
// below the error bound's 1e-5.
constexpr int kMaxSteps = 320;

// A thread merges partials about the first one's mean. If that is an outlier,
// rounding errors grow by this factor.
constexpr int kMaxMergesPerThread = 18;

// Past this the loops outweigh what the slab kernel saves around them.
constexpr int kMaxSlabSteps = 7;

// What CUDA keeps of each block's shared memory, and its unit of allocation.
constexpr int kReservedShared = 1024;
constexpr int kSharedUnit = 256;

class Enumerator {
 public:
  Enumerator(const Task& task, const cuda::DeviceInfo& device,
             absl::FunctionRef<void(const Tiling&)> visit)
      : task_(task),
        device_(device),
        visit_(visit),
        packet_(task.packet()),
        depth_(task.backward ? kBackwardDepth : kForwardDepth) {}

  void Run() {
    Dense dense = task_.dense;
    if (dense.length == 1) {
      if (!TryRows(dense)) TryInterleaved(dense);
      return;
    }
    TryRuns(dense);
    // Short runs side by side are also the columns of a wide row.
    if (dense.depth == 1 && dense.rows > 1 && dense.length <= kMaxWidth &&
        dense.outer * dense.groups * dense.length <= kMaxIndex) {
      std::swap(dense.depth, dense.length);
      TryInterleaved(dense);
    }
  }

 private:
  Tiling Start(const Dense& dense, Walk walk, int64_t width) const {
    Tiling t{.dense = dense, .walk = walk, .width = static_cast<int>(width), .fold = 1};
    t.parts = static_cast<int>(CeilDiv(dense.depth, width));
    t.units = static_cast<int>(t.parts > 1 ? dense.groups : CeilDiv(dense.channels(), width));
    t.elements_per_thread = packet_;
    t.streams = task_.streams();
    return t;
  }

  // Packets are aligned to the tensor, so a span that starts at a multiple of
  // `start` may need one more to cover it.
  int64_t PacketsToCover(int64_t span, int64_t start) const {
    return CeilDiv<int64_t>(span + packet_ - std::gcd<int64_t>(start, packet_), packet_);
  }

  void TryRuns(const Dense& dense) {
    const int64_t per_run = PacketsToCover(dense.length, dense.length);
    const int64_t packets = dense.rows * per_run;
    if (packets > kMaxIndex) return;
    const auto try_width = [&](int64_t width) {
      Tiling t = Start(dense, Walk::kRuns, width);
      t.packets_per_run = static_cast<int>(per_run);
      t.aligned = dense.length % packet_ == 0;
      for (const int threads : kThreadCounts) {
        int64_t lanes = std::min(threads / width, packets);
        // Keep a channel's threads on whole cache lines, or at least sectors.
        if (lanes < packets && lanes > 1) lanes -= lanes % (lanes >= 24 ? 8 : 2);
        if (lanes == t.lanes || lanes == 0) continue;
        t.lanes = static_cast<int>(lanes);
        t.threads = RoundUp(t.lanes * t.width, kWarp);
        t.slices = t.lanes % kWarp == 0 ? t.lanes / kWarp : t.lanes;
        if (lanes >= 4 || lanes * 8 >= packets) TryTiers(t, packets, lanes);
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
    if (dense.rows > kMaxIndex) return;
    TrySlab(dense);
    const int64_t channels = dense.channels();
    // The narrowest tile of whole groups that keeps packets aligned.
    int64_t unit = std::lcm<int64_t>(dense.depth, packet_);
    if (unit > kMaxWidth || (channels % packet_ != 0 && dense.depth > 1)) unit = dense.depth;
    for (int64_t most = unit; most <= kMaxWidth && most < channels; most *= 2) {
      // Below a 32-byte sector, part of every read is wasted.
      if (most * task_.element_bytes() < 32) continue;
      TryColumns(dense, RoundUp(CeilDiv(channels, CeilDiv(channels, most)), unit), 1);
    }
    if (channels <= kMaxWidth) {
      TryColumns(dense, channels, 1);
      if (const int fold = ChooseFold(dense); fold > 1) TryColumns(dense, channels, fold);
    }
    for (int64_t most = 64; most <= kMaxWidth && most < dense.depth; most *= 2) {
      TryColumns(dense, RoundUp<int64_t>(CeilDiv(dense.depth, CeilDiv(dense.depth, most)), packet_),
                 1);
    }
  }

  void TrySlab(const Dense& dense) {
    const Form& form = task_.form;
    if (task_.backward || !task_.reduces || !task_.applies || task_.streams() > 1 ||
        form.has(kRunningMean) || task_.has_int8() || dense.depth % packet_ != 0 ||
        dense.depth > kMaxWidth || form.statistics > kMaxIndex) {
      return;
    }
    // A full chip is bound by memory, and then neighbours must not share sectors.
    const bool full = form.statistics > device_.multiprocessors;
    if (full && dense.depth * task_.element_bytes() % 32 != 0) return;
    Tiling t = Start(dense, Walk::kInterleaved, dense.depth);
    t.tier = Tier::kBlock;
    t.slab = t.aligned = true;
    t.lanes = t.width / packet_;
    for (const int threads : kThreadCounts) {
      const int most_steps = full || threads == kMaxThreads ? kMaxSlabSteps : 2;
      if (dense.rows > threads / t.lanes * most_steps) continue;
      t.slots = t.steps = static_cast<int>(CeilDiv<int64_t>(dense.rows, threads / t.lanes));
      t.rows_per_step = static_cast<int>(CeilDiv<int64_t>(dense.rows, t.steps));
      t.threads = RoundUp(t.lanes * t.rows_per_step, kWarp);
      t.splits = full ? 1 : std::min<int>(t.steps, device_.multiprocessors / form.statistics);
      t.shared.table = t.threads * t.steps * 16;
      t.shared.partials = t.shared.table + 2 * t.width * 4;
      t.shared.bytes = t.shared.partials + kMaxThreads / kWarp * 16;
      t.resident = Resident(t);
      if (t.shared.bytes <= device_.shared_bytes_per_block && t.resident > 0) Visit(t);
      return;
    }
  }

  int ChooseFold(const Dense& dense) const {
    const int64_t channels = dense.channels();
    const auto fits = [&](int64_t fold, int threads) {
      const int64_t pitch = channels * fold;
      return dense.rows % fold == 0 && PacketsToCover(pitch, pitch) * Period(pitch) <= threads;
    };
    if (fits(Period(channels), kMaxThreads)) return Period(channels);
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

  void TryColumns(const Dense& dense, int64_t width, int fold) {
    Tiling t = Start(dense, Walk::kInterleaved, width);
    const int64_t pitch = dense.channels() * fold;
    const int64_t rows = dense.rows / fold;
    int64_t start = std::gcd(pitch, width * fold);
    if (t.parts > 1) start = std::gcd(start, dense.depth);
    t.fold = fold;
    t.aligned = start % packet_ == 0;
    t.lanes = static_cast<int>(PacketsToCover(width * fold, start));
    for (const int threads : kThreadCounts) {
      int64_t per_step = threads / t.lanes;
      per_step = per_step >= rows ? rows : per_step - per_step % Period(pitch);
      if (per_step == t.rows_per_step || per_step == 0) continue;
      t.rows_per_step = static_cast<int>(per_step);
      t.threads = RoundUp(t.lanes * t.rows_per_step, kWarp);
      t.slices = CeilDiv(t.rows_per_step * fold, kRowsPerSlice);
      TryTiers(t, rows, per_step);
    }
  }

  // Rows this far apart start at the same place in a packet, so a thread that
  // steps by a multiple of it always sees the same channels.
  int Period(int64_t pitch) const {
    return static_cast<int>(packet_ / std::gcd<int64_t>(pitch, packet_));
  }

  // `total` rows or packets, of which a block takes `per_step` at a time.
  void TryTiers(Tiling t, int64_t total, int64_t per_step) {
    const int64_t all_steps = CeilDiv(total, per_step);
    const int64_t tiles = t.dense.outer * t.units * t.parts;
    const auto cut = [&](Tier tier, int64_t splits) {
      const int64_t steps = CeilDiv(all_steps, splits);
      if (steps > kMaxSteps) return false;
      t.tier = tier;
      t.steps = static_cast<int>(steps);
      t.span = static_cast<int>(steps * per_step);
      t.splits = static_cast<int>(CeilDiv(all_steps, steps));
      return tiles * t.splits <= kMaxIndex;
    };
    if (task_.reduces && task_.applies) {
      if (t.parts == 1 && cut(Tier::kBlock, 1)) TryResidencies(t);
      for (int splits = 1; splits * t.parts <= device_.max_cluster_blocks && splits <= all_steps;
           splits *= 2) {
        if (cut(Tier::kCluster, splits) && t.team() > 1) TryResidencies(t);
      }
      for (int resident = 1; resident <= 2 && device_.cooperative_launch; ++resident) {
        const int64_t splits = int64_t{device_.multiprocessors} * resident / tiles;
        if (splits > 0 && cut(Tier::kGrid, splits) && t.team() > 1 &&
            t.team() * t.groups() <= kMaxMergesPerThread * t.threads) {
          Offer(t, resident);
        }
      }
    }
    int last = 0;
    for (const int steps : {4, 8, 32, 128}) {
      if (cut(Tier::kSplit, CeilDiv<int64_t>(all_steps, steps)) && t.steps != last) Offer(t, 0);
      last = t.steps;
    }
  }

  // Keeps everything on chip if it fits; if not, trades what is kept against
  // the number of blocks that overlap their reads and writes.
  void TryResidencies(const Tiling& t) {
    if (Offer(t, 1) > 1) return;
    Offer(t, 2);
  }

  // Gives each of `resident` blocks on a multiprocessor as many slots as fit;
  // 0 asks for no more than the pipeline needs. Returns how many really fit.
  int Offer(Tiling t, int resident) {
    const int slot_bytes = t.threads * packet_ * task_.element_bytes() * t.streams;
    const int least = std::min(t.steps, depth_);
    const int budget = resident == 0 ? device_.shared_bytes_per_block : SharedBudget(resident);
    const int room = (budget - LayOut(t, 0).bytes) / slot_bytes;
    if (room < least) return 0;
    t.slots = resident == 0 ? least : std::min(t.steps, room);
    t.shared = LayOut(t, t.slots * slot_bytes);
    t.resident = Resident(t);
    if (t.resident < std::max(resident, 1)) return 0;
    Visit(t);
    if (resident == 1) OfferHolding(t);
    return t.resident;
  }

  // Puts in registers what shared memory has no room for. Only plain kernels
  // of the float types can, and with no residual.
  void OfferHolding(Tiling t) const {
    if (t.ragged() || t.streams > (task_.backward ? 2 : 1) || task_.has_int8() ||
        t.threads <= kThreadCounts[0]) {
      return;
    }
    // They move at once, when the ring first wraps, and must have landed by then.
    t.held = std::min(t.steps - t.slots, t.slots - depth_ + 1);
    const int most = MostHeldSteps(t.hold(), task_.backward);
    t.held = std::min(t.held, most);
    // A narrow block's few warps pay only in one wave, and with every register in use.
    const bool pays = t.hold() != Hold::kNarrowBlock ||
                      (t.blocks() <= device_.multiprocessors && t.steps - t.slots >= most);
    if (t.held > 0 && pays) Visit(t);
  }

  void Visit(Tiling t) const {
    // Blocks that start early pile up wherever there is room, which unbalances
    // a grid that neither fills the chip nor has a multiprocessor for each.
    const int wave = device_.multiprocessors * t.resident;
    t.admits_early = t.rereads || t.blocks() <= device_.multiprocessors || t.tier == Tier::kGrid ||
                     t.blocks() * 16 >= int64_t{wave} * 15;
    // Many waves of rows end so gradually that what was asked for is gone again.
    const bool gradual = t.walk == Walk::kRows && t.blocks() > wave;
    t.early_blocks = device_.dependent_launch && task_.reduces && !gradual ? wave : 0;
    visit_(t);
  }

  int SharedBudget(int resident) const {
    const int share = device_.shared_bytes_per_multiprocessor / resident - kReservedShared;
    return std::min(device_.shared_bytes_per_block, share - share % kSharedUnit);
  }

  int Resident(const Tiling& t) const {
    const int threads = std::min(device_.threads_per_multiprocessor,
                                 ResidentThreads(t.walk, task_.backward, t.elements_per_thread));
    // Registers come in four banks, and a block's warps are spread over them.
    return std::min({threads / RoundUp(t.threads, t.threads > 2 * kWarp ? 4 * kWarp : kWarp), 16,
                     device_.shared_bytes_per_multiprocessor /
                         (RoundUp(t.shared.bytes, kSharedUnit) + kReservedShared)});
  }

  SharedLayout LayOut(const Tiling& t, int packet_bytes) const {
    constexpr int kPartialBytes = 4 * sizeof(float);
    SharedLayout layout{.bytes = packet_bytes};
    const auto take = [&](int bytes) {
      return std::exchange(layout.bytes, layout.bytes + RoundUp(bytes, 16));
    };
    // The spare places in both pitches spread neighbouring threads over the banks.
    layout.table_pitch = RoundUp(t.width + t.width / packet_ + 1, 4);
    layout.table = take(kTableColumns * layout.table_pitch * 4);
    if (!task_.reduces) return layout;
    layout.scratch_pitch = RoundUp(t.width - 4, 8) + 4;
    layout.scratch_plane = layout.scratch_pitch * t.rows_per_step * t.fold;
    layout.scratch = take(2 * layout.scratch_plane * 4);
    layout.partials = take(t.width * t.slices * kPartialBytes);
    layout.inbox = take(t.tier == Tier::kCluster ? t.groups() * t.team() * kPartialBytes : 0);
    layout.arrivals = take(8);
    layout.totals = take(t.groups() * kPartialBytes);
    return layout;
  }

  // Returns whether the walk suits the problem.
  bool TryRows(Dense dense) {
    if (dense.rows > 1 || dense.depth_axis < 0 || task_.has_int8()) return false;
    dense.rows = StatisticsPerParameterSet(task_.form, dense);
    dense.outer = dense.groups / dense.rows;
    dense.groups = 1;
    // A block loads its parameters once, and needs rows to spread that over.
    if (dense.rows < 4 && dense.outer > 1) return false;
    const int64_t packets = PacketsToCover(dense.depth, dense.depth);
    bool found = false;
    for (const int elements : {16, 32}) {
      const int64_t lanes = CeilDiv<int64_t>(packets, elements / packet_);
      if (lanes > kMaxThreads) continue;
      // With sums for each column, the larger size spills registers.
      const bool spills = found && task_.backward;
      Tiling t = Start(dense, Walk::kRows, dense.depth);
      t.tier = Tier::kBlock;
      t.aligned = dense.depth % packet_ == 0;
      t.elements_per_thread = elements;
      t.packets_per_run = static_cast<int>(packets);
      t.lanes = static_cast<int>(lanes < kWarp ? std::bit_ceil<uint64_t>(lanes)
                                               : RoundUp<int64_t>(lanes, kWarp));
      for (const int threads : kThreadCounts) {
        if (threads < t.lanes || threads / t.lanes == t.rows_per_step) continue;
        t.rows_per_step = threads / t.lanes;
        t.threads = t.rows_per_step * t.lanes;
        for (t.slots = 1; t.slots <= (task_.backward ? 3 : kMaxRowStages); ++t.slots)
          found |= OfferRows(t, spills);
      }
    }
    return found;
  }

  bool CanReread(const Dense& dense) const {
    const Form& form = task_.form;
    const auto per_column = [&](Operand out) {
      return !form.has(out) || form.axes[dense.depth_axis].stride[out] != 0;
    };
    return task_.backward && form.has_parameter_gradients() && per_column(kDscale) &&
           per_column(kDbias) && form.settings.activation == Activation::kNone &&
           dense.outer == 1 && dense.rows <= kMaxRereadRows;
  }

  bool OfferRows(Tiling t, bool only_rereading) {
    const int stage =
        t.threads * static_cast<int>(CeilDiv(t.packets_per_run, t.lanes)) * 16 * t.streams;
    // Backward, the packets' memory is reused to add up the parameter sums.
    t.shared.scratch =
        RoundUp(std::max(stage * t.slots, task_.backward ? t.rows_per_step * t.width * 8 : 0), 16);
    t.shared.bytes = t.shared.scratch + 2 * (kMaxThreads / kWarp) * 16;
    t.resident = Resident(t);
    if (t.shared.bytes > device_.shared_bytes_per_block || t.resident == 0) return false;
    const int64_t all_steps = CeilDiv<int64_t>(t.dense.rows, t.rows_per_step);
    const int64_t period = Period(t.dense.depth) / std::gcd(Period(t.dense.depth), t.rows_per_step);
    for (const int waves : {1, 3, 8, 20}) {
      int64_t splits = int64_t{device_.multiprocessors} * t.resident * waves / t.dense.outer;
      splits = std::max(splits - splits % period,
                        RoundUp(CeilDiv<int64_t>(all_steps, kMaxSteps), period));
      splits = std::min(splits, all_steps);
      if (splits == t.splits) break;
      t.splits = static_cast<int>(splits);
      t.steps = static_cast<int>(CeilDiv(all_steps, splits));
      for (const bool rereads : {false, true}) {
        t.rereads = rereads;
        if (rereads ? CanReread(t.dense) : !only_rereading) Visit(t);
      }
    }
    return true;
  }

  const Task& task_;
  const cuda::DeviceInfo& device_;
  absl::FunctionRef<void(const Tiling&)> visit_;
  const int packet_;
  const int depth_;
};

}  // namespace

void ForEachTiling(const Task& task, const cuda::DeviceInfo& device,
                   absl::FunctionRef<void(const Tiling&)> visit) {
  Enumerator(task, device, visit).Run();
}

}  // namespace normd::internal
