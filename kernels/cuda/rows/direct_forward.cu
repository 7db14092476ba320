// Forward for rows of whole packets that fit a block's registers. A block takes its rows once and
// ends, so there is no pipeline to fill or drain, and the hardware evens out the load.
//
// Under kAcross a row runs down a column of the tensor, and neighbouring threads take neighbouring
// rows. They move one element at a time, which suits a small tensor whose lines are not aligned.

#include "kernels/cuda/rows/row.cuh"

namespace normd::internal {
namespace {

// The parameters of one packet, whose load has been started.
template <typename V>
class PendingParameters {
 public:
  NORMD_DEVICE void Ask(const SmallOperand& operand, int offset) {
    if (!V::Always(kOwnParameters) && (V::Always(kFloatParameters) || operand.element_bytes == 4)) {
      LoadAs<uint32_t>(operand, offset);
    } else {
      LoadAs<uint16_t>(operand, offset);
    }
  }

  NORMD_DEVICE void Get(const SmallOperand& operand, float (&values)[V::kElements]) const {
    WithParameterType<V>(operand, [&]<typename T>(T) {
      Packet<T, V::kElements> packet;
#pragma unroll
      for (int i = 0; i < packet.kWords; ++i) packet.word[i] = word_[i];
      packet.Unpack(values);
    });
  }

 private:
  template <typename Bits>
  NORMD_DEVICE void LoadAs(const SmallOperand& operand, int offset) {
    using Whole = Packet<Bits, V::kElements>;
    const Bits* from = static_cast<const Bits*>(operand.data) + offset;
    if constexpr (V::Can(kEdges)) {
#pragma unroll
      for (int i = 0; i < Whole::kWords; ++i)
        word_[i] = sizeof(Bits) == 4 ? from[i] : from[2 * i] | uint32_t{from[2 * i + 1]} << 16;
    } else {
      const Whole packet = *reinterpret_cast<const Whole*>(from);
#pragma unroll
      for (int i = 0; i < Whole::kWords; ++i) word_[i] = packet.word[i];
    }
  }

  uint32_t word_[V::kElements];
};

// The inputs are in registers already, so this only stores.
template <typename V>
struct DirectStep {
  const Operation& op;
  int64_t offset;
  int pitch;

  NORMD_DEVICE void Read(Operand /*input*/, float (& /*values*/)[V::kElements]) const {
    static_assert(!V::Can(kResidual));
  }
  NORMD_DEVICE void Store(Operand output, const float (&values)[V::kElements]) const {
    Mover<V>::Store(op, output, offset, kFullMask<V::kElements>, values, pitch);
  }
};

// This is all that RMS norm needs of a row.
struct Squares {
  float scaled;  // Times kSquareScale.

