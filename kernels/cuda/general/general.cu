// Runs the general path's steps on the GPU.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/cuda/arch.cuh"
#include "kernels/cuda/general/kernels.h"
#include "kernels/cuda/kernel_list.h"
#include "kernels/cuda/limits.h"
#include "kernels/general/steps.h"

namespace normd::internal {
namespace {

// Neighbouring lanes of a warp.
struct Lanes {
  int lane;
  int lanes;

  NORMD_DEVICE double Sum(double value) const {
    const uint32_t members = (0xffffffffU >> (kWarp - lanes)) << (threadIdx.x % kWarp - lane);
    for (int distance = lanes / 2; distance > 0; distance /= 2)
      value += __shfl_xor_sync(members, value, distance);
    return value;
  }

  NORMD_DEVICE static double Load(const void* data, DType dtype, int64_t offset) {
    if (dtype == DType::kFloat32) return static_cast<const float*>(data)[offset];
    if (dtype == DType::kFloat16) return __half2float(static_cast<const __half*>(data)[offset]);
    if (dtype == DType::kBFloat16)
      return __bfloat162float(static_cast<const __nv_bfloat16*>(data)[offset]);
    if (dtype == DType::kFloat64) return static_cast<const double*>(data)[offset];
    return static_cast<const int8_t*>(data)[offset];
  }

  NORMD_DEVICE static float RoundTo16Bits(DType dtype, float value) {
    return dtype == DType::kFloat16 ? __half2float(__float2half_rn(value))
                                    : __bfloat162float(__float2bfloat16_rn(value));
  }

  NORMD_DEVICE static void Store(void* data, DType dtype, int64_t offset, double value) {
    const auto narrow = static_cast<float>(value);
    if (dtype == DType::kFloat32) {
      static_cast<float*>(data)[offset] = narrow;
    } else if (dtype == DType::kFloat16) {
      static_cast<__half*>(data)[offset] = __float2half_rn(narrow);
    } else if (dtype == DType::kBFloat16) {
      static_cast<__nv_bfloat16*>(data)[offset] = __float2bfloat16_rn(narrow);
    } else if (dtype == DType::kFloat64) {
      static_cast<double*>(data)[offset] = value;
    } else {
      static_cast<int8_t*>(data)[offset] = RoundToInt8(value);
    }
  }
};

// The block's copy of its program. Reading it from one place lets all three
// kernels share one compiled RunStep, and so the same arithmetic.
__shared__ Program program;

NORMD_DEVICE void Adopt(const Program* source) {
  for (unsigned i = threadIdx.x; i < sizeof(Program) / sizeof(uint64_t); i += blockDim.x) {
    reinterpret_cast<uint64_t*>(&program)[i] = reinterpret_cast<const uint64_t*>(source)[i];
  }
  __syncthreads();
}

__device__ __noinline__ void RunStep(Step step, int64_t thread, int64_t threads) {
  const int lanes = program.lanes(step);
  const int shift = __ffs(lanes) - 1;
  const Stepper<Lanes> stepper(program, {static_cast<int>(thread) & (lanes - 1), lanes});
  const int64_t items = program.items(step);
  for (int64_t item = thread >> shift; item < items; item += threads >> shift)
    stepper.Run(step, item);
}

NORMD_DEVICE void RunAllSteps(const Program* source) {
  Adopt(source);
#pragma unroll 1
  for (int i = 0; i < program.step_count; ++i) {
    RunStep(program.steps[i], threadIdx.x, blockDim.x);
    __syncthreads();
  }
}

__global__ void __launch_bounds__(kMaxThreads)
    OneStep(const __grid_constant__ Program source, Step step) {
  Adopt(&source);
  AwaitPredecessor();
  RunStep(step, int64_t{blockIdx.x} * blockDim.x + threadIdx.x, int64_t{gridDim.x} * blockDim.x);
}

__global__ void __launch_bounds__(kMaxThreads) Small(const __grid_constant__ Program source) {
  RunAllSteps(&source);
}

__global__ void __launch_bounds__(kMaxThreads) SmallTable(const Program* table) {
  RunAllSteps(table + blockIdx.x);
}

}  // namespace

const void* StepKernel() { return EntryPoint(OneStep); }
const void* SmallKernel() { return EntryPoint(Small); }
const void* SmallTableKernel() { return EntryPoint(SmallTable); }

}  // namespace normd::internal
