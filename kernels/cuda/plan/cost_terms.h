#ifndef KERNELS_CUDA_PLAN_COST_TERMS_H_
#define KERNELS_CUDA_PLAN_COST_TERMS_H_

#include <iterator>

namespace normd::internal {

// What a tiling pays for. The same struct holds the weights that multiply the terms.
struct CostTerms {
  // The time to move each tensor once at the device's bandwidth.
  double memory;
  // Reading again what stayed neither on the chip nor in L2.
  double reread_from_dram;
  // Multiprocessors that get no block at all.
  double idle_multiprocessors;
  // Multiprocessors that get one block more than the others.
  double uneven_multiprocessors;
  // The places that the last wave of blocks leaves empty.
  double last_wave;
  // Fewer bytes in flight than memory's latency calls for.
  double too_little_in_flight;
  // Too few warps to hide the latency of instructions.
  double too_few_warps;
  // A thread that waits for each step before it asks for the next.
  double single_stage;
  // More bytes in flight than memory can serve in order.
  double too_much_in_flight;
  // Too few blocks on a multiprocessor to overlap reads with writes.
  double few_blocks_together;
  // The time for which the last blocks run alone.
  double long_tail;
  // Blocks that drift apart over many steps.
  double many_steps;
  // Blocks whose many warps wait for each other.
  double wide_blocks;
  // A pipeline of fewer than three steps.
  double few_slots;
  // Blocks of up to a dozen steps, against blocks of one or two.
  double long_blocks;
  // The start of each stretch of memory.
  double short_segments;
  // Stretches shorter than 64 bytes.
  double half_lines;
  // 32-byte sectors that two blocks or two channels share.
  double split_sectors;
  // The instructions of the loops.
  double issue;
  // The part of those that memory does not hide.
  double unhidden_issue;
  // One thread's instructions, end to end.
  double serial_steps;
  // The instructions around the loops, for all blocks.
  double block_setup;
  // The same for one block in each wave.
  double serial_setup;
  // Packets that straddle an edge.
  double edges;
  // A grid that cannot let the next kernel start early.
  double late_successor;
  // Merges during which a lone block leaves memory idle.
  double idle_while_merging;
  // The partials that one thread merges.
  double merge_length;
  // The exchange of each wave of clusters.
  double cluster_waves;
  // Launching clusters at all.
  double cluster_launch;
  // Large clusters, which wait for their slowest block.
  double cluster_size;
  // The cooperative launch and its barrier.
  double grid_barrier;
  // Reading the team's partials after the barrier.
  double grid_merge;
  // The launches that the split tier adds.
  double combine_launch;
  // The partials that those merge.
  double combine_partials;
  // Writing and reading the blocks' shares of dscale and dbias.
  double parameter_sums;
  // Reading x and dy again for dscale and dbias.
  double column_sum;
  // Any but a narrow holding block, which streams better than its few warps suggest.
  double not_narrow;
  // The end of one launch and the start of the next, in place of a barrier.
  double second_launch;
  // Threads that hold fewer packets of a row than the others.
  double idle_lanes;
  // Reading the parameters again for every row.
  double parameter_loads;
  // The times that a thread waits for memory, one after another.
  double round_trips;
  // The many small blocks that read wide rows again.
  double column_sum_waves;
  // The launch that adds up dscale and dbias.
  double parameter_sum_launch;
  // Any launch at all. It puts the kernels' times on one scale.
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
    NORMD_TERM(reread_from_dram),
    NORMD_TERM(idle_multiprocessors),
    NORMD_TERM(uneven_multiprocessors),
    NORMD_TERM(last_wave),
    NORMD_TERM(too_little_in_flight),
    NORMD_TERM(too_few_warps),
    NORMD_TERM(single_stage),
    NORMD_TERM(too_much_in_flight),
    NORMD_TERM(few_blocks_together),
    NORMD_TERM(long_tail),
    NORMD_TERM(many_steps),
    NORMD_TERM(wide_blocks),
    NORMD_TERM(few_slots),
    NORMD_TERM(long_blocks),
    NORMD_TERM(short_segments),
    NORMD_TERM(half_lines),
    NORMD_TERM(split_sectors),
    NORMD_TERM(issue),
    NORMD_TERM(unhidden_issue),
    NORMD_TERM(serial_steps),
    NORMD_TERM(block_setup),
    NORMD_TERM(serial_setup),
    NORMD_TERM(edges),
    NORMD_TERM(late_successor),
    NORMD_TERM(idle_while_merging),
    NORMD_TERM(merge_length),
    NORMD_TERM(cluster_waves),
    NORMD_TERM(cluster_launch),
    NORMD_TERM(cluster_size),
    NORMD_TERM(grid_barrier),
    NORMD_TERM(grid_merge),
    NORMD_TERM(combine_launch),
    NORMD_TERM(combine_partials),
    NORMD_TERM(parameter_sums),
    NORMD_TERM(column_sum),
    NORMD_TERM(not_narrow),
    NORMD_TERM(second_launch),
    NORMD_TERM(idle_lanes),
    NORMD_TERM(parameter_loads),
    NORMD_TERM(round_trips),
    NORMD_TERM(column_sum_waves),
    NORMD_TERM(parameter_sum_launch),
    NORMD_TERM(launch),
};
#undef NORMD_TERM
static_assert(std::size(kCostTerms) * sizeof(double) == sizeof(CostTerms), "a term is not listed");

}  // namespace normd::internal

#endif  // KERNELS_CUDA_PLAN_COST_TERMS_H_
