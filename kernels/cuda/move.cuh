// The one load step and the one store step, which every tuned kernel uses to move the tensors that
// have the shape of x. Arithmetic is always float32, so only these steps know a tensor's type.

#ifndef KERNELS_CUDA_MOVE_CUH_
#define KERNELS_CUDA_MOVE_CUH_

#include "kernels/cuda/kernel_list.h"
#include "kernels/cuda/packet.cuh"
#include "kernels/cuda/small_operands.cuh"

namespace normd::internal {

// An unsigned integer of the size of T.
template <typename T>
using BitsOf = std::conditional_t<sizeof(T) == 4, uint32_t,
                                  std::conditional_t<sizeof(T) == 2, uint16_t, uint8_t>>;

// A place for one packet of each input in shared memory.
using Slot = uint32_t;

// A packet in registers, not yet converted. A narrow type leaves the last words unused.
struct RawPacket {
  uint32_t word[4];
};

// Without kEdges, it leaves out the code for edges and misaligned addresses.
template <typename V>
class Mover {
  static constexpr Types kTypes = V::kTypes;
  static constexpr int kElements = V::kElements;
  static constexpr bool kMixed = kTypes == Types::kMixed;
  static constexpr bool kAutocasts = V::Always(kFloatX) || V::Always(kFloatY);
  static constexpr bool kPlain = !V::Can(kEdges);

 public:
  using In = std::conditional_t<
      kTypes == Types::kFloat32, float,
      std::conditional_t<kTypes == Types::kBFloat16, __nv_bfloat16,
                         std::conditional_t<kTypes == Types::kInt8, int8_t, __half>>>;
  using Values = float[kElements];

  // Each thread's slot is this far from its neighbour's. Where all packets have one size a slot is
  // an address, and otherwise it counts packets.
  static constexpr int kSlotPitch = kMixed ? 1 : sizeof(Packet<In, kElements>);

  NORMD_DEVICE static Slot SlotAt(uint32_t index) {
    return kMixed ? index : AddressOf(SharedAt<char>(index * kSlotPitch));
  }
  NORMD_DEVICE static Slot FirstSlot() { return SlotAt(threadIdx.x); }

  // Starts to copy the packet at `offset` of an input into its slot.
  NORMD_DEVICE static void Fetch(const Operation& op, Operand input, int64_t offset, Slot slot,
                                 bool last_use) {
    FetchFrom(op[input].data, op, input, offset, slot, last_use);
  }

  NORMD_DEVICE static void FetchFrom(const void* data, const Operation& op, Operand input,
                                     int64_t offset, Slot slot, bool last_use) {
    WithBits(op, input, [&]<typename Bits>(Bits) {
      const SharedAddress to = Locate<Bits>(op[input], slot);
      const Bits* from = static_cast<const Bits*>(data) + offset;
      if (kPlain || offset <= op.last_whole_packet) {
        CopyAsync<sizeof(Bits) * kElements>(to, from, last_use);
      } else {
#pragma unroll 1
        for (int j = 0; j < kElements && offset + j < op.elements; ++j)
          static_cast<Bits*>(__cvta_shared_to_generic(to))[j] = from[j];
      }
    });
  }

  NORMD_DEVICE static void Read(const Operation& op, Operand input, Slot slot, Values& values) {
    WithType(op, input, [&]<typename T>(T) { Shared<T>(op[input], slot).Unpack(values); });
  }

  // Reads x + addend, rounded to the type of x.
  NORMD_DEVICE static void ReadSum(const Operation& op, Slot slot, Slot addend_slot,
                                   Values& values) {
    WithType(op, kX, [&]<typename T>(T) {
      Packet<T, kElements> x = Shared<T>(op[kX], slot);
      if (V::Has(op, kAddend) || V::Has(op, kSmallAddend))
        AddTo(x, op, [&]<typename A>(A) { return Shared<A>(op[kAddend], addend_slot); });
      x.Unpack(values);
    });
  }