  NORMD_DEVICE Squares MergeLanes(int shift) const {
    Squares total = *this;
    AddLanes(shift, total.scaled);
    return total;
  }
};

// As MergeRowInBlock, under kAcross. The spare place in each row keeps it off the others' banks.
NORMD_DEVICE Moments MergeAcross(const RowsArgs& args, int row, int lane, const Moments& own) {
  const int lanes = args.threads_per_row.value;
  const auto place = [&](int of, int index) {
    return SharedAt<Moments>(0) + of * (lanes + 1) + index;
  };
  *place(row, lane) = own;
  __syncthreads();
  MergeMany<Moments>(
      args.lane_shift, args.rows_per_step.value, lanes,
      [&](int of, int index) { return *place(of, index); },
      [&](int of, int merger, const Moments& total) {
        if (merger == 0) *place(of, lanes) = total;
      });
  __syncthreads();
  return *place(row, lanes);
}

template <typename V, int kPackets>
__global__ void __maxnreg__(RegistersFor(DirectResidentThreads(V::Row(), kPackets)))
    DirectForward(const __grid_constant__ RowsArgs args) {
  using Move = Mover<V>;
  constexpr int kElements = V::kElements;
  constexpr bool kLoadsAhead = kPackets <= kDirectFewPackets && !V::Always(kAcross);
  const Operation& op = args.op;
  const bool across = V::Has(op, kAcross);
  const int pitch = across ? args.pitch : 1;
  int row = static_cast<int>(threadIdx.x), lane = row;
  if (across) {
    row = args.rows_per_step.Peel(lane);
  } else {
    lane = args.threads_per_row.Peel(row);
  }
  const int statistic = static_cast<int>(blockIdx.x) * args.rows_per_step.value + row;
  const int width = statistic < args.rows ? args.width : 0;
  const auto column = [&](int k) { return (lane + k * args.threads_per_row.value) * kElements; };
  const auto for_each_packet = [&](const auto& visit) {
#pragma unroll
    for (int k = 0; k < kPackets; ++k) {
      if (column(k) >= width) break;
      visit(k);
    }
  };

  const auto load_row = [&](Operand input, RawPacket(&packets)[kPackets]) {
    const int64_t start = RowStart<V>(args, input, statistic);
    Move::WithBits(op, input, [&]<typename Bits>(Bits) {
      const Bits* data = static_cast<const Bits*>(op[input].data);
      const Bits* first = data + start;
#pragma unroll
      for (int k = 0; k < kPackets; ++k) {
        const Bits* from = first + column(k) * pitch;
        // A branch would make single elements wait for those before it.
        if (V::Always(kAcross)) {
          packets[k] = Move::Load(column(k) < width ? from : data, pitch);
        } else if (column(k) < width) {
          packets[k] = Move::Load(from, pitch);
        }
      }
    });
  };
  Enter(op);
  RawPacket x[kPackets], addend[kPackets];
  load_row(kX, x);
  if (V::Has(op, kAddend)) load_row(kAddend, addend);

  PendingParameters<V> scales[kPackets], biases[kPackets];
  const Position at(op, statistic, 0);
  const int first_scale = V::Has(op, kStrided) ? at.In(op.scale) : 0;
  const int first_bias = V::Has(op, kStrided) ? at.In(op.bias) : 0;
  const auto ask = [&](int k) {
    if (V::Has(op, kScale)) scales[k].Ask(op.scale, first_scale + column(k));
    if (V::Has(op, kBias)) biases[k].Ask(op.bias, first_bias + column(k));
  };
  if (kLoadsAhead) for_each_packet(ask);
  // Under kAcross many threads share each parameter, and none should wait for it after the merge.
  float2* table = SharedAt<float2>(args.rows_per_step.value * (args.threads_per_row.value + 1) *
                                   int{sizeof(Moments)});
#pragma unroll 2
  for (int i = static_cast<int>(threadIdx.x); V::Always(kAcross) && i < args.width;
       i += Threads()) {
    const Pending scale(op.scale, i), bias(op.bias, i);
    const float plain = scale.Get(op.scale, 1.0F);
    table[i] = {V::Has(op, kScaleOffset) ? plain + op.scale_offset : plain, bias.Get(op.bias)};
  }

  // Converted packets would take twice the registers, so they are converted again later.
  const auto reduce = [&](const auto& add) {
    for_each_packet([&](int k) {
      if (V::Has(op, kAddend)) Move::AddRaw(op, addend[k], x[k]);
      float values[kElements];
      Move::Unpack(op, kX, x[k], values);
      add(k, values);
#pragma unroll
      for (uint32_t& word : x[k].word) OptimizationBarrier(word);
    });
  };
  float mean = 0, spread;
  if (V::Has(op, kCentered) || across) {
    RowMoments<V::kTypes> moments;
    reduce([&](int k, const float(&values)[kElements]) {
      if (k == 0) moments.SetPivot(values);
      moments.Add(values, kElements);
    });
    const Moments total =
        across ? MergeAcross(args, row, lane, moments.Result())
               : MergeRowInBlock(args, row, lane, SharedAt<Moments>(0), moments.Result());
    if (V::Has(op, kCentered)) mean = total.mean;
    spread = total.Spread(op);
  } else {
    RowMoments<V::kTypes> about_zero;
    reduce([&](int /*k*/, const float(&values)[kElements]) { about_zero.Add(values, kElements); });
    const Squares own{about_zero.scaled_squares()};
    spread = MergeRowInBlock(args, row, lane, SharedAt<Squares>(0), own).scaled *
             (op.share * (1 / kSquareScale));
  }
  const float unit = Move::Unit(op);
  const float inv_variance = FastInverseDeviation(spread * unit * unit, op.epsilon);

  const int64_t out_start = RowStart<V>(args, kY, statistic);
  for_each_packet([&](int k) {
    float values[kElements], scale[kElements], bias[kElements];
    if constexpr (V::Always(kAcross)) {
#pragma unroll
      for (int j = 0; j < kElements; j += 2) {
        const auto two = *reinterpret_cast<const float4*>(table + column(k) + j);
        scale[j] = two.x, bias[j] = two.y, scale[j + 1] = two.z, bias[j + 1] = two.w;
      }
    } else {
      if (!kLoadsAhead) ask(k);
      Blank(0, 1, scale);
      Blank(0, 0, bias);
      if (V::Has(op, kScale)) scales[k].Get(op.scale, scale);
      if (V::Has(op, kBias)) biases[k].Get(op.bias, bias);
#pragma unroll
      for (int j = 0; j < kElements && V::Has(op, kScaleOffset); ++j) scale[j] += op.scale_offset;
    }
    Move::Unpack(op, kX, x[k], values);
    const DirectStep<V> step{op, out_start + column(k) * pitch, pitch};
    WriteForward<V>(op, step, values, mean, inv_variance * unit, scale, bias);
  });
  if (lane == 0 && width > 0) PutStatistics<V>(op, statistic, mean * unit, inv_variance);
}

}  // namespace

const KernelList& DirectKernels() {
  return ListKernels<kDirectVariants>([]<typename V>(V, auto add) {
    add(2, DirectForward<V, 2>);
    add(4, DirectForward<V, 4>);
    if constexpr (DirectMostPackets(V::Row(), V::kTypes) == 8) add(8, DirectForward<V, 8>);
  });
}

}  // namespace normd::internal
