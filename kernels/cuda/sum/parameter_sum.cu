// Adds up dscale and dbias where several blocks each saw a part of them.

#include "kernels/cuda/pick.h"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/sum/args.h"

namespace normd::internal {
namespace {

constexpr int kOutputs = SumArgs::kOutputsPerBlock;

// Neighbouring threads take neighbouring outputs, and blockDim.x / kOutputs
// threads share the terms of each.
__global__ void __launch_bounds__(1024) ParameterSum(const __grid_constant__ SumArgs args) {
  __shared__ double2 warps[kWarp][kOutputs];
  const int thread = static_cast<int>(threadIdx.x);
  const int output = static_cast<int>(blockIdx.x) * kOutputs + thread % kOutputs;
  const float2* terms = static_cast<const float2*>(args.sums);
  int out_offset = 0;
#pragma unroll 1
  for (int i = 0, rest = output; i < args.shape.kept_rank; ++i) {
    const int position = args.shape.kept[i].extent.Peel(rest);
    terms += position * args.shape.kept[i].stride;
    out_offset += position * args.shape.kept[i].out_stride;
  }
  const int count = output < args.shape.outputs ? args.shape.terms : 0;
  const int last = max(args.shape.summed_rank - 1, 0);
  const int64_t last_stride = args.shape.summed[last].stride;
  const auto term = [&](int index) {
    const bool exists = index < count;
    const float2* at = terms;
#pragma unroll 1
    for (int i = 0; i < last; ++i)
      at += args.shape.summed[i].extent.Peel(index) * args.shape.summed[i].stride;
    return exists ? at[index * last_stride] : float2{};
  };
  AdmitSuccessor();
  AwaitPredecessor();

  double2 sum{};
  const int sharers = static_cast<int>(blockDim.x) / kOutputs;
#pragma unroll 1
  for (int i = thread / kOutputs; i < count; i += 4 * sharers) {
    const float2 a = term(i), b = term(i + sharers), c = term(i + 2 * sharers),
                 d = term(i + 3 * sharers);
    sum.x += (a.x + b.x) + (c.x + d.x);
    sum.y += (a.y + b.y) + (c.y + d.y);
  }
  const auto merge_warp = [&] {
    for (int distance = kOutputs; distance < kWarp; distance *= 2) {
      sum.x += __shfl_xor_sync(kAllLanes, sum.x, distance);
      sum.y += __shfl_xor_sync(kAllLanes, sum.y, distance);
    }
  };
  merge_warp();
  if (blockDim.x > kWarp) {
    if (thread % kWarp < kOutputs) warps[thread / kWarp][thread % kOutputs] = sum;
    __syncthreads();
    if (thread >= kWarp) return;
    sum = {};
#pragma unroll 1
    for (int warp = thread / kOutputs; warp < static_cast<int>(blockDim.x) / kWarp;
         warp += kWarp / kOutputs) {
      sum.x += warps[warp][thread % kOutputs].x;
      sum.y += warps[warp][thread % kOutputs].y;
    }
    merge_warp();
  }
  if (thread >= kOutputs || output >= args.shape.outputs) return;
  if (args.dbias != nullptr) args.dbias[out_offset] = static_cast<float>(sum.x);
  if (args.dscale != nullptr) args.dscale[out_offset] = static_cast<float>(sum.y);
}

}  // namespace

const void* SumKernel() { return EntryPoint(ParameterSum); }

}  // namespace normd::internal
