// The one description of each operand. A new operand takes the next number in types.h and a row
// here; validation, binding and planning then follow from its row.

#ifndef KERNELS_OP_OPERANDS_H_
#define KERNELS_OP_OPERANDS_H_

#include <array>
#include <bit>
#include <cstdint>
#include <initializer_list>
#include <utility>

#include "normd/kernels/types.h"

namespace normd::internal {

// A set of an enum's values.
template <typename Enum>
class EnumSet {
 public:
  constexpr EnumSet() = default;
  constexpr EnumSet(std::initializer_list<Enum> values) {
    for (const Enum value : values) bits_ |= 1U << static_cast<int>(value);
  }
  constexpr explicit EnumSet(uint32_t bits) : bits_(bits) {}

  constexpr uint32_t bits() const { return bits_; }
  constexpr bool empty() const { return bits_ == 0; }
  constexpr bool has(Enum value) const { return (bits_ >> static_cast<int>(value) & 1U) != 0; }
  constexpr bool has_any(EnumSet other) const { return (bits_ & other.bits_) != 0; }

  constexpr EnumSet operator|(EnumSet other) const { return EnumSet(bits_ | other.bits_); }
  constexpr EnumSet operator&(EnumSet other) const { return EnumSet(bits_ & other.bits_); }
  constexpr EnumSet operator-(EnumSet other) const { return EnumSet(bits_ & ~other.bits_); }
  constexpr EnumSet& operator|=(EnumSet other) { return *this = *this | other; }
  constexpr EnumSet& operator-=(EnumSet other) { return *this = *this - other; }
  constexpr void insert(Enum value) { *this |= EnumSet{value}; }
  constexpr bool operator==(const EnumSet&) const = default;

  // A set is its own iterator, which gives its members by their numbers.
  constexpr EnumSet begin() const { return *this; }
  constexpr EnumSet end() const { return {}; }
  constexpr Enum operator*() const { return static_cast<Enum>(std::countr_zero(bits_)); }
  constexpr void operator++() { bits_ &= bits_ - 1; }

