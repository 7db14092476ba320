// How the CPU runs items: across threads, each item on one.

#ifndef KERNELS_CPU_HOST_H_
#define KERNELS_CPU_HOST_H_

#include <algorithm>
#include <cstdint>

#include "kernels/cpu/thread_pool.h"
#include "kernels/cpu/threads.h"
#include "kernels/general/steps.h"
#include "normd/kernels/elements.h"

namespace normd::internal {

// The Team of general/steps.h, with a single lane.
struct OneLane {
  static constexpr int lane = 0;
  static constexpr int lanes = 1;
  static double Sum(double value) { return value; }
  static double Load(const void* data, DType dtype, int64_t offset) {
    return LoadElement(data, dtype, offset);
  }
  static float RoundTo16Bits(DType dtype, float value) {
    return dtype == DType::kFloat16 ? Float16ToFloat(FloatToFloat16(value))
                                    : BFloat16ToFloat(FloatToBFloat16(value));
  }
  static void Store(void* data, DType dtype, int64_t offset, double value) {
    StoreElement(data, dtype, offset, value);
  }
};

template <typename Body>
void ParallelFor(Threads threads, int64_t items, const Body& body) {
  if (threads.count <= 1 || items <= 1) {
    for (int64_t i = 0; i < items && !threads.stopped(); ++i) body(i);
    return;
  }
  ShareOut(threads.count, items, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end && !threads.stopped(); ++i) body(i);
  });
}

// Inlined whole, the step sheds the offsets of the operands that it does not use.
[[gnu::flatten]] inline void CombineMoments(const Program& program, int64_t statistic) {
  Stepper<OneLane>(program, {}).Run(Step::kCombineMoments, statistic);
}

inline void RunStep(const Program& program, Step step, Threads threads) {
  const Stepper<OneLane> stepper(program, {});
  ParallelFor(threads, program.items(step), [&](int64_t item) { stepper.Run(step, item); });
}

}  // namespace normd::internal

#endif  // KERNELS_CPU_HOST_H_
