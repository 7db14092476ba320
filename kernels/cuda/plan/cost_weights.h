// Written by bench/kernels/fit_cost.py from bench/kernels/h200_sweep.csv.xz.

#ifndef KERNELS_CUDA_PLAN_COST_WEIGHTS_H_
#define KERNELS_CUDA_PLAN_COST_WEIGHTS_H_

#include "kernels/cuda/plan/cost_terms.h"

namespace normd::internal {

// clang-format off
inline constexpr CostTerms kColumnsBackward = {
    .memory = 1, .imbalance = 0.484, .single_stage = 0.203, .queueing = 0.0128,
    .few_blocks_together = 0.508, .drift = 0.0181, .short_segments = 0.744, .half_lines = 0.173,
    .split_sectors = 1.61, .unhidden_issue = 0.365, .serial_steps = 1.27, .block_setup = 0.256,
    .serial_setup = 0.408, .idle_while_merging = 0.27, .parameter_sums = 1.89,
    .late_successor = 0.333, .extra_launches = 2.15, .launch = 1.3,
};

inline constexpr CostTerms kColumnsForward = {
    .memory = 1, .imbalance = 0.139, .single_stage = 0.253, .queueing = 0.0143,
    .few_blocks_together = 0.327, .drift = 0.0228, .short_segments = 0.109, .half_lines = 0.435,
    .split_sectors = 1.53, .unhidden_issue = 0.805, .serial_steps = 1.06, .block_setup = 0.0948,
    .serial_setup = 0.144, .idle_while_merging = 0.416, .late_successor = 0.148, .launch = 1.67,
};

inline constexpr CostTerms kDirect = {
    .memory = 1, .imbalance = 0.437, .queueing = 0.0757, .few_blocks_together = 0.235,
    .short_segments = 0.0535, .half_lines = 0.0852, .split_sectors = 0.749, .unhidden_issue = 0.662,
    .serial_steps = 0.728, .block_setup = 0.0111, .serial_setup = 0.086,
    .idle_while_merging = 0.215, .late_successor = 0.0132, .launch = 1.51,
};

inline constexpr CostTerms kDirectAcross = {
    .memory = 1, .imbalance = 0.972, .queueing = 0.058, .few_blocks_together = 0.0526,
    .short_segments = 0.485, .half_lines = 0.646, .unhidden_issue = 0.224, .serial_steps = 1.66,
    .block_setup = 0.108, .serial_setup = 0.168, .idle_while_merging = 0.331,
    .late_successor = 0.0548, .launch = 1.36,
};

inline constexpr CostTerms kFrozenBackward = {
    .memory = 1, .imbalance = 1.12, .queueing = 0.0324, .few_blocks_together = 0.119,
    .drift = 0.0529, .short_segments = 3.3, .half_lines = 0.199, .split_sectors = 1.06,
    .unhidden_issue = 6.38, .serial_steps = 0.845, .block_setup = 0.0582, .serial_setup = 0.129,
    .idle_while_merging = 0.639, .parameter_sums = 3.1, .late_successor = 0.145,
    .extra_launches = 2.16, .launch = 1.3,
};

inline constexpr CostTerms kInterleavedBackward = {
    .memory = 1, .reread = 0.714, .imbalance = 0.203, .queueing = 0.0294,
    .few_blocks_together = 0.011, .drift = 0.0114, .short_segments = 0.738, .half_lines = 0.165,
    .split_sectors = 3.38, .unhidden_issue = 0.717, .serial_steps = 0.9, .block_setup = 0.385,
    .serial_setup = 0.597, .idle_while_merging = 0.799, .cluster_exchange = 1.15,
    .cluster_launch = 0.598, .grid_barrier = 2.33, .team_partials = 0.518, .parameter_sums = 4.11,
    .late_successor = 0.711, .combine_launch = 4.38, .extra_launches = 1.99, .launch = 0.902,
};

inline constexpr CostTerms kInterleavedForward = {
    .memory = 1, .reread = 0.644, .imbalance = 0.378, .queueing = 0.152,
    .few_blocks_together = 0.00655, .drift = 0.00913, .short_segments = 0.432, .half_lines = 0.201,
    .split_sectors = 2.92, .unhidden_issue = 0.44, .serial_steps = 0.858, .block_setup = 0.351,
    .serial_setup = 0.676, .idle_while_merging = 0.273, .cluster_exchange = 1.02,
    .cluster_launch = 0.684, .grid_barrier = 3.05, .team_partials = 0.273, .late_successor = 0.0683,
    .combine_launch = 5.28, .extra_launches = 2.56, .launch = 2.12,
};

inline constexpr CostTerms kInterleavedInference = {
    .memory = 1, .imbalance = 0.0523, .queueing = 0.00702, .few_blocks_together = 0.0407,
    .drift = 0.346, .short_segments = 0.0752, .half_lines = 0.118, .split_sectors = 1.48,
    .unhidden_issue = 1.14, .serial_steps = 1.04, .block_setup = 0.129, .serial_setup = 0.147,
    .late_successor = 0.0442, .launch = 2,
};

inline constexpr CostTerms kRowsBackward = {
    .memory = 1, .reread = 1.49, .imbalance = 0.161, .single_stage = 0.233, .queueing = 0.106,
    .few_blocks_together = 0.0227, .drift = 0.00661, .short_segments = 0.667,
    .unhidden_issue = 0.199, .serial_steps = 0.973, .block_setup = 0.205, .serial_setup = 1.09,
    .idle_while_merging = 0.173, .cluster_exchange = 1.1, .cluster_launch = 0.201,
    .parameter_sums = 0.987, .column_sum = 0.618, .late_successor = 0.512, .combine_launch = 4.24,
    .extra_launches = 2.01, .launch = 1.21,
};

inline constexpr CostTerms kRowsForward = {
    .memory = 1, .reread = 1.17, .imbalance = 0.354, .single_stage = 0.185, .queueing = 0.0607,
    .few_blocks_together = 0.034, .drift = 0.0236, .short_segments = 0.112, .half_lines = 0.688,
    .unhidden_issue = 0.713, .serial_steps = 0.674, .block_setup = 0.0904, .serial_setup = 0.902,
    .idle_while_merging = 0.254, .cluster_exchange = 0.234, .cluster_launch = 0.684,
    .late_successor = 0.042, .combine_launch = 7.7, .launch = 1.71,
};

inline constexpr CostTerms kRunsBackward = {
    .memory = 1, .reread = 0.739, .imbalance = 0.256, .queueing = 0.0322,
    .few_blocks_together = 0.0121, .drift = 0.0113, .short_segments = 0.791, .half_lines = 0.12,
    .unhidden_issue = 0.443, .serial_steps = 1.42, .block_setup = 0.449, .serial_setup = 0.0926,
    .idle_while_merging = 0.0435, .cluster_exchange = 1.01, .cluster_launch = 0.526,
    .grid_barrier = 3.23, .team_partials = 0.161, .parameter_sums = 12.6, .late_successor = 0.359,
    .combine_launch = 4.61, .extra_launches = 2.15, .launch = 1.38,
};

inline constexpr CostTerms kRunsForward = {
    .memory = 1, .reread = 1.53, .imbalance = 0.236, .queueing = 0.00745,
    .few_blocks_together = 0.00756, .drift = 0.0121, .short_segments = 0.808, .half_lines = 0.251,
    .unhidden_issue = 0.986, .serial_steps = 0.873, .block_setup = 0.26, .serial_setup = 0.347,
    .idle_while_merging = 0.494, .cluster_exchange = 0.583, .cluster_launch = 0.946,
    .grid_barrier = 3.27, .team_partials = 0.151, .combine_launch = 6.34, .extra_launches = 3.3,
    .launch = 2.27,
};

inline constexpr CostTerms kRunsInference = {
    .memory = 1, .imbalance = 0.16, .queueing = 0.00719, .few_blocks_together = 0.0552,
    .drift = 0.292, .short_segments = 0.21, .unhidden_issue = 2.1, .serial_steps = 1.73,
    .block_setup = 0.133, .serial_setup = 0.0804, .late_successor = 0.0177, .launch = 1.88,
};
// clang-format on

}  // namespace normd::internal

#endif  // KERNELS_CUDA_PLAN_COST_WEIGHTS_H_
