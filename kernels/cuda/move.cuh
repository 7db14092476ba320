// The one load step and the one store step, which every tuned kernel uses to move the tensors that
// have the shape of x. Arithmetic is always float32, so only these steps know a tensor's type.

#ifndef KERNELS_CUDA_MOVE_CUH_
#define KERNELS_CUDA_MOVE_CUH_

#include "kernels/cuda/packet.cuh"
#include "kernels/cuda/small_operands.cuh"

namespace normd::internal {

// An unsigned integer of the size of T.
template <typename T>
using BitsOf = std::conditional_t<sizeof(T) == 4, uint32_t,
                                  std::conditional_t<sizeof(T) == 2, uint16_t, uint8_t>>;

// A place for one packet of each input in shared memory.
using Slot = uint32_t;

// A plain kernel leaves out the code for edges and misaligned addresses, and gives the same bits as
// the other.
template <Types kTypes, bool kPlain>
class Mover {
  using In = std::conditional_t<
      kTypes == Types::kFloat32, float,
      std::conditional_t<kTypes == Types::kBFloat16, __nv_bfloat16,
                         std::conditional_t<kTypes == Types::kInt8, int8_t, __half>>>;
  using Out = std::conditional_t<kTypes == Types::kFloat16ToInt8, int8_t, In>;

 public:
  static constexpr int kElements = PacketElements(kTypes);
  using Values = float[kElements];

  // Each thread's slot is this far from its neighbour's.
  static constexpr int kSlotPitch = sizeof(Packet<In, kElements>);

  NORMD_DEVICE static Slot FirstSlot() {
    return AddressOf(SharedAt<char>(threadIdx.x * kSlotPitch));
  }

  NORMD_DEVICE static SharedAddress Locate(const FullOperand& input, Slot slot) {
    return slot + input.shared_offset;
  }

  // Starts to copy the packet at `offset` of an input into its slot.
  NORMD_DEVICE static void Fetch(const Operation& op, const FullOperand& input, int64_t offset,
                                 Slot slot, bool last_use) {
    FetchAs<In>(op, input.data, offset, Locate(input, slot), last_use);
  }

  NORMD_DEVICE static void Read(const FullOperand& input, Slot slot, Values& values) {
    Packet<In, kElements> packet;
    LoadShared(Locate(input, slot), packet.word);
    packet.Unpack(values);
  }

  NORMD_DEVICE static void AddResidual(const Operation& op, Slot slot, Values& z) {
    Values residual;
    Read(op.residual, slot, residual);
#pragma unroll
    for (int j = 0; j < kElements; ++j) z[j] += residual[j];
  }

  // Writes the elements that `mask` names.
  NORMD_DEVICE static void Store(const Operation& op, const FullOperand& output, int64_t offset,
                                 uint32_t mask, const Values& values) {
    StoreAs<Out>(op, output.data, offset, mask, values);
  }

  // Asks L2 for the packet at `offset` of x. Requests go one lane at a time, so the packet that
  // starts a line asks for all of it. This may come before Enter.
  NORMD_DEVICE static void Anticipate(const Operation& op, int64_t offset) {
    const In* packet = static_cast<const In*>(op.x.data) + offset;
    if (reinterpret_cast<uintptr_t>(packet) % kLineBytes == 0 &&
        offset + static_cast<int>(kLineBytes / sizeof(In)) <= op.elements) {
      PrefetchLine(packet);
    }
  }

  // An int8 x stays in whole steps, and this is the size of one.
  NORMD_DEVICE static float Unit(const Operation& op) {
    return kTypes == Types::kInt8 ? static_cast<float>(op.x_quant_scale) : 1;
  }

  // A mean that the launch is given, in those steps.
  NORMD_DEVICE static float InSteps(const Operation& op, const Pending& mean) {
    if (kTypes != Types::kInt8) return mean.Get(op.mean);
    return static_cast<float>(mean.Get<double>(op.mean) / op.x_quant_scale);
  }

 private:
  template <typename T>
  NORMD_DEVICE static void FetchAs(const Operation& op, const void* tensor, int64_t offset,
                                   SharedAddress to, bool last_use) {
    const BitsOf<T>* from = static_cast<const BitsOf<T>*>(tensor) + offset;
    if (kPlain || offset <= op.last_whole_packet) {
      CopyAsync<sizeof(T) * kElements>(to, from, last_use);
    } else {
#pragma unroll 1
      for (int j = 0; j < kElements && offset + j < op.elements; ++j) {
        static_cast<BitsOf<T>*>(__cvta_shared_to_generic(to))[j] = from[j];
      }
    }
  }

  // Streaming stores leave L2 to the inputs that will be read again.
  template <typename T>
  NORMD_DEVICE static void StoreAs(const Operation& op, void* tensor, int64_t offset, uint32_t mask,
                                   const Values& values) {
    Values scaled;
#pragma unroll
    for (int j = 0; j < kElements; ++j)
      scaled[j] = sizeof(T) == 1 ? values[j] * op.out_multiplier : values[j];
    const auto packet = Packet<T, kElements>::Pack(scaled);
    const auto& word = packet.word;
    BitsOf<T>* to = static_cast<BitsOf<T>*>(tensor) + offset;
    if (kPlain || (mask == kFullMask<kElements> && op.last_whole_packet >= 0)) {
      if constexpr (packet.kWords == 4) {
        __stcs(reinterpret_cast<uint4*>(to), make_uint4(word[0], word[1], word[2], word[3]));
      } else {
        __stcs(reinterpret_cast<uint2*>(to), make_uint2(word[0], word[1]));
      }
    } else {
      constexpr int kPerWord = 4 / sizeof(T);
#pragma unroll
      for (int j = 0; j < kElements; ++j) {
        if (mask >> j & 1)
          to[j] = static_cast<BitsOf<T>>(word[j / kPerWord] >> (j % kPerWord * 8 * sizeof(T)));
      }
    }
  }
};

// Whether this block keeps memory busy while the kernel before it drains.
NORMD_DEVICE bool IsEarly(const Operation& op) {
  return static_cast<int>(blockIdx.x) < op.early_blocks;
}

// Comes before any read or write of global memory.
NORMD_DEVICE void Enter(const Operation& op) {
  AwaitPredecessor();
  if (op.admits_early) AdmitSuccessor();
}

}  // namespace normd::internal

#endif  // KERNELS_CUDA_MOVE_CUH_