  // Likewise for packets in registers.
  NORMD_DEVICE static void AddRaw(const Operation& op, const RawPacket& addend, RawPacket& x) {
    WithType(op, kX, [&]<typename T>(T) {
      Packet<T, kElements> sum = Typed<T>(x);
      AddTo(sum, op, [&]<typename A>(A) { return Typed<A>(addend); });
#pragma unroll
      for (int i = 0; i < sum.kWords; ++i) x.word[i] = sum.word[i];
    });
  }

  NORMD_DEVICE static void Unpack(const Operation& op, Operand input, const RawPacket& raw,
                                  Values& values) {
    WithType(op, input, [&]<typename T>(T) { Typed<T>(raw).Unpack(values); });
  }

  // Writes the elements that `mask` names, `pitch` apart. Streaming stores leave L2 to the inputs
  // that will be read again.
  NORMD_DEVICE static void Store(const Operation& op, Operand output, int64_t offset, uint32_t mask,
                                 const Values& values, int pitch = 1) {
    WithType(op, output, [&]<typename T>(T) {
      Values scaled;
#pragma unroll
      for (int j = 0; j < kElements; ++j)
        scaled[j] = sizeof(T) == 1 ? values[j] * op.out_multiplier : values[j];
      const auto packet = Packet<T, kElements>::Pack(scaled);
      const auto& word = packet.word;
      BitsOf<T>* to = static_cast<BitsOf<T>*>(op[output].data) + offset;
      const bool whole = kPlain || (mask == kFullMask<kElements> && op.last_whole_packet >= 0);
      if (!whole || V::Always(kAcross) || pitch != 1) {
        constexpr int kPerWord = 4 / sizeof(T);
#pragma unroll
        for (int j = 0; j < kElements; ++j) {
          const uint32_t bits = word[j / kPerWord] >> (j % kPerWord * 8 * sizeof(T));
          if (mask >> j & 1) to[j * pitch] = static_cast<BitsOf<T>>(bits);
        }
      } else if constexpr (packet.kWords == 4) {
        __stcs(reinterpret_cast<uint4*>(to), make_uint4(word[0], word[1], word[2], word[3]));
      } else if constexpr (packet.kWords == 2) {
        __stcs(reinterpret_cast<uint2*>(to), make_uint2(word[0], word[1]));
      } else {
        __stcs(reinterpret_cast<uint32_t*>(to), word[0]);
      }
    });
  }

  // Puts other values in the place of a float input's packet.
  NORMD_DEVICE static void Replace(const Operation& op, Operand input, Slot slot,
                                   const Values& values) {
    WithType(op, input, [&]<typename T>(T) {
      if constexpr (sizeof(T) > 1)
        StoreShared(Locate<T>(op[input], slot), Packet<T, kElements>::Pack(values).word);
    });
  }

  // Starts to load a whole packet straight into registers. Its elements are `pitch` apart.
  template <typename Bits>
  NORMD_DEVICE static RawPacket Load(const Bits* from, int pitch) {
    if constexpr (!kPlain || V::Can(kAcross)) {
      constexpr int kPerWord = 4 / sizeof(Bits);
      RawPacket raw{};
#pragma unroll
      for (int j = 0; j < kElements; ++j)
        raw.word[j / kPerWord] |= uint32_t{from[j * pitch]} << (j % kPerWord * 8 * sizeof(Bits));
      return raw;
    } else if constexpr (sizeof(Bits) * kElements == 16) {
      const uint4 words = __ldcs(reinterpret_cast<const uint4*>(from));
      return {words.x, words.y, words.z, words.w};
    } else if constexpr (sizeof(Bits) * kElements == 8) {
      const uint2 words = __ldcs(reinterpret_cast<const uint2*>(from));
      return {words.x, words.y};
    } else {
      return {__ldcs(reinterpret_cast<const uint32_t*>(from))};
    }
  }

  // Calls body with an integer of the size of the input's elements.
  template <typename Body>
  NORMD_DEVICE static void WithBits(const Operation& op, Operand input, const Body& body) {
    if constexpr (!kMixed) {
      body(BitsOf<In>());
    } else if (Bytes(op, input) == 4) {
      body(uint32_t());
    } else if (Bytes(op, input) == 2) {
      body(uint16_t());
    } else {
      body(uint8_t());
    }
  }

