#ifndef KERNELS_CUDA_PLAN_COST_TERMS_H_
#define KERNELS_CUDA_PLAN_COST_TERMS_H_

#include <iterator>

namespace normd::internal {

// What a tiling pays for. The same struct holds the weights that multiply the terms.
struct CostTerms {
  // Moving each tensor once at the device's bandwidth. Its weight is 1.
  double memory;
  // Reading again what stayed neither on the chip nor in L2.
  double reread;
  // Multiprocessors that have less work than the busiest one.
  double imbalance;
  // A thread that waits for each step before it asks for the next.
  double single_stage;
  // More bytes in flight than memory can serve in order.
  double queueing;
  // Too few blocks on a multiprocessor to overlap reads with writes.
  double few_blocks_together;
  // Blocks that drift apart over many steps, and then share no DRAM pages.
  double drift;
  // The start of each stretch of memory.
  double short_segments;
  // Stretches shorter than 64 bytes.
  double half_lines;
  // 32-byte sectors that two blocks or two channels share.
  double split_sectors;
  // The instructions of the loops that memory does not hide.
  double unhidden_issue;
  // One thread's instructions, end to end.
  double serial_steps;
  // The instructions around the loops, for all blocks.
  double block_setup;
  // The same for one block in each wave.
  double serial_setup;
  // Merges during which a lone block leaves memory idle.
  double idle_while_merging;
  // The exchange of each wave of clusters.
  double cluster_exchange;
  // Launching clusters at all.
  double cluster_launch;
  // The cooperative launch and its barrier.
  double grid_barrier;
  // Reading the team's partials from global memory.
  double team_partials;
  // Moving the blocks' shares of dscale and dbias.
  double parameter_sums;
  // Reading x and dy again for those instead.
  double column_sum;
  // A grid that cannot let the next kernel start early.
  double late_successor;
  // The general step that merges partials between two launches. It slows with their number.
  double combine_launch;
  // Each other launch after the first.
  double extra_launches;
  // The first launch. It puts the kernels' times on one scale.
  double launch;
};

struct NamedTerm {
  const char* name;
  double CostTerms::* value;
};

#define NORMD_TERM(name) \
  NamedTerm { #name, &CostTerms::name }
inline constexpr NamedTerm kCostTerms[] = {
    NORMD_TERM(memory),
    NORMD_TERM(reread),
    NORMD_TERM(imbalance),
    NORMD_TERM(single_stage),
    NORMD_TERM(queueing),
    NORMD_TERM(few_blocks_together),
    NORMD_TERM(drift),
    NORMD_TERM(short_segments),
    NORMD_TERM(half_lines),
    NORMD_TERM(split_sectors),
    NORMD_TERM(unhidden_issue),
    NORMD_TERM(serial_steps),
    NORMD_TERM(block_setup),
    NORMD_TERM(serial_setup),
    NORMD_TERM(idle_while_merging),
    NORMD_TERM(cluster_exchange),
    NORMD_TERM(cluster_launch),
    NORMD_TERM(grid_barrier),
    NORMD_TERM(team_partials),
    NORMD_TERM(parameter_sums),
    NORMD_TERM(column_sum),
    NORMD_TERM(late_successor),
    NORMD_TERM(combine_launch),
    NORMD_TERM(extra_launches),
    NORMD_TERM(launch),
};
#undef NORMD_TERM
static_assert(std::size(kCostTerms) * sizeof(double) == sizeof(CostTerms), "a term is not listed");

}  // namespace normd::internal

#endif  // KERNELS_CUDA_PLAN_COST_TERMS_H_
