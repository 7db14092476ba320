// Forward for small channels-last groups, where the time is the length of the
// instruction path and not the bytes. A block takes one statistic, and no packet
// straddles a group, so a thread has one sum and nothing is transposed. Spare
// multiprocessors each find the statistic again, and share out the writing.

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/slab/args.h"

namespace normd::internal {
namespace {

template <typename V>
__global__ void __launch_bounds__(kMaxThreads, 2)
    SlabForward(const __grid_constant__ SlabArgs args) {
  using Move = Mover<V>;
  constexpr int kElements = V::kElements;
  constexpr uint32_t kMask = kFullMask<kElements>;
  const Operation& op = args.op;
  const int thread = static_cast<int>(threadIdx.x);
  int statistic = static_cast<int>(blockIdx.x);
  const int writer = args.writers.Peel(statistic);
  int outer = statistic;
  const int group = args.groups.Peel(outer);
  int row = thread;
  const int column = args.threads_per_row.Peel(row) * kElements;
  const int steps = row < args.rows_per_step.value
                        ? args.rows_per_step.Divide(args.rows - row + args.rows_per_step.value - 1)
                        : 0;
  const int64_t first =
      (int64_t{outer} * args.rows + row) * args.row_pitch + group * args.depth + column;
  const Slot slots = Move::FirstSlot();
  const int slot_pitch = Threads() * Move::kSlotPitch;
  float* scales = SharedAt<float>(args.table);
  float* biases = scales + args.depth;

  Enter(op);
#pragma unroll 1
  for (int i = 0; i < steps; ++i)
    Move::Fetch(op, kX, first + i * args.step_pitch, slots + i * slot_pitch, true);
  CommitCopies();
  // The addend has the type of x, and each thread loads the packet of its own columns.
  using Bits = std::conditional_t<kElements == 4, uint32_t, uint16_t>;
  Bits addend[kElements];
  if (V::Has(op, kSmallAddend)) {
    const Bits* from = static_cast<const Bits*>(op.small_addend.data) +
                       Position(op, statistic, column).In(op.small_addend);
#pragma unroll
    for (int j = 0; j < kElements; ++j) addend[j] = from[j * op.small_addend.depth_stride];
  }
  // The last threads have the fewest steps.
#pragma unroll 1
  for (int channel = Threads() - 1 - thread; channel < args.depth; channel += Threads()) {
    const Position at(op, statistic, channel);
    const Pending scale(op.scale, at);
    const Pending bias(op.bias, at);
    scales[channel] = ScaleFrom(op, scale);
    biases[channel] = bias.Get(op.bias);
  }
  // These addresses are worked out while x is on its way.
  const bool reports = thread == Threads() - 1 && writer == 0;
  const Position own(op, statistic, 0);
  int mean_offset = own.In(op.mean_out), inv_variance_offset = own.In(op.inv_variance_out);
  OptimizationBarrier(mean_offset);
  OptimizationBarrier(inv_variance_offset);
  AwaitCopies<0>();
  if (V::Has(op, kSmallAddend)) {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      words[i] = kElements == 4
                     ? addend[i]
                     : addend[2 * i % kElements] | uint32_t{addend[(2 * i + 1) % kElements]} << 16;
    StoreShared(slots + op[kAddend].shared_offset, words);
  }

  MomentSum<V::kTypes, 1> sum;
#pragma unroll 1
  for (int i = 0; i < steps; ++i) {
    float x[kElements];
    Move::ReadSum(op, slots + i * slot_pitch, slots, x);
    sum.Add(x, kMask);
  }
  Moments* warps = SharedAt<Moments>(args.partials);
  const Moments partial = sum.Result(0).MergeLanes(5);
  if (thread % kWarp == 0) warps[thread / kWarp] = partial;
  __syncthreads();
  // Every warp merges for itself, which saves a second barrier.
  const int source = thread % (kMaxThreads / kWarp);
  const Moments total = (source * kWarp < Threads() ? warps[source] : Moments{}).MergeLanes(4);
  const float mean = V::Has(op, kCentered) ? total.mean : 0;
  const float inv_variance = FastInverseDeviation(total.Spread(op), op.epsilon);
  if (reports) {
    Put(op.mean_out, mean_offset, total.mean);
    Put(op.inv_variance_out, inv_variance_offset, inv_variance);
  }

  float gain[kElements], bias[kElements];
  reinterpret_cast<const Packet<float, kElements>*>(scales + column)->Unpack(gain);
  reinterpret_cast<const Packet<float, kElements>*>(biases + column)->Unpack(bias);
#pragma unroll
  for (float& value : gain) value *= inv_variance;
#pragma unroll 1
  for (int i = writer; i < steps; i += args.writers.value) {
    float x[kElements];
    Move::ReadSum(op, slots + i * slot_pitch, slots, x);
    const StagedStep<V> step{op, slots + i * slot_pitch, first + i * args.step_pitch, kMask};
    WriteForward<V>(op, step, x, mean, 1.0F, gain, bias);
  }
}

}  // namespace

const KernelList& SlabKernels() {
  return ListKernels<kSlabVariants>([]<typename V>(V, auto add) { add(0, SlabForward<V>); });
}

}  // namespace normd::internal