  // An int8 x stays in whole steps, and this is the size of one.
  NORMD_DEVICE static float Unit(const Operation& op) {
    return kTypes == Types::kInt8 || (kMixed && !kAutocasts) ? op.x_unit : 1;
  }

  // A mean that the launch is given, in those steps.
  NORMD_DEVICE static float InSteps(const Operation& op, const Pending& mean) {
    if (kMixed ? op[kX].dtype != DType::kInt8 : kTypes != Types::kInt8) return mean.Get(op.mean);
    return static_cast<float>(mean.Get<double>(op.mean) / op.x_quant_scale);
  }

 private:
  NORMD_DEVICE static int Bytes(const Operation& op, Operand tensor) {
    if (!kAutocasts) return op[tensor].element_bytes;
    return (tensor == kY || tensor == kDy) == V::Always(kFloatY) ? 4 : 2;
  }

  // Calls body with a value of the tensor's type.
  template <typename Body>
  NORMD_DEVICE static void WithType(const Operation& op, Operand tensor, const Body& body) {
    if constexpr (kTypes == Types::kFloat16ToInt8) {
      tensor == kY ? body(int8_t()) : body(In());
    } else if constexpr (!kMixed) {
      body(In());
    } else if (Bytes(op, tensor) == 4) {
      body(float());
    } else if (Bytes(op, tensor) == 1) {
      body(int8_t());
    } else if (op[tensor].dtype == DType::kFloat16) {
      body(__half());
    } else {
      body(__nv_bfloat16());
    }
  }

  // get(type) gives the addend's packet. Neither it nor x is ever int8.
  template <typename T, typename Get>
  NORMD_DEVICE static void AddTo(Packet<T, kElements>& x, const Operation& op, const Get& get) {
    if constexpr (sizeof(T) > 1) {
      if (!kMixed || kAutocasts || op[kAddend].dtype == op[kX].dtype) return x.Add(get(T()));
      Values sum, addend;
      x.Unpack(sum);
      WithType(op, kAddend, [&](auto type) { get(type).Unpack(addend); });
#pragma unroll
      for (int j = 0; j < kElements; ++j) sum[j] += addend[j];
      x = x.Pack(sum);
    }
  }

  template <typename T>
  NORMD_DEVICE static SharedAddress Locate(const FullOperand& input, Slot slot) {
    if (!kMixed) return slot + input.shared_offset;
    return SharedBase() + input.shared_offset + slot * static_cast<uint32_t>(kElements * sizeof(T));
  }

  template <typename T>
  NORMD_DEVICE static Packet<T, kElements> Shared(const FullOperand& input, Slot slot) {
    Packet<T, kElements> packet;
    LoadShared(Locate<T>(input, slot), packet.word);
    return packet;
  }

  template <typename T>
  NORMD_DEVICE static Packet<T, kElements> Typed(const RawPacket& raw) {
    Packet<T, kElements> packet;
#pragma unroll
    for (int i = 0; i < packet.kWords; ++i) packet.word[i] = raw.word[i];
    return packet;
  }
};

// Whether this block is among the first, which start while the kernel before this one drains.
NORMD_DEVICE bool IsEarly(const Operation& op) {
  return static_cast<int>(blockIdx.x) < op.early_blocks;
}

// An early block calls this before Enter for its first packets, to make use of the wait.
NORMD_DEVICE void PrefetchToL2(const FullOperand& tensor, int64_t offset) {
  Prefetch(static_cast<const char*>(tensor.data) + offset * tensor.element_bytes);
}

// Comes before any read or write of global memory.
NORMD_DEVICE void Enter(const Operation& op) {
  AwaitPredecessor();
  if (op.admits_early) AdmitSuccessor();
}

}  // namespace normd::internal

#endif  // KERNELS_CUDA_MOVE_CUH_
