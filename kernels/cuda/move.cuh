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

// A packet in registers, not yet converted. A narrow type leaves the last words unused.
struct RawPacket {
  uint32_t word[4];
};

// A plain kernel leaves out the code for edges and misaligned addresses, and gives the same bits as
// the other.
template <Types kTypes, bool kPlain>
class Mover {
  static constexpr bool kMixed = kTypes == Types::kMixed;
  using In = std::conditional_t<
      kTypes == Types::kFloat32, float,
      std::conditional_t<kTypes == Types::kBFloat16, __nv_bfloat16,
                         std::conditional_t<kTypes == Types::kInt8, int8_t, __half>>>;
  using Out = std::conditional_t<kTypes == Types::kFloat16ToInt8, int8_t, In>;

 public:
  static constexpr int kElements = PacketElements(kTypes);
  using Values = float[kElements];

  // Each thread's slot is this far from its neighbour's. Where all packets have one size a slot is
  // an address, and otherwise it counts packets.
  static constexpr int kSlotPitch = kMixed ? 1 : sizeof(Packet<In, kElements>);

  NORMD_DEVICE static Slot SlotAt(uint32_t index) {
    return kMixed ? index : AddressOf(SharedAt<char>(index * kSlotPitch));
  }
  NORMD_DEVICE static Slot FirstSlot() { return SlotAt(threadIdx.x); }

  // Starts to copy the packet at `offset` of an input into its slot.
  NORMD_DEVICE static void Fetch(const Operation& op, const FullOperand& input, int64_t offset,
                                 Slot slot, bool last_use) {
    FetchEach(op, input, last_use, [&](const auto& fetch) { fetch(offset, slot); });
  }

  NORMD_DEVICE static void Read(const FullOperand& input, Slot slot, Values& values) {
    ReadEach(input, [&](const auto& read) { read(slot, values); });
  }

  // Reads x + addend, rounded to the type of x. Without kAnyAddend, both have that type.
  template <bool kAnyAddend = true>
  NORMD_DEVICE static void ReadSum(const Operation& op, Slot slot, Slot addend_slot,
                                   Values& values) {
    if (kMixed && kAnyAddend && op.adds() && op.addend.dtype != op.x.dtype) [[unlikely]] {
      Read(op.x, slot, values);
      Add(op.addend, addend_slot, values);
      WithType<In>(op.x, [&]<typename T>(T) {
        if constexpr (sizeof(T) == 2) Packet<T, kElements>::Pack(values).Unpack(values);
      });
      return;
    }
    WithType<In>(op.x, [&]<typename T>(T) {
      Packet<T, kElements> x, addend;
      LoadShared(Locate<T>(op.x, slot), x.word);
      if constexpr (sizeof(T) > 1) {
        if (op.adds()) {
          LoadShared(Locate<T>(op.addend, addend_slot), addend.word);
          x.Add(addend);
        }
      }
      x.Unpack(values);
    });
  }

  // Likewise for packets in registers.
  NORMD_DEVICE static void AddRaw(const Operation& op, const RawPacket& addend, RawPacket& x) {
    WithType<In>(op.x, [&]<typename T>(T) {
      if constexpr (sizeof(T) > 1) {
        Packet<T, kElements> sum = Typed<T>(x);
        if constexpr (kMixed) {
          Values values, other;
          sum.Unpack(values);
          UnpackEach(op.addend, [&](const auto& unpack) { unpack(addend, other); });
#pragma unroll
          for (int j = 0; j < kElements; ++j) values[j] += other[j];
          sum = sum.Pack(values);
        } else {
          sum.Add(Typed<T>(addend));
        }
#pragma unroll
        for (int i = 0; i < sum.kWords; ++i) x.word[i] = sum.word[i];
      }
    });
  }

  // Writes the elements that `mask` names.
  NORMD_DEVICE static void Store(const Operation& op, const FullOperand& output, int64_t offset,
                                 uint32_t mask, const Values& values) {
    StoreEach(op, output, [&](const auto& store) { store(offset, mask, values); });
  }

  // These three look at the tensor's type once for many packets. Each calls each(move), which calls
  // `move` with the arguments that differ from packet to packet.

  template <typename Each>
  NORMD_DEVICE static void FetchEach(const Operation& op, const FullOperand& input, bool last_use,
                                     const Each& each) {
    WithBits(input, [&]<typename Bits>(Bits) { each(Fetcher<Bits>{op, input, last_use}); });
  }

  template <typename Each>
  NORMD_DEVICE static void ReadEach(const FullOperand& input, const Each& each) {
    WithType<In>(input, [&]<typename T>(T) { each(Reader<T>{input}); });
  }

  template <typename Each>
  NORMD_DEVICE static void StoreEach(const Operation& op, const FullOperand& output,
                                     const Each& each) {
    WithType<Out>(output, [&]<typename T>(T) { each(Storer<T>{op, output}); });
  }

  // Puts other values in the place of a float input's packet.
  NORMD_DEVICE static void Replace(const FullOperand& input, Slot slot, const Values& values) {
    WithType<In>(input, [&]<typename T>(T) {
      if constexpr (sizeof(T) > 1)
        StoreShared(Locate<T>(input, slot), Packet<T, kElements>::Pack(values).word);
    });
  }

  NORMD_DEVICE static void Add(const FullOperand& input, Slot slot, Values& values) {
    Values other;
    Read(input, slot, other);
#pragma unroll
    for (int j = 0; j < kElements; ++j) values[j] += other[j];
  }

