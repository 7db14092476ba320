// Written by bench/kernels/fit_cost.py from bench/kernels/h200_sweep.csv.xz.

#ifndef KERNELS_CUDA_PLAN_COST_WEIGHTS_H_
#define KERNELS_CUDA_PLAN_COST_WEIGHTS_H_

#include "kernels/cuda/plan/cost_terms.h"

namespace normd::internal {

// clang-format off
inline constexpr CostTerms kColumnsBackward = {
    .memory = 1, .imbalance = 0.519, .single_stage = 0.187, .queueing = 0.0163,
    .few_blocks_together = 0.516, .drift = 0.0439, .short_segments = 0.871, .half_lines = 0.0449,
    .split_sectors = 1.68, .unhidden_issue = 0.338, .serial_steps = 1.23, .block_setup = 0.425,
    .serial_setup = 0.277, .idle_while_merging = 0.37, .parameter_sums = 1.2,
    .late_successor = 0.451, .extra_launches = 2.02, .launch = 1.31,
};

inline constexpr CostTerms kColumnsForward = {
    .memory = 1, .imbalance = 0.15, .single_stage = 0.234, .queueing = 0.0218,
    .few_blocks_together = 0.24, .drift = 0.223, .short_segments = 0.158, .half_lines = 0.308,
    .split_sectors = 1.18, .unhidden_issue = 0.867, .serial_steps = 0.787, .block_setup = 0.0851,
    .serial_setup = 0.238, .idle_while_merging = 0.545, .late_successor = 0.195, .launch = 1.8,
};

inline constexpr CostTerms kDirect = {
    .memory = 1, .imbalance = 0.402, .queueing = 0.0861, .few_blocks_together = 0.34,
    .short_segments = 0.0556, .half_lines = 0.0667, .split_sectors = 0.704, .unhidden_issue = 0.703,
    .serial_steps = 0.748, .block_setup = 0.00948, .serial_setup = 0.0765,
    .idle_while_merging = 0.0395, .launch = 1.62,
};

inline constexpr CostTerms kDirectAcross = {
    .memory = 1, .imbalance = 0.163, .queueing = 0.0655, .few_blocks_together = 0.0783,
    .short_segments = 0.18, .half_lines = 0.217, .unhidden_issue = 0.463, .serial_steps = 1.05,
    .block_setup = 0.107, .serial_setup = 0.133, .idle_while_merging = 0.369,
    .late_successor = 0.111, .launch = 1.61,
};

inline constexpr CostTerms kFrozenBackward = {
    .memory = 1, .imbalance = 0.141, .few_blocks_together = 0.103, .drift = 0.152,
    .short_segments = 3.28, .split_sectors = 1.21, .unhidden_issue = 5.82, .serial_steps = 0.453,
    .block_setup = 0.123, .serial_setup = 0.214, .idle_while_merging = 0.196,
    .parameter_sums = 3.72, .late_successor = 0.513, .extra_launches = 2.11, .launch = 1.35,
};

inline constexpr CostTerms kInterleavedBackward = {
    .memory = 1, .reread = 0.731, .imbalance = 0.0992, .queueing = 0.0924, .short_segments = 0.485,
    .half_lines = 0.204, .split_sectors = 2.7, .unhidden_issue = 0.701, .serial_steps = 1.03,
    .block_setup = 0.458, .serial_setup = 0.384, .idle_while_merging = 0.84,
    .cluster_exchange = 0.963, .cluster_launch = 0.536, .grid_barrier = 2.1, .team_partials = 0.43,
    .parameter_sums = 5.89, .late_successor = 0.77, .combine_launch = 5.39, .extra_launches = 1.88,
    .launch = 1.12,
};

inline constexpr CostTerms kInterleavedForward = {
    .memory = 1, .reread = 0.803, .imbalance = 0.414, .queueing = 0.138, .short_segments = 0.413,
    .half_lines = 0.222, .split_sectors = 3.35, .unhidden_issue = 0.485, .serial_steps = 0.851,
    .block_setup = 0.368, .serial_setup = 0.707, .idle_while_merging = 0.232,
    .cluster_exchange = 1.12, .cluster_launch = 0.72, .grid_barrier = 3.43, .team_partials = 0.301,
    .combine_launch = 7.12, .extra_launches = 2.84, .launch = 1.97,
};

inline constexpr CostTerms kInterleavedInference = {
    .memory = 1, .imbalance = 0.0358, .few_blocks_together = 0.127, .drift = 0.328,
    .short_segments = 0.0503, .half_lines = 0.13, .split_sectors = 2.51, .unhidden_issue = 0.888,
    .serial_steps = 0.799, .block_setup = 0.106, .serial_setup = 0.154, .late_successor = 0.086,
    .launch = 2.16,
};

inline constexpr CostTerms kRowsBackward = {
    .memory = 1, .imbalance = 0.0861, .single_stage = 0.232, .queueing = 0.106,
    .few_blocks_together = 0.0426, .short_segments = 0.653, .unhidden_issue = 0.177,
    .serial_steps = 1.03, .block_setup = 0.23, .serial_setup = 1.25, .idle_while_merging = 0.131,
    .cluster_exchange = 0.981, .cluster_launch = 0.162, .parameter_sums = 0.782,
    .column_sum = 0.623, .late_successor = 0.539, .extra_launches = 2.1, .launch = 0.911,
};

inline constexpr CostTerms kRowsForward = {
    .memory = 1, .imbalance = 0.116, .single_stage = 0.17, .queueing = 0.0428,
    .few_blocks_together = 0.0282, .short_segments = 0.102, .half_lines = 0.508,
    .unhidden_issue = 0.434, .serial_steps = 1.03, .block_setup = 0.0615, .serial_setup = 1.51,
    .idle_while_merging = 0.0854, .cluster_exchange = 0.779, .late_successor = 0.0863,
    .launch = 1.15,
};

inline constexpr CostTerms kRunsBackward = {
    .memory = 1, .reread = 0.739, .imbalance = 0.184, .queueing = 0.0338,
    .few_blocks_together = 0.0493, .short_segments = 0.4, .half_lines = 0.175,
    .unhidden_issue = 0.315, .serial_steps = 1.47, .block_setup = 0.441, .serial_setup = 0.0793,
    .cluster_exchange = 1.5, .cluster_launch = 0.296, .grid_barrier = 3.53, .team_partials = 0.177,
    .parameter_sums = 28.6, .late_successor = 0.498, .combine_launch = 4.72, .extra_launches = 1.85,
    .launch = 1.65,
};

inline constexpr CostTerms kRunsForward = {
    .memory = 1, .reread = 1.37, .imbalance = 0.0923, .few_blocks_together = 0.0166,
    .short_segments = 0.879, .half_lines = 0.38, .unhidden_issue = 0.894, .serial_steps = 1.21,
    .block_setup = 0.29, .serial_setup = 0.146, .idle_while_merging = 0.481,
    .cluster_exchange = 0.814, .cluster_launch = 0.715, .grid_barrier = 3.38,
    .team_partials = 0.175, .combine_launch = 7.12, .extra_launches = 3.38, .launch = 2.36,
};

inline constexpr CostTerms kRunsInference = {
    .memory = 1, .imbalance = 0.151, .few_blocks_together = 0.0613, .drift = 0.355,
    .short_segments = 0.228, .unhidden_issue = 1.14, .serial_steps = 1.15, .block_setup = 0.14,
    .serial_setup = 0.106, .launch = 1.94,
};
// clang-format on

}  // namespace normd::internal

#endif  // KERNELS_CUDA_PLAN_COST_WEIGHTS_H_
