// The variants in which each kernel is built. The planner and the launcher both read these tables,
// and a launch takes the first row that can run it. All rows of a table give the same bits.

#ifndef KERNELS_CUDA_VARIANTS_H_
#define KERNELS_CUDA_VARIANTS_H_

#include <span>

#include "kernels/cuda/features.h"
#include "kernels/cuda/limits.h"
#include "kernels/op/operands.h"

namespace normd::internal {

using TypesSet = EnumSet<Types>;
inline constexpr TypesSet k16Bits = {Types::kFloat16, Types::kBFloat16};
inline constexpr TypesSet kOneType = k16Bits | TypesSet{Types::kFloat32};
inline constexpr TypesSet kMixedTypes = {Types::kMixed};
inline constexpr TypesSet kOneOrMixed = kOneType | kMixedTypes;
inline constexpr TypesSet kWithInt8 = kOneOrMixed | TypesSet{Types::kInt8, Types::kFloat16ToInt8};

// A kernel takes `always` for granted, and tests for `maybe` as it runs. Any other feature leaves
// no instruction in it.
struct Variant {
  Features always;
  Features maybe;
  TypesSet types = kOneOrMixed;

  constexpr bool Runs(Types call_types, Features call) const {
    return types.has(call_types) && (call - (maybe - always)).bits == always.bits;
  }
};

// Gives null if no row can run the call.
inline const Variant* FindVariant(std::span<const Variant> table, Types types, Features call) {
  for (const Variant& variant : table) {
    if (variant.Runs(types, call)) return &variant;
  }
  return nullptr;
}

inline constexpr Features kAnyScale = {kScale, kScaleOffset, kFloatParameters, kOwnParameters};
inline constexpr Features kAnyNorm = kAnyScale | Features{kCentered, kBias, kDbias};
inline constexpr Features kAutocast = {kFloatX, kFloatY};
inline constexpr Features kNoEdges = kAnything - Features{kEdges};

// Only a tile kernel that runs anything takes these.
inline constexpr Features kExtended = {kLengths, kBadLength, kAddend, kDsum, kSum, kDaddend};
inline constexpr Features kInAnyTile = kNoEdges - kExtended;

inline constexpr Variant kTileForwardVariants[] = {
    {{}, kInAnyTile, kWithInt8},
    {{kEdges}, kInAnyTile, kWithInt8},
    {{kEdges}, kAnything},
};

// With kGlobalSums, dx waits for none of the launch's own sums, so one pass does it all.
inline constexpr Variant kTileBackwardVariants[] = {
    {{kGlobalSums}, kInAnyTile},
    {{kGlobalSums, kEdges}, kAnything},
    {{}, kInAnyTile - Features{kSmallAddend}},
    {{kSmallAddend}, kInAnyTile},
    {{kEdges}, kInAnyTile},
    {{kEdges}, kAnything},
};

inline constexpr Variant kTileFrozenVariants[] = {
    {{kFrozen}, kInAnyTile - Features{kSmallAddend}},
    {{kFrozen, kEdges}, kInAnyTile - Features{kSmallAddend}},
    {{kFrozen, kEdges}, kAnything},
};

inline std::span<const Variant> TileVariants(bool backward, bool frozen) {
  if (frozen) return kTileFrozenVariants;
  if (backward) return kTileBackwardVariants;
  return kTileForwardVariants;
}

// A tile kernel's step is so short that each test shows in its time, while most of its code lies
// around the loop. So it narrows its variant by these rows, and has a loop for each that suits it.
inline constexpr Features kInAnyLoop =
    kAnyNorm | Features{kSmallAddend, kPartOfCall, kOddStatistics, kGlobalSums};
inline constexpr Features kPiecewise = {Activation::kLeakyRelu, Activation::kRelu6,
                                        Activation::kHardSwish};
inline constexpr Variant kTileLoopVariants[] = {
    {{}, kInAnyLoop, kWithInt8 - kMixedTypes},
    {{Activation::kRelu}, kInAnyLoop, kWithInt8 - kMixedTypes},
    {{Activation::kSilu}, kInAnyLoop, kOneType},
    {{}, kInAnyLoop | kPiecewise, kOneType},
    {{kFloatY}, kInAnyLoop, kMixedTypes},
    {{kFloatY, Activation::kSilu}, kInAnyLoop, kMixedTypes},
    {{kEdges}, kInAnyLoop | kAnyActivation | kAutocast | Features{kLengths}, kWithInt8},
};

inline constexpr Variant kSlabVariants[] = {
    {{}, kInAnyLoop | kAnyActivation, kOneType},
    {{kEdges}, kInAnyLoop | kAnyActivation, kOneType},
};

inline constexpr Features kInDirect =
    kAnyNorm | kAnyActivation | kAutocast | Features{kStrided, kOddStatistics};
inline constexpr Variant kDirectVariants[] = {
    {{kScale, kFloatParameters}, {}, kOneType},
    {{kScale, kOwnParameters}, {}, k16Bits},
    {{kScale}, kAnyScale | Features{kStrided, Activation::kSilu}, k16Bits},
    {{kCentered, kScale, kBias, kFloatParameters}, {}, kOneType},
    {{kFloatX, kScale, kFloatParameters}, {kCentered, kBias}, kMixedTypes},
    {{kCentered, kScale, kBias, kOwnParameters}, {}, k16Bits},
    {{kCentered, kScale, kBias}, kAnyScale | Features{kStrided}, k16Bits},
    {{kAddend, kSum, kScale}, kAnyScale, k16Bits},
    {{kAddend}, kInDirect | Features{kSum}},
    {{}, kInDirect},
    {{kAcross, kStrided}, kAnyNorm, kOneType},
    {{kEdges}, kInDirect | Features{kAddend, kSum, kAcross}},
};

// A thread of the direct kernel holds up to this many packets. With more, the compiler would spill.
constexpr int DirectMostPackets(const Variant& variant, Types types) {
  const bool roomy =
      PacketElements(types) == 4 || variant.maybe.bits == 0 || variant.always.has(kEdges);
  return roomy && !variant.always.has(kAddend) ? 8 : 4;
}

constexpr int DirectResidentThreads(const Variant& variant, int packets) {
  if (variant.always.has(kEdges)) return kMaxThreads;
  const bool centered = (variant.always | variant.maybe).has(kCentered);
  const bool crowded = variant.always.has(kAddend) || (centered && variant.maybe.bits != 0);
  return DirectKernelPackets(packets) == 4 && !crowded ? 1280 : 1024;
}

inline constexpr Variant kRowsForwardVariants[] = {
    {{}, kAnyNorm | Features{kStrided}, kOneType},
    {{}, kNoEdges},
    {{kEdges}, kAnything},
};

inline constexpr Variant kRowsBackwardVariants[] = {
    {{}, kAnyScale | Features{kDsum}, kOneType},
    {{}, kAnyNorm | Features{kStrided, kDsum}, kOneType},
    {{kFloatX}, kAnyNorm | Features{kDsum}, kMixedTypes},
    {{Activation::kSilu}, kAnyNorm | Features{kStrided}, k16Bits},
    {{}, kNoEdges},
    {{kEdges}, kAnything},
};

inline constexpr Variant kColumnsVariants[] = {
    {{}, kAnyNorm | Features{Activation::kSilu}, kOneType},
    {{}, kNoEdges},
    {{kEdges}, kAnything},
};

}  // namespace normd::internal

#endif  // KERNELS_CUDA_VARIANTS_H_