  // Starts to load whole packets straight into registers, by load(offset), which returns one.
  template <typename Each>
  NORMD_DEVICE static void LoadEach(const FullOperand& input, const Each& each) {
    WithBits(input, [&]<typename Bits>(Bits) { each(Loader<Bits>{input}); });
  }

  // Converts those, by unpack(raw, values).
  template <typename Each>
  NORMD_DEVICE static void UnpackEach(const FullOperand& input, const Each& each) {
    WithType<In>(input, [&]<typename T>(T) { each(Unpacker<T>()); });
  }

  // An int8 x stays in whole steps, and this is the size of one.
  NORMD_DEVICE static float Unit(const Operation& op) {
    return kTypes == Types::kInt8 || kMixed ? op.x_unit : 1;
  }

  // A mean that the launch is given, in those steps.
  NORMD_DEVICE static float InSteps(const Operation& op, const Pending& mean) {
    if (kMixed ? op.x.dtype != DType::kInt8 : kTypes != Types::kInt8) return mean.Get(op.mean);
    return static_cast<float>(mean.Get<double>(op.mean) / op.x_quant_scale);
  }

 private:
  // Calls body with a value of the tensor's type, which is `Fixed` unless the types are mixed.
  template <typename Fixed, typename Body>
  NORMD_DEVICE static void WithType(const FullOperand& tensor, const Body& body) {
    if constexpr (!kMixed) {
      body(Fixed());
    } else if (tensor.element_bytes == 4) {
      body(float());
    } else if (tensor.element_bytes == 1) {
      body(int8_t());
    } else if (tensor.dtype == DType::kFloat16) {
      body(__half());
    } else {
      body(__nv_bfloat16());
    }
  }

  template <typename Body>
  NORMD_DEVICE static void WithBits(const FullOperand& input, const Body& body) {
    if constexpr (!kMixed) {
      body(BitsOf<In>());
    } else if (input.element_bytes == 4) {
      body(uint32_t());
    } else if (input.element_bytes == 2) {
      body(uint16_t());
    } else {
      body(uint8_t());
    }
  }

  template <typename T>
  NORMD_DEVICE static SharedAddress Locate(const FullOperand& input, Slot slot) {
    if (!kMixed) return slot + input.shared_offset;
    return SharedBase() + input.shared_offset + slot * static_cast<uint32_t>(kElements * sizeof(T));
  }

  template <typename Bits>
  struct Fetcher {
    const Operation& op;
    const FullOperand& input;
    bool last_use;

    NORMD_DEVICE void operator()(int64_t offset, Slot slot) const {
      const SharedAddress to = Locate<Bits>(input, slot);
      const Bits* from = static_cast<const Bits*>(input.data) + offset;
      if (kPlain || offset <= op.last_whole_packet) {
        CopyAsync<sizeof(Bits) * kElements>(to, from, last_use);
      } else {
#pragma unroll 1
        for (int j = 0; j < kElements && offset + j < op.elements; ++j)
          static_cast<Bits*>(__cvta_shared_to_generic(to))[j] = from[j];
      }
    }
  };

  template <typename T>
  struct Reader {
    const FullOperand& input;

    NORMD_DEVICE void operator()(Slot slot, Values& values) const {
      Packet<T, kElements> packet;
      LoadShared(Locate<T>(input, slot), packet.word);
      packet.Unpack(values);
    }
  };

  template <typename Bits>
  struct Loader {
    const FullOperand& input;

    NORMD_DEVICE RawPacket operator()(int64_t offset) const {
      const Bits* from = static_cast<const Bits*>(input.data) + offset;
      if constexpr (!kPlain) {
        constexpr int kPerWord = 4 / sizeof(Bits);
        RawPacket raw{};
#pragma unroll
        for (int j = 0; j < kElements; ++j)
          raw.word[j / kPerWord] |= uint32_t{from[j]} << (j % kPerWord * 8 * sizeof(Bits));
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
  };

  template <typename T>
  NORMD_DEVICE static Packet<T, kElements> Typed(const RawPacket& raw) {
    Packet<T, kElements> packet;
#pragma unroll
    for (int i = 0; i < packet.kWords; ++i) packet.word[i] = raw.word[i];
    return packet;
  }

  template <typename T>
  struct Unpacker {
    NORMD_DEVICE void operator()(const RawPacket& raw, Values& values) const {
      Typed<T>(raw).Unpack(values);
    }
  };

  // Streaming stores leave L2 to the inputs that will be read again.
  template <typename T>
  struct Storer {
    const Operation& op;
    const FullOperand& output;

    NORMD_DEVICE void operator()(int64_t offset, uint32_t mask, const Values& values) const {
      Values scaled;
#pragma unroll
      for (int j = 0; j < kElements; ++j)
        scaled[j] = sizeof(T) == 1 ? values[j] * op.out_multiplier : values[j];
      const auto packet = Packet<T, kElements>::Pack(scaled);
      const auto& word = packet.word;
      BitsOf<T>* to = static_cast<BitsOf<T>*>(output.data) + offset;
      if (kPlain || (mask == kFullMask<kElements> && op.last_whole_packet >= 0)) {
        if constexpr (packet.kWords == 4) {
          __stcs(reinterpret_cast<uint4*>(to), make_uint4(word[0], word[1], word[2], word[3]));
        } else if constexpr (packet.kWords == 2) {
          __stcs(reinterpret_cast<uint2*>(to), make_uint2(word[0], word[1]));
        } else {
          __stcs(reinterpret_cast<uint32_t*>(to), word[0]);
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
