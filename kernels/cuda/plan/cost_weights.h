// Written by bench/kernels/fit_cost.py from a sweep of random shapes on an H100.

#ifndef KERNELS_CUDA_PLAN_COST_WEIGHTS_H_
#define KERNELS_CUDA_PLAN_COST_WEIGHTS_H_

#include "kernels/cuda/plan/cost_terms.h"

namespace normd::internal {

// clang-format off
inline constexpr CostTerms kColumnsBackward = {
    .memory = 0.142, .idle_multiprocessors = 0.349, .uneven_multiprocessors = 0.0379,
    .last_wave = 0.0817, .too_little_in_flight = 0.0275, .too_few_warps = 3.22,
    .single_stage = 0.113, .too_much_in_flight = 0.242, .few_blocks_together = 0.0164,
    .long_tail = 0.0109, .many_steps = 0.0297, .wide_blocks = 0.0283, .few_slots = 0.02,
    .long_blocks = 0.0528, .short_segments = 0.976, .half_lines = 0.0504, .split_sectors = 1.3,
    .issue = 0.0892, .unhidden_issue = 0.132, .serial_steps = 1.01, .block_setup = 0.503,
    .serial_setup = 0.41, .edges = 0.111, .late_successor = 1.08, .idle_while_merging = 1.57,
    .merge_length = 0.0261, .parameter_sums = 0.302, .not_narrow = 0.0528, .idle_lanes = 0.0928,
    .round_trips = 0.0226, .parameter_sum_launch = 1.6, .launch = 0.952,
};

inline constexpr CostTerms kColumnsForward = {
    .memory = 0.108, .idle_multiprocessors = 0.101, .uneven_multiprocessors = 0.0648,
    .last_wave = 0.0653, .too_little_in_flight = 0.0308, .too_few_warps = 0.934,
    .single_stage = 0.109, .too_much_in_flight = 0.0433, .few_blocks_together = 0.0257,
    .long_tail = 0.0357, .many_steps = 0.591, .wide_blocks = 0.107, .few_slots = 0.0215,
    .long_blocks = 0.0539, .short_segments = 0.321, .half_lines = 0.255, .split_sectors = 1.39,
    .issue = 0.353, .unhidden_issue = 0.312, .serial_steps = 0.568, .block_setup = 0.143,
    .serial_setup = 0.779, .edges = 0.094, .late_successor = 0.155, .idle_while_merging = 0.851,
    .merge_length = 0.0522, .not_narrow = 0.047, .idle_lanes = 0.061, .round_trips = 0.0224,
    .launch = 1.01,
};

inline constexpr CostTerms kDirect = {
    .memory = 0.0556, .idle_multiprocessors = 0.214, .uneven_multiprocessors = 0.0672,
    .last_wave = 0.436, .too_little_in_flight = 0.0792, .too_few_warps = 3.51,
    .too_much_in_flight = 0.165, .few_blocks_together = 0.265, .long_tail = 0.303,
    .many_steps = 0.116, .wide_blocks = 0.0552, .long_blocks = 0.0519, .short_segments = 0.0764,
    .half_lines = 0.0378, .issue = 0.0551, .unhidden_issue = 0.295, .serial_steps = 1.68,
    .block_setup = 0.107, .serial_setup = 0.166, .late_successor = 0.0298, .not_narrow = 0.0295,
    .idle_lanes = 0.235, .parameter_loads = 0.0782, .round_trips = 0.0223, .launch = 1.32,
};

inline constexpr CostTerms kFrozenBackward = {
    .memory = 0.138, .idle_multiprocessors = 0.256, .uneven_multiprocessors = 0.0351,
    .last_wave = 0.0698, .too_little_in_flight = 0.0369, .too_few_warps = 1.3,
    .too_much_in_flight = 0.0947, .few_blocks_together = 0.0232, .long_tail = 0.0478,
    .many_steps = 0.571, .wide_blocks = 0.0951, .long_blocks = 0.133, .short_segments = 1.57,
    .half_lines = 0.0762, .split_sectors = 1.69, .issue = 0.176, .unhidden_issue = 0.271,
    .serial_steps = 1.19, .block_setup = 0.153, .serial_setup = 1.42, .edges = 0.0754,
    .late_successor = 0.102, .idle_while_merging = 1.49, .merge_length = 0.0607,
    .parameter_sums = 0.802, .not_narrow = 0.0522, .round_trips = 0.0227,
    .parameter_sum_launch = 2.37, .launch = 1.16,
};

inline constexpr CostTerms kInterleavedBackward = {
    .memory = 0.339, .reread_from_dram = 0.483, .idle_multiprocessors = 0.0753,
    .uneven_multiprocessors = 0.0591, .last_wave = 0.0845, .too_little_in_flight = 0.026,
    .too_few_warps = 1.42, .too_much_in_flight = 0.214, .few_blocks_together = 0.00444,
    .long_tail = 0.0181, .many_steps = 0.173, .wide_blocks = 0.00696, .long_blocks = 0.0187,
    .short_segments = 0.579, .half_lines = 0.211, .split_sectors = 2.14, .issue = 0.123,
    .unhidden_issue = 0.513, .serial_steps = 0.65, .block_setup = 0.623, .serial_setup = 0.58,
    .edges = 0.0636, .late_successor = 0.556, .idle_while_merging = 0.562, .merge_length = 0.0596,
    .cluster_waves = 1.42, .cluster_launch = 0.423, .cluster_size = 0.0272, .grid_barrier = 3.28,
    .grid_merge = 0.532, .combine_launch = 3.74, .combine_partials = 0.844, .parameter_sums = 4.43,
    .not_narrow = 0.0693, .second_launch = 2.06, .round_trips = 0.0332,
    .parameter_sum_launch = 1.38, .launch = 0.941,
};

inline constexpr CostTerms kInterleavedForward = {
    .memory = 0.339, .reread_from_dram = 0.501, .idle_multiprocessors = 0.0469,
    .uneven_multiprocessors = 0.018, .last_wave = 0.0339, .too_little_in_flight = 0.0123,
    .too_few_warps = 1.02, .too_much_in_flight = 0.0691, .few_blocks_together = 0.00668,
    .long_tail = 0.0162, .many_steps = 0.0432, .wide_blocks = 0.0167, .long_blocks = 0.0171,
    .short_segments = 0.428, .half_lines = 0.24, .split_sectors = 3.14, .issue = 0.346,
    .unhidden_issue = 0.978, .serial_steps = 0.764, .block_setup = 0.418, .serial_setup = 0.316,
    .edges = 0.103, .late_successor = 0.0309, .idle_while_merging = 0.351, .merge_length = 0.0807,
    .cluster_waves = 1.15, .cluster_launch = 0.903, .cluster_size = 0.0298, .grid_barrier = 4.12,
    .grid_merge = 0.42, .combine_launch = 6.08, .combine_partials = 0.465, .not_narrow = 0.144,
    .second_launch = 3.53, .round_trips = 0.017, .launch = 1.73,
};

inline constexpr CostTerms kInterleavedInference = {
    .memory = 0.121, .idle_multiprocessors = 0.0455, .uneven_multiprocessors = 0.0217,
    .last_wave = 0.206, .too_little_in_flight = 0.0876, .too_few_warps = 1.2,
    .too_much_in_flight = 0.101, .few_blocks_together = 0.011, .long_tail = 0.0278,
    .many_steps = 0.58, .wide_blocks = 0.0103, .long_blocks = 0.0789, .short_segments = 0.0195,
    .half_lines = 0.11, .split_sectors = 1.55, .issue = 0.495, .unhidden_issue = 0.304,
    .serial_steps = 0.847, .block_setup = 0.356, .serial_setup = 0.446, .edges = 0.0715,
    .late_successor = 0.0318, .not_narrow = 0.0493, .round_trips = 0.0235, .launch = 1.7,
};

inline constexpr CostTerms kRowsBackward = {
    .memory = 0.169, .reread_from_dram = 0.339, .idle_multiprocessors = 0.11, .last_wave = 0.0834,
    .too_little_in_flight = 0.347, .too_few_warps = 0.883, .single_stage = 0.196,
    .too_much_in_flight = 0.113, .few_blocks_together = 0.0157, .long_tail = 0.0101,
    .many_steps = 0.0288, .wide_blocks = 0.116, .few_slots = 0.0068, .long_blocks = 0.0427,
    .short_segments = 0.601, .half_lines = 0.075, .issue = 0.0819, .unhidden_issue = 0.128,
    .serial_steps = 1.85, .block_setup = 0.66, .serial_setup = 0.491, .edges = 0.133,
    .late_successor = 0.521, .cluster_waves = 0.604, .cluster_launch = 0.123,
    .cluster_size = 0.0196, .combine_launch = 5.33, .parameter_sums = 0.779, .column_sum = 0.64,
    .not_narrow = 0.0605, .idle_lanes = 0.0559, .parameter_loads = 0.0459, .round_trips = 0.0164,
    .column_sum_waves = 0.849, .parameter_sum_launch = 2.53, .launch = 0.441,
};

inline constexpr CostTerms kRowsForward = {
    .memory = 0.0834, .reread_from_dram = 0.496, .idle_multiprocessors = 0.581,
    .uneven_multiprocessors = 0.0257, .last_wave = 0.0735, .too_little_in_flight = 0.105,
    .too_few_warps = 1.95, .single_stage = 0.178, .too_much_in_flight = 0.0776,
    .few_blocks_together = 0.0525, .long_tail = 0.0111, .many_steps = 0.151, .wide_blocks = 0.0983,
    .few_slots = 0.0626, .long_blocks = 0.0933, .short_segments = 0.644, .half_lines = 0.0527,
    .issue = 0.37, .unhidden_issue = 0.208, .serial_steps = 0.893, .block_setup = 0.285,
    .serial_setup = 1.08, .edges = 0.123, .late_successor = 0.031, .cluster_waves = 0.552,
    .cluster_launch = 1.28, .cluster_size = 0.0596, .combine_launch = 3.54, .not_narrow = 0.0388,
    .idle_lanes = 0.227, .parameter_loads = 0.14, .round_trips = 0.0149, .launch = 0.828,
};

inline constexpr CostTerms kRunsBackward = {
    .memory = 0.179, .reread_from_dram = 0.528, .idle_multiprocessors = 0.0924,
    .uneven_multiprocessors = 0.0306, .last_wave = 0.0523, .too_little_in_flight = 0.0197,
    .too_few_warps = 1.2, .too_much_in_flight = 0.0198, .few_blocks_together = 0.011,
    .long_tail = 0.0303, .many_steps = 0.437, .wide_blocks = 0.0204, .long_blocks = 0.12,
    .short_segments = 0.404, .half_lines = 0.0818, .issue = 0.283, .unhidden_issue = 0.43,
    .serial_steps = 0.926, .block_setup = 0.733, .serial_setup = 0.738, .edges = 0.127,
    .late_successor = 0.771, .idle_while_merging = 0.362, .merge_length = 0.0325,
    .cluster_waves = 0.409, .cluster_launch = 0.449, .cluster_size = 0.058, .grid_barrier = 3.8,
    .grid_merge = 0.273, .combine_launch = 2.83, .combine_partials = 0.621, .parameter_sums = 1.56,
    .not_narrow = 0.0236, .second_launch = 0.832, .round_trips = 0.0425,
    .parameter_sum_launch = 1.28, .launch = 1.19,
};

inline constexpr CostTerms kRunsForward = {
    .memory = 0.213, .reread_from_dram = 1.06, .idle_multiprocessors = 0.164,
    .uneven_multiprocessors = 0.0456, .last_wave = 0.0181, .too_little_in_flight = 0.0242,
    .too_few_warps = 2.24, .too_much_in_flight = 0.0698, .few_blocks_together = 0.00983,
    .long_tail = 0.0516, .many_steps = 0.0807, .wide_blocks = 0.051, .long_blocks = 0.122,
    .short_segments = 0.425, .half_lines = 0.095, .issue = 0.0948, .unhidden_issue = 0.845,
    .serial_steps = 1.38, .block_setup = 0.456, .serial_setup = 0.959, .edges = 0.106,
    .late_successor = 0.0295, .idle_while_merging = 0.222, .merge_length = 0.0149,
    .cluster_waves = 0.329, .cluster_launch = 1.21, .cluster_size = 0.0671, .grid_barrier = 4.01,
    .grid_merge = 0.247, .combine_launch = 4.89, .combine_partials = 0.551, .not_narrow = 0.029,
    .second_launch = 1.38, .round_trips = 0.0163, .launch = 1.29,
};

inline constexpr CostTerms kRunsInference = {
    .memory = 0.162, .idle_multiprocessors = 0.193, .uneven_multiprocessors = 0.0276,
    .last_wave = 0.0853, .too_little_in_flight = 0.0278, .too_few_warps = 1.09,
    .too_much_in_flight = 0.188, .few_blocks_together = 0.00902, .long_tail = 0.272,
    .many_steps = 0.116, .wide_blocks = 0.0128, .long_blocks = 0.0276, .short_segments = 0.842,
    .issue = 0.14, .unhidden_issue = 0.41, .serial_steps = 2.07, .block_setup = 0.387,
    .serial_setup = 0.475, .edges = 0.0967, .late_successor = 0.0305, .not_narrow = 0.0557,
    .round_trips = 0.0235, .launch = 1.27,
};
// clang-format on

}  // namespace normd::internal

#endif  // KERNELS_CUDA_PLAN_COST_WEIGHTS_H_
