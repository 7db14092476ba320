#include "kernels/op/operands.h"

#include <bit>

namespace normd {
namespace {

using internal::InfoOf;
using internal::OperandSet;

template <uint32_t kBits>
constexpr auto kMembers = [] {
  std::array<Operand, std::popcount(kBits)> members{};
  size_t next = 0;
  for (const internal::OperandInfo& info : internal::kOperandTable) {
    if (OperandSet(kBits).has(info.operand)) members[next++] = info.operand;
  }
  return members;
}();

constexpr uint32_t kAllBits = (uint64_t{1} << kNumOperands) - 1;

}  // namespace

std::span<const Operand> AllOperands() { return kMembers<kAllBits>; }

std::span<const Operand> InputOperands() {
  return kMembers < kAllBits & ~internal::kOutputSet.bits() > ;
}

std::span<const Operand> OutputOperands() { return kMembers<internal::kOutputSet.bits()>; }

bool IsInput(Operand operand) { return InfoOf(operand).role != internal::Role::kOutput; }

bool IsRequired(Operand operand) { return InfoOf(operand).role == internal::Role::kRequiredInput; }

bool Uses(Pass pass, Operand operand) { return InfoOf(operand).passes.has(pass); }

OperandShape ShapeOf(Operand operand) { return InfoOf(operand).shape; }

bool IsElementwise(Operand operand) { return internal::kElementwiseSet.has(operand); }

const char* Name(Operand operand) { return InfoOf(operand).name; }

}  // namespace normd
