// Written by tests/bench/fit_cost.py from a sweep of random shapes on an H100.

#ifndef KERNELS_CUDA_PLAN_COST_WEIGHTS_H_
#define KERNELS_CUDA_PLAN_COST_WEIGHTS_H_

#include "kernels/cuda/plan/cost_terms.h"

namespace normd::internal {

// clang-format off
inline constexpr CostTerms kColumnsBackward = {
    .memory = 0.143, .idle_multiprocessors = 0.343, .uneven_multiprocessors = 0.0538,
    .last_wave = 0.0782, .too_little_in_flight = 0.0343, .too_few_warps = 3.46,
    .single_stage = 0.125, .too_much_in_flight = 0.231, .long_tail = 0.0117, .many_steps = 0.0294,
    .wide_blocks = 0.0347, .long_blocks = 0.046, .short_segments = 0.951, .half_lines = 0.0562,
    .split_sectors = 1.34, .issue = 0.105, .unhidden_issue = 0.148, .serial_steps = 1.05,
    .block_setup = 0.493, .serial_setup = 0.391, .edges = 0.0704, .late_successor = 1.08,
    .idle_while_merging = 1.56, .merge_length = 0.0204, .parameter_sums = 0.284,
    .not_narrow = 0.068, .idle_lanes = 0.0357, .parameter_sum_launch = 1.51, .launch = 1.04,
};

inline constexpr CostTerms kColumnsForward = {
    .memory = 0.113, .idle_multiprocessors = 0.0968, .uneven_multiprocessors = 0.0791,
    .last_wave = 0.0657, .too_little_in_flight = 0.0379, .too_few_warps = 1, .single_stage = 0.12,
    .too_much_in_flight = 0.0385, .long_tail = 0.0387, .many_steps = 0.604, .wide_blocks = 0.122,
    .long_blocks = 0.0494, .short_segments = 0.332, .half_lines = 0.265, .split_sectors = 1.39,
    .issue = 0.312, .unhidden_issue = 0.359, .serial_steps = 0.613, .block_setup = 0.146,
    .serial_setup = 0.776, .edges = 0.0631, .late_successor = 0.155, .idle_while_merging = 0.873,
    .merge_length = 0.0476, .not_narrow = 0.0598, .idle_lanes = 0.027, .launch = 0.995,
};

inline constexpr CostTerms kDirect = {
    .memory = 0.0703, .idle_multiprocessors = 0.518, .uneven_multiprocessors = 0.257,
    .last_wave = 0.142, .too_little_in_flight = 0.104, .too_few_warps = 5.51,
    .too_much_in_flight = 0.161, .long_tail = 0.209, .many_steps = 0.122, .wide_blocks = 0.198,
    .short_segments = 0.158, .half_lines = 0.0999, .issue = 0.0504, .unhidden_issue = 0.479,
    .serial_steps = 1.46, .block_setup = 0.0765, .serial_setup = 0.108, .late_successor = 0.0269,
    .not_narrow = 0.04, .idle_lanes = 0.0404, .parameter_loads = 0.0967, .launch = 1.47,
};

inline constexpr CostTerms kFrozen = {
    .memory = 0.15, .idle_multiprocessors = 0.42, .uneven_multiprocessors = 0.0467,
    .last_wave = 0.0648, .too_little_in_flight = 0.0483, .too_few_warps = 1.13,
    .too_much_in_flight = 0.0875, .long_tail = 0.0703, .many_steps = 0.542, .wide_blocks = 0.148,
    .long_blocks = 0.0971, .short_segments = 1.6, .half_lines = 0.0913, .split_sectors = 1.68,
    .issue = 0.199, .unhidden_issue = 0.284, .serial_steps = 1.25, .block_setup = 0.141,
    .serial_setup = 1.4, .edges = 0.0556, .late_successor = 0.114, .idle_while_merging = 1.4,
    .merge_length = 0.0504, .parameter_sums = 0.803, .not_narrow = 0.0698,
    .parameter_sum_launch = 2.21, .launch = 1.3,
};

inline constexpr CostTerms kInterleavedBackward = {
    .memory = 0.35, .reread_from_dram = 0.489, .idle_multiprocessors = 0.0769,
    .uneven_multiprocessors = 0.067, .last_wave = 0.0797, .too_little_in_flight = 0.0366,
    .too_few_warps = 1.38, .too_much_in_flight = 0.206, .long_tail = 0.02, .many_steps = 0.17,
    .wide_blocks = 0.00771, .long_blocks = 0.0182, .short_segments = 0.571, .half_lines = 0.214,
    .split_sectors = 2.1, .issue = 0.128, .unhidden_issue = 0.51, .serial_steps = 0.675,
    .block_setup = 0.624, .serial_setup = 0.574, .edges = 0.0552, .late_successor = 0.562,
    .idle_while_merging = 0.568, .merge_length = 0.0549, .cluster_waves = 1.42,
    .cluster_launch = 0.412, .cluster_size = 0.0275, .grid_barrier = 3.29, .grid_merge = 0.53,
    .combine_launch = 3.74, .combine_partials = 0.794, .parameter_sums = 4.26, .not_narrow = 0.0719,
    .second_launch = 2.08, .parameter_sum_launch = 1.38, .launch = 0.959,
};

inline constexpr CostTerms kInterleavedForward = {
    .memory = 0.336, .reread_from_dram = 0.727, .idle_multiprocessors = 0.091,
    .uneven_multiprocessors = 0.017, .last_wave = 0.0311, .too_little_in_flight = 0.0109,
    .too_few_warps = 0.964, .too_much_in_flight = 0.0566, .long_tail = 0.0181, .many_steps = 0.0317,
    .wide_blocks = 0.0128, .long_blocks = 0.016, .short_segments = 0.493, .half_lines = 0.309,
    .split_sectors = 3.03, .issue = 0.453, .unhidden_issue = 0.552, .serial_steps = 0.688,
    .block_setup = 0.388, .serial_setup = 0.286, .edges = 0.0662, .late_successor = 0.0288,
    .idle_while_merging = 0.406, .merge_length = 0.0653, .cluster_waves = 1.37,
    .cluster_launch = 0.618, .cluster_size = 0.0671, .grid_barrier = 4.04, .grid_merge = 0.46,
    .combine_launch = 6.05, .combine_partials = 0.351, .not_narrow = 0.122, .second_launch = 3.45,
    .launch = 1.97,
};

inline constexpr CostTerms kInterleavedInference = {
    .memory = 0.136, .idle_multiprocessors = 0.0527, .uneven_multiprocessors = 0.0266,
    .last_wave = 0.208, .too_little_in_flight = 0.107, .too_few_warps = 1.04,
    .too_much_in_flight = 0.091, .long_tail = 0.03, .many_steps = 0.551, .wide_blocks = 0.0129,
    .long_blocks = 0.0717, .short_segments = 0.02, .half_lines = 0.121, .split_sectors = 1.5,
    .issue = 0.575, .unhidden_issue = 0.325, .serial_steps = 0.874, .block_setup = 0.333,
    .serial_setup = 0.425, .edges = 0.0594, .late_successor = 0.0317, .not_narrow = 0.0662,
    .launch = 1.69,
};

inline constexpr CostTerms kRowsBackward = {
    .memory = 0.231, .reread_from_dram = 0.601, .idle_multiprocessors = 0.65,
    .uneven_multiprocessors = 0.0319, .last_wave = 0.0656, .too_little_in_flight = 0.348,
    .too_few_warps = 0.593, .single_stage = 0.2, .too_much_in_flight = 0.0974, .long_tail = 0.0147,
    .many_steps = 0.0495, .wide_blocks = 0.104, .long_blocks = 0.0241, .short_segments = 0.0982,
    .issue = 0.447, .unhidden_issue = 0.225, .serial_steps = 1.65, .block_setup = 0.421,
    .serial_setup = 1.05, .edges = 0.0273, .late_successor = 1.1, .cluster_waves = 0.478,
    .cluster_launch = 0.0852, .cluster_size = 0.0186, .combine_launch = 8.03,
    .parameter_sums = 0.635, .column_sum = 0.79, .not_narrow = 0.106, .parameter_loads = 0.139,
    .parameter_sum_launch = 2.02, .launch = 0.714,
};

inline constexpr CostTerms kRowsForward = {
    .memory = 0.194, .reread_from_dram = 0.231, .idle_multiprocessors = 0.781,
    .uneven_multiprocessors = 0.291, .last_wave = 0.122, .too_little_in_flight = 0.331,
    .too_few_warps = 0.371, .single_stage = 0.21, .too_much_in_flight = 0.135, .long_tail = 0.0187,
    .many_steps = 0.0695, .wide_blocks = 0.1, .long_blocks = 0.0764, .short_segments = 0.417,
    .half_lines = 0.0736, .issue = 0.473, .unhidden_issue = 0.315, .serial_steps = 0.916,
    .block_setup = 0.458, .serial_setup = 0.725, .edges = 0.0482, .late_successor = 0.0311,
    .cluster_waves = 0.355, .cluster_launch = 1, .cluster_size = 0.0878, .combine_launch = 5.69,
    .not_narrow = 0.106, .parameter_loads = 0.0687, .launch = 0.831,
};

inline constexpr CostTerms kRunsBackward = {
    .memory = 0.194, .reread_from_dram = 0.535, .idle_multiprocessors = 0.0873,
    .uneven_multiprocessors = 0.0283, .last_wave = 0.0575, .too_little_in_flight = 0.0177,
    .too_few_warps = 1.09, .too_much_in_flight = 0.0149, .long_tail = 0.0399, .many_steps = 0.436,
    .wide_blocks = 0.021, .long_blocks = 0.129, .short_segments = 0.445, .half_lines = 0.0824,
    .issue = 0.168, .unhidden_issue = 0.481, .serial_steps = 1.12, .block_setup = 0.81,
    .serial_setup = 0.604, .edges = 0.136, .late_successor = 0.766, .idle_while_merging = 0.465,
    .merge_length = 0.0222, .cluster_waves = 0.466, .cluster_launch = 0.472, .cluster_size = 0.0563,
    .grid_barrier = 3.93, .grid_merge = 0.261, .combine_launch = 2.85, .combine_partials = 0.529,
    .parameter_sums = 1.16, .not_narrow = 0.0258, .second_launch = 0.845,
    .parameter_sum_launch = 1.28, .launch = 1.12,
};

inline constexpr CostTerms kRunsForward = {
    .memory = 0.171, .reread_from_dram = 1.07, .idle_multiprocessors = 0.163,
    .uneven_multiprocessors = 0.0208, .last_wave = 0.0289, .too_little_in_flight = 0.0302,
    .too_few_warps = 2.16, .too_much_in_flight = 0.0592, .long_tail = 0.0991, .many_steps = 0.0947,
    .wide_blocks = 0.067, .long_blocks = 0.0721, .short_segments = 0.575, .half_lines = 0.11,
    .issue = 0.0947, .unhidden_issue = 0.559, .serial_steps = 1.51, .block_setup = 0.563,
    .serial_setup = 0.755, .edges = 0.113, .late_successor = 0.0554, .idle_while_merging = 0.384,
    .merge_length = 0.0146, .cluster_waves = 0.271, .cluster_launch = 1.07, .cluster_size = 0.103,
    .grid_barrier = 3.91, .grid_merge = 0.227, .combine_launch = 4.68, .combine_partials = 0.479,
    .not_narrow = 0.0384, .second_launch = 1.23, .launch = 1.28,
};

inline constexpr CostTerms kRunsInference = {
    .memory = 0.169, .idle_multiprocessors = 0.24, .uneven_multiprocessors = 0.0349,
    .last_wave = 0.0937, .too_little_in_flight = 0.0348, .too_few_warps = 0.928,
    .too_much_in_flight = 0.176, .long_tail = 0.265, .many_steps = 0.115, .wide_blocks = 0.0158,
    .long_blocks = 0.0262, .short_segments = 0.846, .issue = 0.161, .unhidden_issue = 0.452,
    .serial_steps = 2.12, .block_setup = 0.379, .serial_setup = 0.456, .edges = 0.0817,
    .late_successor = 0.0321, .not_narrow = 0.0743, .launch = 1.27,
};
// clang-format on

}  // namespace normd::internal

#endif  // KERNELS_CUDA_PLAN_COST_WEIGHTS_H_
