// Turns a table of variants into kernels.

#ifndef KERNELS_CUDA_KERNEL_LIST_H_
#define KERNELS_CUDA_KERNEL_LIST_H_

#include <utility>
#include <vector>

#include "kernels/cuda/operation.h"
#include "kernels/cuda/variants.h"

namespace normd::internal {

// A variant for one choice of types, as the template argument that kernels call V.
template <Types kItsTypes, uint64_t kAlwaysBits, uint64_t kMaybeBits>
struct VariantOf {
  static constexpr Types kTypes = kItsTypes;
  static constexpr int kElements = PacketElements(kTypes);
  static constexpr uint64_t kAlways = kAlwaysBits;
  static constexpr uint64_t kMaybe = kMaybeBits & ~kAlways;

  static constexpr Variant Row() { return {Features(kAlways), Features(kMaybe), {kTypes}}; }
  static constexpr bool Always(Features::Member one) { return (kAlways & one.bit) != 0; }
  static constexpr bool Can(Features::Member one) { return ((kAlways | kMaybe) & one.bit) != 0; }
  NORMD_HOST_DEVICE static bool HasAny(const Operation& op, uint64_t bits) {
    return (kAlways & bits) != 0 || (op.features.bits & kMaybe & bits) != 0;
  }
  NORMD_HOST_DEVICE static bool Has(const Operation& op, Features::Member one) {
    return HasAny(op, one.bit);
  }
};

struct Kernel {
  Variant variant;
  int shape;  // This tells apart a family's kernels of one variant, as by their walk.
  const void* entry;
};
using KernelList = std::vector<Kernel>;

// The form in which cudaLaunchKernel takes a kernel.
template <typename... Args>
const void* EntryPoint(void (*kernel)(Args...)) {
  return reinterpret_cast<const void*>(kernel);
}

#ifdef NORMD_FEW_KERNELS
inline constexpr TypesSet kBuiltTypes = {Types::kBFloat16};
#else
inline constexpr TypesSet kBuiltTypes = kWithInt8;
#endif

template <const auto& kTable, size_t kIndex, typename Build>
void AddKernels(const Build& build, KernelList& list) {
  constexpr Variant kRow = kTable[kIndex / std::size(kAllTypes)];
  constexpr Types kTypes = kAllTypes[kIndex % std::size(kAllTypes)];
  if constexpr ((kRow.types & kBuiltTypes).has(kTypes)) {
    using V = VariantOf<kTypes, kRow.always.bits, kRow.maybe.bits>;
    build(V(),
          [&](int shape, auto* kernel) { list.push_back({V::Row(), shape, EntryPoint(kernel)}); });
  }
}

// Calls build(V, add) for each row and each of its types. That calls add(shape, kernel).
template <const auto& kTable, typename Build>
const KernelList& ListKernels(const Build& build) {
  static const auto* const list = [&]<size_t... kIndices>(std::index_sequence<kIndices...>) {
    auto* kernels = new KernelList();
    (AddKernels<kTable, kIndices>(build, *kernels), ...);
    return kernels;
  }(std::make_index_sequence<std::size(kTable) * std::size(kAllTypes)>());
  return *list;
}

const KernelList& TileForwardKernels();
const KernelList& TileBackwardKernels();
const KernelList& TileFrozenKernels();
const KernelList& SlabKernels();
const KernelList& DirectKernels();
const KernelList& RowsForwardKernels();
const KernelList& RowsBackwardKernels();
const KernelList& ColumnsForwardKernels();
const KernelList& ColumnsBackwardKernels();

}  // namespace normd::internal

#endif  // KERNELS_CUDA_KERNEL_LIST_H_
