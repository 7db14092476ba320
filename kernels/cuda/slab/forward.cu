// Forward for small channels-last groups, where the time is the length of the
// instruction path and not the bytes. A block takes one statistic, and no packet
// straddles a group, so a thread has one sum and nothing is transposed. Spare
// multiprocessors each find the statistic again, and share out the writing.

#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/small_operands.cuh"
#include "kernels/general/formulas.h"

namespace normd::internal {
namespace {

template <typename T, bool kPlain>
__global__ void __launch_bounds__(kMaxThreads, 2)
    SlabForward(const __grid_constant__ WalkArgs args) {
  constexpr int kElements = kPacketElements<T>;
  constexpr uint32_t kMask = kFullMask<kElements>;
  const Tiling& t = args.tiling;
  const int thread = static_cast<int>(threadIdx.x);
  int statistic = static_cast<int>(blockIdx.x);
  const int split = args.splits.Peel(statistic);
  int outer = statistic;
  const int group = args.units.Peel(outer);
  int row = thread;
  const int column = args.lanes.Peel(row) * kElements;
  const int steps =
      row < t.rows_per_step ? args.rows_per_step.Divide(args.total - row + t.rows_per_step - 1) : 0;
  const int64_t first = (int64_t{outer} * args.total + row) * args.pitch + group * t.width + column;
  const SharedAddress slots = AddressOf(SharedAt<Packet<T>>(0) + thread);
  const int slot_bytes = t.threads * static_cast<int>(sizeof(Packet<T>));
  float* scales = SharedAt<float>(t.shared.table);
  float* biases = scales + t.width;

#pragma unroll 1
  for (int i = 0; IsEarly(args) && i < min(steps, kEarlySteps); ++i)
    Anticipate<T>(args, first + i * args.step_pitch);
  AwaitPredecessor();
  if (t.admits_early) AdmitSuccessor();
#pragma unroll 1
  for (int i = 0; i < steps; ++i)
    Fetch<T, kPlain>(args, args.x, first + i * args.step_pitch, slots + i * slot_bytes, true);
  CommitCopies();
#pragma unroll 1
  for (int channel = thread; channel < t.width; channel += t.threads) {
    const Position at(args, statistic, channel);
    const Pending scale(args.scale, at.In(args.scale));
    const Pending bias(args.bias, at.In(args.bias));
    scales[channel] = scale.Get(args.scale, 1.0F);
    biases[channel] = bias.Get(args.bias);
  }
  AwaitCopies<0>();

  MomentSum<T, 1> sum;
#pragma unroll 1
  for (int i = 0; i < steps; ++i) {
    float x[kElements];
    Read<T>(slots + i * slot_bytes, x);
    sum.Add(x, kMask);
  }
  Moments* warps = SharedAt<Moments>(t.shared.partials);
  const Moments own = sum.Result(0).MergeLanes(5);
  if (thread % kWarp == 0) warps[thread / kWarp] = own;
  __syncthreads();
  // Every warp merges for itself, which saves a second barrier.
  const int source = thread % (kMaxThreads / kWarp);
  const Moments total = (source * kWarp < t.threads ? warps[source] : Moments{}).MergeLanes(4);
  const float mean = args.centered ? total.mean : 0;
  const float inv_variance = FastInverseDeviation(total.Spread(args), args.epsilon);

  float gain[kElements], bias[kElements];
  reinterpret_cast<const Packet<float, kElements>*>(scales + column)->Unpack(gain);
  reinterpret_cast<const Packet<float, kElements>*>(biases + column)->Unpack(bias);
#pragma unroll
  for (float& value : gain) value *= inv_variance;
#pragma unroll 1
  for (int i = split; i < steps; i += t.splits) {
    float y[kElements];
    Read<T>(slots + i * slot_bytes, y);
#pragma unroll
    for (int j = 0; j < kElements; ++j) y[j] = fmaf(y[j] - mean, gain[j], bias[j]);
    Activate(args, y);
    Store<T, kPlain>(args, args.out, first + i * args.step_pitch, kMask, y);
  }
  if (thread != t.threads - 1 || split != 0) return;
  const Position at(args, statistic, 0);
  Put(args.mean_out, at, total.mean);
  Put(args.inv_variance_out, at, inv_variance);
}

template <typename T>
const void* Pick(bool plain) {
  return reinterpret_cast<const void*>(plain ? SlabForward<T, true> : SlabForward<T, false>);
}

}  // namespace

const void* SlabForwardKernel(DType dtype, bool plain) {
  switch (dtype) {
    case DType::kFloat32:
      return Pick<float>(plain);
    case DType::kFloat16:
      return Pick<__half>(plain);
    case DType::kBFloat16:
      return Pick<__nv_bfloat16>(plain);
    default:
      return nullptr;
  }
}

}  // namespace normd::internal