 private:
  uint32_t bits_ = 0;
};

using OperandSet = EnumSet<Operand>;
static_assert(kNumOperands <= 32);

enum class Role : uint8_t { kRequiredInput, kOptionalInput, kOutput };

struct OperandInfo {
  Operand operand;
  const char* name;  // The field's name in the API.
  Role role;
  OperandShape shape;
  // The passes and kinds that can take or give the operand.
  EnumSet<Pass> passes;
  EnumSet<Kind> kinds;
};

constexpr std::array<OperandInfo, kNumOperands> DescribeOperands() {
  constexpr Role kRequired = Role::kRequiredInput;
  constexpr Role kOptional = Role::kOptionalInput;
  constexpr Role kOutput = Role::kOutput;
  using Shape = OperandShape;

  constexpr EnumSet<Pass> kForward = {Pass::kForward};
  constexpr EnumSet<Pass> kBackward = {Pass::kBackward};
  constexpr EnumSet<Pass> kGradients = {Pass::kBackward, Pass::kGradientSums};
  constexpr EnumSet<Pass> kShards = {Pass::kMoments, Pass::kGradientSums};
  constexpr EnumSet<Pass> kNormalizing = kForward | kGradients;

  constexpr EnumSet<Kind> kSpatial = {Kind::kBatch, Kind::kGroup, Kind::kInstance};
  constexpr EnumSet<Kind> kTracking = {Kind::kBatch, Kind::kBatchPerActivation, Kind::kInstance};
  constexpr EnumSet<Kind> kCentered = kTracking | EnumSet<Kind>{Kind::kGroup, Kind::kLayer};
  constexpr EnumSet<Kind> kAll = kCentered | EnumSet<Kind>{Kind::kRms};

  // clang-format off
  return {{
    {kX,                   "x",                  kRequired, Shape::kLikeX,     kNormalizing | kShards, kAll},
    {kDy,                  "dy",                 kRequired, Shape::kLikeX,     kGradients,             kAll},
    {kResidual,            "residual",           kOptional, Shape::kLikeX,     kNormalizing,           kAll},
    {kScale,               "scale",              kOptional, Shape::kParameter, kNormalizing,           kAll},
    {kBias,                "bias",               kOptional, Shape::kParameter, kNormalizing,           kAll},
    {kRunningMean,         "running_mean",       kOptional, Shape::kRunning,   kForward | kBackward,   kTracking},
    {kRunningVariance,     "running_variance",   kOptional, Shape::kRunning,   kForward | kBackward,   kTracking},
    {kSavedMean,           "saved_mean",         kOptional, Shape::kStatistic, kGradients,             kCentered},
    {kSavedInvVariance,    "saved_inv_variance", kOptional, Shape::kStatistic, kGradients,             kAll},
    {kGlobalMoments,       "moments",            kOptional, Shape::kShard,     kNormalizing,           kSpatial},
    {kGlobalSums,          "gradient_sums",      kOptional, Shape::kShard,     kBackward,              kSpatial},
    {kY,                   "y",                  kOutput,   Shape::kLikeX,     kForward,               kAll},
    {kDx,                  "dx",                 kOutput,   Shape::kLikeX,     kBackward,              kAll},
    {kDresidual,           "dresidual",          kOutput,   Shape::kLikeX,     kBackward,              kAll},
    {kDscale,              "dscale",             kOutput,   Shape::kParameter, kBackward,              kAll},
    {kDbias,               "dbias",              kOutput,   Shape::kParameter, kBackward,              kAll},
    {kSavedMeanOut,        "saved_mean",         kOutput,   Shape::kStatistic, kForward,               kCentered},
    {kSavedInvVarianceOut, "saved_inv_variance", kOutput,   Shape::kStatistic, kForward,               kAll},
    {kRunningMeanOut,      "running_mean",       kOutput,   Shape::kRunning,   kForward,               kTracking},
    {kRunningVarianceOut,  "running_variance",   kOutput,   Shape::kRunning,   kForward,               kTracking},
    {kShardOut,            "shard",              kOutput,   Shape::kShard,     kShards,                kSpatial},
    {kAddend,              "addend",             kOptional, Shape::kBroadcast, kNormalizing | kShards, kAll},
    {kDsum,                "dsum",               kOptional, Shape::kLikeX,     kBackward,              kAll},
    {kLengths,             "lengths",            kOptional, Shape::kSample,    kNormalizing | kShards, kSpatial},
    {kSum,                 "sum",                kOutput,   Shape::kLikeX,     kForward,               kAll},
    {kDaddend,             "daddend",            kOutput,   Shape::kBroadcast, kBackward,              kAll},
    {kSavedY,              "saved_y",            kOptional, Shape::kLikeX,     kGradients,             kAll},
  }};
  // clang-format on
}

inline constexpr std::array<OperandInfo, kNumOperands> kOperandTable = DescribeOperands();

// Each input that has a gradient, and that gradient.
inline constexpr std::pair<Operand, Operand> kGradientPairs[] = {
    {kX, kDx}, {kResidual, kDresidual}, {kScale, kDscale}, {kBias, kDbias}, {kAddend, kDaddend}};

// The table by number, so that the order of its rows does not matter.
inline constexpr auto kOperandsByNumber = [] {
  std::array<OperandInfo, kNumOperands> by_number{};
  for (const OperandInfo& info : kOperandTable) by_number[info.operand] = info;
  return by_number;
}();

constexpr const OperandInfo& InfoOf(Operand operand) { return kOperandsByNumber[operand]; }

template <typename Predicate>
constexpr OperandSet OperandsWhere(Predicate holds) {
  OperandSet set;
  for (const OperandInfo& info : kOperandTable) {
    if (holds(info)) set.insert(info.operand);
  }
  return set;
}

constexpr OperandSet OperandsOf(OperandShape shape) {
  return OperandsWhere([=](const OperandInfo& info) { return info.shape == shape; });
}

// The addend and its gradient.
inline constexpr OperandSet kBroadcastSet = OperandsOf(OperandShape::kBroadcast);
// The operands that can have a value for each element of x.
inline constexpr OperandSet kElementwiseSet = OperandsOf(OperandShape::kLikeX) | kBroadcastSet;

inline constexpr OperandSet kOutputSet =
    OperandsWhere([](const OperandInfo& info) { return info.role == Role::kOutput; });

// The first release had the operands up to kShardOut. A server that predates one of the later
// inputs would ignore it and answer with other numbers, so a response must confirm each that it
// used.
inline constexpr OperandSet kConfirmedSet =
    OperandsWhere([](const OperandInfo& info) { return info.operand > kShardOut; }) - kOutputSet;

static_assert(OperandsWhere([](const OperandInfo& info) { return info.name != nullptr; }).bits() ==
                  (uint64_t{1} << kNumOperands) - 1,
              "every operand needs a row");

}  // namespace normd::internal

#endif  // KERNELS_OP_OPERANDS_H_
