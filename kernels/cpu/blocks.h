// The CPU's load step and store step. A span goes through all its steps one short block at a time,
// so that memory is busy with later blocks while this one is worked on.

#ifndef KERNELS_CPU_BLOCKS_H_
#define KERNELS_CPU_BLOCKS_H_

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <optional>

#include "kernels/cpu/instruction_sets.h"
#include "kernels/cpu/spans.h"

namespace normd::internal::spans {

// Shorter blocks spend more on choosing types, and longer ones ask memory for too much at once.
inline constexpr int kBlock = 64;

// Adding this rounds a small float to a whole number, left in the low bits.
inline constexpr float kRounder = 0x1.8p23F;

struct alignas(64) Buffer {
  float values[kBlock];
};

// A plain block has no activation and no residual, and all its tensors have the type `kPlainType`.
// With nothing left to choose, its values stay in registers from the load to the store.
template <typename InstructionSet, DType... kPlainType>
struct Block {
  static constexpr bool kPlain = sizeof...(kPlainType) != 0;

  int start;
  int n;

  // Returns the elements as floats: in place if they already are, else in `buffer`.
  const float* Load(const Input& input, Buffer& buffer) const {
    float* const to = buffer.values;
    const DType dtype = TypeOf(input.dtype);
    if (dtype == DType::kFloat32) return Reach<const float>(input);
    if (dtype == DType::kFloat16) {
      InstructionSet::WidenHalves(Reach<const uint16_t>(input), n, to);
    } else if (dtype == DType::kBFloat16) {
      const auto* from = Reach<const uint16_t>(input);
      ForEach([=](int i) { to[i] = BFloat16ToFloat(from[i]); });
    } else {
      const auto* from = Reach<const int8_t>(input);
      ForEach([=](int i) { to[i] = from[i]; });
    }
    return to;
  }

  void Store(const float* from, const Output& output) const {
    if (output.data == nullptr) return;
    const DType dtype = TypeOf(output.dtype);
    if (dtype == DType::kFloat32) {
      auto* to = Reach<float>(output);
      ForEach([=](int i) { to[i] = from[i]; });
    } else if (dtype == DType::kFloat16) {
      InstructionSet::NarrowHalves(from, n, Reach<uint16_t>(output));
    } else if (dtype == DType::kBFloat16) {
      auto* to = Reach<uint16_t>(output);
      ForEach([=](int i) { to[i] = FloatToBFloat16(from[i]); });
    } else {
      auto* to = Reach<int8_t>(output);
      ForEach([=, multiplier = output.multiplier](int i) {
        float value = from[i] * multiplier;
        value = std::isnan(value) ? 0 : value;
        value = value > -127 ? value : -127;
        value = value < 127 ? value : 127;
        to[i] = static_cast<int8_t>(std::bit_cast<uint32_t>(value + kRounder));
      });
    }
  }

  // No call of `body` may depend on another.
  template <typename Body>
  void ForEach(const Body& body) const {
    const int count = n;
#pragma omp simd
    for (int i = 0; i < count; ++i) body(i);
  }

 private:
  static DType TypeOf(DType given) { return std::array{kPlainType..., given}.front(); }

  // Returns where the block lies, and prefetches the one that lies `ahead` of it.
  template <typename Element, typename Tensor>
  Element* Reach(const Tensor& tensor) const {
    constexpr int kPerCacheLine = 64 / sizeof(Element);
    Element* const first = static_cast<Element*>(tensor.data) + start;
    for (int i = 0; i < kBlock; i += kPerCacheLine) {
      if (i < n) __builtin_prefetch(first + tensor.ahead + i);
    }
    return first;
  }
};

// Calls body(block) for each block of a span, built for this processor. The loops of a whole block
// have a constant length. `plain_type` is the type of a plain span.
template <typename Body>
void ForEachBlock(auto set, int n, std::optional<DType> plain_type, const Body& body) {
  using Set = decltype(set);
  int start = 0;
  const auto whole_blocks = [&]<typename Whole>(Whole) {
    for (; start + kBlock <= n; start += kBlock) body(Whole{start, kBlock});
  };
  if (plain_type == DType::kFloat32) {
    whole_blocks(Block<Set, DType::kFloat32>());
  } else if (plain_type == DType::kFloat16) {
    whole_blocks(Block<Set, DType::kFloat16>());
  } else if (plain_type == DType::kBFloat16) {
    whole_blocks(Block<Set, DType::kBFloat16>());
  } else {
    whole_blocks(Block<Set>());
  }
  if (start < n) body(Block<Set>{start, (n - start) % kBlock});
}

}  // namespace normd::internal::spans

#endif  // KERNELS_CPU_BLOCKS_H_
