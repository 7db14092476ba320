// A sweep is the measured time of many tilings of the same problems. The planner's weights are
// fitted to one, and a test holds the planner to another.

#ifndef BENCH_KERNELS_SWEEP_H_
#define BENCH_KERNELS_SWEEP_H_

#include <map>

#include "bench/kernels/cases.h"
#include "kernels/cuda/plan/tiling.h"

namespace normd::bench {

// The devices on which the committed sweeps were measured.
inline constexpr cuda::DeviceInfo kH100{132,  233472, 232448,           2048, 50 << 20, 16,
                                        true, true,   3'352'320'000'000};
inline constexpr cuda::DeviceInfo kH200{132,  233472, 232448,           2048, 60 << 20, 16,
                                        true, true,   4'814'304'000'000};

// A sweep's file name says which of them it is from.
inline const cuda::DeviceInfo& DeviceOfSweep(const std::string& path) {
  return path.find("h100") != std::string::npos ? kH100 : kH200;
}

inline constexpr const char* kSweepColumns = "pass,us,plan";

struct SweptProblem {
  std::string label;
  Problem problem;
  std::map<std::string, double> microseconds;  // By the tiling's description.
};

// Reads the output of kernel_bench --sweep.
absl::StatusOr<std::vector<SweptProblem>> ReadSweep(const std::string& path);

// Up to `count` tilings: those predicted to be fastest, the best of each walk and tier, and some at
// random, from which the fit learns where the prediction is wrong.
std::vector<internal::Tiling> TilingsToSweep(const internal::Task& task,
                                             const cuda::DeviceInfo& device, int count);

}  // namespace normd::bench

#endif  // BENCH_KERNELS_SWEEP_H_
