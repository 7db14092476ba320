// Adds up the gradients of small operands where several blocks each saw a part of them.

#include "kernels/cuda/kernel_list.h"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/sum/args.h"

namespace normd::internal {
namespace {

// A term is a pair of dbias and dscale. A single value serves as both.
NORMD_DEVICE float2 AsPair(float value) { return {value, value}; }
NORMD_DEVICE float2 AsPair(float2 pair) { return pair; }
NORMD_DEVICE double2 AsPair(double2 pair) { return pair; }

// Neighbouring threads take neighbouring outputs. Either the threads of a block share the terms of
// kSharedOutputs outputs, or each has an output of its own.
template <typename Term>
NORMD_DEVICE void AddUp(const SumArgs& args, int block) {
  constexpr int kShared = SumArgs::kSharedOutputs;
  __shared__ double2 warps[kWarp][kShared];
  const SumShape& shape = args.shape;
  const int thread = static_cast<int>(threadIdx.x);
  const int output = args.shares ? block * kShared + thread % kShared : block * Threads() + thread;
  const int sharers = args.shares ? Threads() / kShared : 1;
  const Term* terms = static_cast<const Term*>(args.terms);
  int out_offset = 0;
#pragma unroll 1
  for (int i = 0, rest = output; i < shape.kept_rank; ++i) {
    const int position = shape.kept[i].extent.Peel(rest);
    terms += position * shape.kept[i].stride;
    out_offset += position * shape.kept[i].out_stride;
  }
  const int count = output < shape.outputs ? shape.terms : 0;
  const int last = max(shape.summed_rank - 1, 0);
  const int64_t last_stride = shape.summed[last].stride;
  const auto term = [&](int index) {
    const bool exists = index < count;
    const Term* at = terms;
#pragma unroll 1
    for (int i = 0; i < last; ++i)
      at += shape.summed[i].extent.Peel(index) * shape.summed[i].stride;
    return AsPair(exists ? at[index * last_stride] : Term{});
  };
  AwaitPredecessor();
  AdmitSuccessor();

  double2 sum{};
#pragma unroll 1
  for (int i = args.shares ? thread / kShared : 0; i < count; i += 4 * sharers) {
    const auto a = term(i), b = term(i + sharers), c = term(i + 2 * sharers),
               d = term(i + 3 * sharers);
    sum.x += (a.x + b.x) + (c.x + d.x);
    sum.y += (a.y + b.y) + (c.y + d.y);
  }
  const auto merge_warp = [&] {
    for (int distance = kShared; distance < kWarp; distance *= 2) {
      sum.x += __shfl_xor_sync(kAllLanes, sum.x, distance);
      sum.y += __shfl_xor_sync(kAllLanes, sum.y, distance);
    }
  };
  if (args.shares) merge_warp();
  if (args.shares && Threads() > kWarp) {
    if (thread % kWarp < kShared) warps[thread / kWarp][thread % kShared] = sum;
    __syncthreads();
    if (thread >= kWarp) return;
    sum = {};
#pragma unroll 1
    for (int warp = thread / kShared; warp < Threads() / kWarp; warp += kWarp / kShared) {
      sum.x += warps[warp][thread % kShared].x;
      sum.y += warps[warp][thread % kShared].y;
    }
    merge_warp();
  }
  if ((args.shares && thread >= kShared) || output >= shape.outputs) return;
  if (args.firsts != nullptr) args.firsts[out_offset] = static_cast<float>(sum.x);
  if (args.seconds != nullptr) args.seconds[out_offset] = static_cast<float>(sum.y);
}

template <typename Term>
__global__ void __launch_bounds__(1024) ParameterSum(const __grid_constant__ SumArgs args) {
  AddUp<Term>(args, static_cast<int>(blockIdx.x));
}

template <typename Term>
__global__ void __launch_bounds__(1024) TwoParameterSums(const __grid_constant__ SumArgs pairs,
                                                         const __grid_constant__ SumArgs floats) {
  const int block = static_cast<int>(blockIdx.x);
  if (block < pairs.blocks) {
    AddUp<Term>(pairs, block);
  } else {
    AddUp<float>(floats, block - pairs.blocks);
  }
}

template <typename Term>
const void* PairKernel(bool two_sums) {
  return two_sums ? EntryPoint(TwoParameterSums<Term>) : EntryPoint(ParameterSum<Term>);
}

}  // namespace

const void* SumKernel(SumTerm term, bool two_sums) {
  if (term == SumTerm::kFloat) return EntryPoint(ParameterSum<float>);
  return term == SumTerm::kFloatPair ? PairKernel<float2>(two_sums) : PairKernel<double2>(two_sums);
}

}  // namespace normd::internal
