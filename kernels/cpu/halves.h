// Converts spans of float16 with the widest instructions that the processor has.

#ifndef KERNELS_CPU_HALVES_H_
#define KERNELS_CPU_HALVES_H_

#include <cstdint>

namespace normd::internal {

void WidenHalves(const uint16_t* from, int n, float* to);
void NarrowHalves(const float* from, int n, uint16_t* to);

}  // namespace normd::internal

#endif  // KERNELS_CPU_HALVES_H_
