// What a launch asks of its kernel, as one set: its optional operands, its activation, and the
// features below.

#ifndef KERNELS_CUDA_FEATURES_H_
#define KERNELS_CUDA_FEATURES_H_

#include <cstdint>
#include <initializer_list>

#include "normd/kernels/types.h"

namespace normd::internal {

// The numbers go on from those of the operands and the activations.
enum Feature : uint8_t {
  kCentered = 44,
  kScaleOffset,
  kFloatParameters,  // Scale and bias are float32.
  kOwnParameters,    // They have the 16-bit type of x.
  kFloatX,           // Under mixed types, y and dy have 16 bits, and all else is float32.
  kFloatY,           // This is the other way round.
  kSmallAddend,      // The addend has a value for each channel. This replaces kAddend and kDaddend.
  kFrozen,
  kSlopeFromY,  // As in Settings.
  // Under ReLU the gradient is exact in the type of dy. The way down then writes it to dresidual,
  // and the way back reads that in place of dy and the residual.
  kStoresGradient,
  kOmitsOutput,    // The launch applies its statistics, but writes no y or dx.
  kPartOfCall,     // Other launches find the statistics or the sums, or apply them.
  kEdges,          // Packets may straddle an edge, or lie at a misaligned address.
  kBadLength,      // A block adds this itself, if it meets one.
  kStrided,        // Rows have gaps between them, or differ in their parameters.
  kOddStatistics,  // The statistics are not packed float32.
  kAcross,         // Neighbouring elements belong to neighbouring statistics.
};

struct Features {
  struct Member {
    // NOLINTBEGIN(google-explicit-constructor)
    constexpr Member(Operand operand) : bit(uint64_t{1} << operand) {}
    constexpr Member(Activation activation)
        : bit(uint64_t{1} << 32 << static_cast<int>(activation)) {}
    constexpr Member(Feature feature) : bit(uint64_t{1} << feature) {}
    // NOLINTEND(google-explicit-constructor)

    uint64_t bit;
  };

  constexpr Features() = default;
  constexpr Features(std::initializer_list<Member> members) {
    for (const Member member : members) bits |= member.bit;
  }
  constexpr explicit Features(uint64_t all_bits) : bits(all_bits) {}

  constexpr bool has(Member member) const { return (bits & member.bit) != 0; }
  constexpr void Set(Member member, bool present = true) {
    bits = present ? bits | member.bit : bits & ~member.bit;
  }
  constexpr Features operator|(Features other) const { return Features(bits | other.bits); }
  constexpr Features operator-(Features other) const { return Features(bits & ~other.bits); }

  uint64_t bits = 0;
};

static_assert(kActivations.size() <= kCentered - 32 && kAcross < 64);

// The bit of Activation::kNone is never set.
inline constexpr Features kAnyActivation(uint64_t{0xffe} << 32);
inline constexpr Features kAnything = Features(~uint64_t{0}) - Features{Activation::kNone};

}  // namespace normd::internal

#endif  // KERNELS_CUDA_FEATURES_H_
