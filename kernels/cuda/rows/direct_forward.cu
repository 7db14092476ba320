// Forward for rows of whole packets that fit a block's registers. A block takes its rows once and
// ends, so there is no pipeline to fill or drain, and the hardware evens out the load.

#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/pick.h"
#include "kernels/cuda/rows/row.cuh"

namespace normd::internal {
namespace {

// The parameters of one packet, whose load has been started.
template <int kElements, bool kPlain>
class PendingParameters {
 public:
  PendingParameters() = default;

  NORMD_DEVICE PendingParameters(const SmallOperand& operand, int offset) {
    if (operand.element_bytes == 4) LoadAs<float>(operand, offset);
    if (operand.element_bytes == 2) LoadAs<uint16_t>(operand, offset);
  }

  NORMD_DEVICE void Get(const SmallOperand& operand, float (&values)[kElements]) const {
    WithParameterType(operand, [&]<typename T>(T) {
      Packet<T, kElements> packet;
#pragma unroll
      for (int i = 0; i < packet.kWords; ++i) packet.word[i] = word_[i];
      packet.Unpack(values);
    });
  }

 private:
  template <typename T>
  NORMD_DEVICE void LoadAs(const SmallOperand& operand, int offset) {
    const T* from = static_cast<const T*>(operand.data) + offset;
    if constexpr (kPlain) {
      const auto packet = *reinterpret_cast<const Packet<T, kElements>*>(from);
#pragma unroll
      for (int i = 0; i < packet.kWords; ++i) word_[i] = packet.word[i];
    } else {
#pragma unroll
      for (int i = 0; i < static_cast<int>(kElements * sizeof(T) / 4); ++i) {
        if constexpr (sizeof(T) == 4) word_[i] = __float_as_uint(from[i]);
        if constexpr (sizeof(T) == 2) word_[i] = from[2 * i] | uint32_t{from[2 * i + 1]} << 16;
      }
    }
  }

