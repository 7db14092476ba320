// dscale and dbias of the rows walk, from a second reading of x and dy. With
// few rows that moves less than the blocks' partial sums would.

#include "kernels/cuda/kernel_list.h"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/rows/args.h"
#include "kernels/cuda/small_operands.cuh"

namespace normd::internal {
namespace {

struct alignas(8) Statistic32 {
  float mean;
  float inv_variance;
};

// A warp's lanes take neighbouring columns, and the warps share the rows.
template <typename T>
__global__ void __launch_bounds__(kMaxThreads, 2) ColumnSum(const __grid_constant__ RowsArgs args) {
  constexpr int kWarps = kMaxThreads / kWarp;
  __shared__ Statistic32 statistics[kMaxRereadRows];
  __shared__ Sums partials[kWarps][kWarp];
  const Operation& op = args.op;
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  const int warp = static_cast<int>(threadIdx.x / kWarp);
  const int column = static_cast<int>(blockIdx.x) * kWarp + lane;
  const int width = args.width;
  // It reads nothing that the kernel before it writes, and that kernel admits
  // it only after its own wait. So this one waits last, just to end after it.
  for (int row = static_cast<int>(threadIdx.x); row < args.rows; row += kMaxThreads) {
    const Position at(op, row, 0);
    const Pending mean(op.mean, at);
    const Pending spread(op.inv_variance, at);
    statistics[row] = {mean.Get(op.mean), spread.Get(op.inv_variance)};
  }
  __syncthreads();

  const T* x = static_cast<const T*>(op[kX].data) + min(column, width - 1);
  const T* dy = static_cast<const T*>(op[kDy].data) + min(column, width - 1);
  Sums own{};
#pragma unroll 8
  for (int row = warp; row < args.rows; row += kWarps) {
    const auto gradient = static_cast<float>(dy[row * width]);
    const Statistic32 statistic = statistics[row];
    const float x_hat =
        (static_cast<float>(x[row * width]) - statistic.mean) * statistic.inv_variance;
    own = {own.gradient + gradient, fmaf(gradient, x_hat, own.moment)};
  }
  partials[warp][lane] = own;
  AwaitPredecessor();
  __syncthreads();
  if (warp != 0 || column >= width) return;
  Sums::Merger merger;
#pragma unroll
  for (const auto& partial : partials) merger.Add(partial[lane]);
  const Position at(op, 0, column);
  Put(op.dscale, at, merger.moment);
  Put(op.dbias, at, merger.gradient);
}

}  // namespace

const void* ColumnSumKernel(Types types) {
  if (types == Types::kFloat32) return EntryPoint(ColumnSum<float>);
  if (types == Types::kFloat16) return EntryPoint(ColumnSum<__half>);
  return types == Types::kBFloat16 ? EntryPoint(ColumnSum<__nv_bfloat16>) : nullptr;
}

}  // namespace normd::internal