  uint32_t word_[kElements] = {};
};

template <Types kTypes, int kPackets, bool kPlain, bool kAdds>
__global__ void __launch_bounds__(DirectMostThreads(kPackets),
                                  kPlain ? BlocksFor(DirectResidentThreads(kPackets, kAdds),
                                                     DirectMostThreads(kPackets))
                                         : 1) DirectForward(const __grid_constant__ RowsArgs args) {
  using Move = Mover<kTypes, kPlain>;
  constexpr int kElements = Move::kElements;
  constexpr bool kLoadsAhead = kPackets <= kDirectFewPackets;
  const Operation& op = args.op;
  int row = static_cast<int>(threadIdx.x);
  const int lane = args.threads_per_row.Peel(row);
  const int statistic = static_cast<int>(blockIdx.x) * args.rows_per_step + row;
  const int width = statistic < args.rows ? args.width : 0;
  const auto column = [&](int k) { return (lane + k * args.threads_per_row.value) * kElements; };
  const int64_t x_start = RowStart(args, args.x_strides, statistic);
  Enter(op);

  const auto for_each_packet = [&](const auto& visit) {
#pragma unroll
    for (int k = 0; k < kPackets; ++k) {
      if (column(k) >= width) break;
      visit(k);
    }
  };
  const auto load_row = [&](const FullOperand& input, int64_t start,
                            RawPacket(&packets)[kPackets]) {
    Move::LoadEach(input, [&](const auto& load) {
#pragma unroll
      for (int k = 0; k < kPackets; ++k) {
        if (column(k) < width) packets[k] = load(start + column(k));
      }
    });
  };
  RawPacket x[kPackets] = {}, addend[kPackets] = {};
  load_row(op.x, x_start, x);
  if constexpr (kAdds) load_row(op.addend, RowStart(args, args.addend_strides, statistic), addend);
  const Position at(op, statistic, 0);
  using Parameters = PendingParameters<kElements, kPlain>;
  const auto load = [&](const SmallOperand& operand, int k) {
    return Parameters(operand, at.In(operand) + column(k));
  };
  Parameters scale[kPackets], bias[kPackets];
  if constexpr (kLoadsAhead) {
    for_each_packet([&](int k) {
      scale[k] = load(op.scale, k);
      bias[k] = load(op.bias, k);
    });
  }

  if constexpr (kAdds) for_each_packet([&](int k) { Move::AddRaw(op, addend[k], x[k]); });

  RowMoments<kTypes> moments;
  float count = 0;
  // Packets of four are converted once, in place. Those of eight would take twice the registers.
  constexpr bool kConvertsOnce = kElements == 4;
  float converted[kPackets][kElements];
  const auto unpack = [&](int k) {
    Move::UnpackEach(op.x, [&](const auto& own) { own(x[k], converted[k]); });
  };
  if constexpr (kConvertsOnce) {
    Move::UnpackEach(op.x, [&](const auto& own) {
#pragma unroll
      for (int k = 0; k < kPackets; ++k) own(x[k], converted[k]);
    });
  }
  for_each_packet([&](int k) {
    if (!kConvertsOnce) unpack(k);
    if (kAdds && op.sum.data != nullptr) {
      Move::Store(op, op.sum, RowStart(args, args.out_strides, statistic) + column(k),
                  kFullMask<kElements>, converted[k]);
    }
    if (k == 0) moments.SetPivot(converted[k]);
    moments.Add(converted[k]);
    count += kElements;
#pragma unroll
    for (int i = 0; i < 4 && !kConvertsOnce; ++i) OptimizationBarrier(x[k].word[i]);
  });
  const Moments total =
      MergeRowInBlock(args, row, lane, SharedAt<Moments>(0), moments.Result(count));
  const float unit = Move::Unit(op);
  const float mean = op.centered ? total.mean : 0;
  const float inv_variance = FastInverseDeviation(total.Spread(op) * unit * unit, op.epsilon);

  const int64_t out_start = RowStart(args, args.out_strides, statistic);
  for_each_packet([&](int k) {
    if (!kConvertsOnce) unpack(k);
    float(&y)[kElements] = converted[k];
    float other[kElements];
#pragma unroll
    for (float& value : y) value = (value - mean) * (inv_variance * unit);
    if (op.scale.data != nullptr) {
      (kLoadsAhead ? scale[k] : load(op.scale, k)).Get(op.scale, other);
#pragma unroll
      for (int j = 0; j < kElements && op.scale_offset != 0; ++j) other[j] += op.scale_offset;
#pragma unroll
      for (int j = 0; j < kElements; ++j) y[j] *= other[j];
    }
    if (op.bias.data != nullptr) {
      (kLoadsAhead ? bias[k] : load(op.bias, k)).Get(op.bias, other);
#pragma unroll
      for (int j = 0; j < kElements; ++j) y[j] += other[j];
    }
    if (op.activation != Activation::kNone) Activate(op, y);
    if (!kConvertsOnce) Move::Store(op, op.out, out_start + column(k), kFullMask<kElements>, y);
  });
  if constexpr (kConvertsOnce) {
    Move::StoreEach(op, op.out, [&](const auto& store) {
      for_each_packet(
          [&](int k) { store(out_start + column(k), kFullMask<kElements>, converted[k]); });
    });
  }
  if (lane != 0 || width == 0) return;
  Put(op.mean_out, at, mean * unit);
  Put(op.inv_variance_out, at, inv_variance);
}

}  // namespace

const void* DirectForwardKernel(Types types, int packets_per_thread, bool plain, bool adds) {
  return PickTypes(types, [&]<typename T>(T) {
    return PickBool(plain, [&]<typename P>(P) {
      return PickBool(adds, [&]<typename A>(A) {
        constexpr int kMost = DirectMostPackets(T::value, A::value);
        return PickAmong<kDirectFewPackets, 2 * kDirectFewPackets, kMost>(
            DirectKernelPackets(packets_per_thread), []<typename N>(N) {
              return EntryPoint(DirectForward<T::value, N::value, P::value, A::value>);
            });
      });
    });
  });
}

}  // namespace normd::internal
