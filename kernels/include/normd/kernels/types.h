// The plain vocabulary of the kernel library. Device code includes this file,
// so it depends on nothing but the standard library.

#ifndef NORMD_KERNELS_TYPES_H_
#define NORMD_KERNELS_TYPES_H_

#include <array>
#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define NORMD_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define NORMD_HOST_DEVICE inline
#endif

namespace normd {

inline constexpr int kMaxRank = 8;

enum class DType : uint8_t { kFloat32, kFloat16, kBFloat16, kFloat64, kInt8 };

enum class Kind : uint8_t {
  kBatch,
  kBatchPerActivation,
  kGroup,
  kInstance,
  kLayer,
  kRms,
};

enum class Layout : uint8_t { kChannelsFirst, kChannelsLast };
enum class Mode : uint8_t { kTraining, kInference };
enum class Activation : uint8_t { kNone, kRelu, kLeakyRelu, kSilu };

enum class Pass : uint8_t {
  kForward,
  kBackward,
  // The two halves of synchronized batch norm that come before an exchange.
  kMoments,
  kGradientSums,
};

// Every tensor that a pass may read or write. Unscoped, to index arrays.
enum Operand : uint8_t {
  kX,
  kDy,
  kResidual,
  kScale,
  kBias,
  kRunningMean,
  kRunningVariance,
  kSavedMean,
  kSavedInvVariance,
  // All ranks' kShardOut, merged by normd/kernels/shards.h: float64 [C, 3].
  kGlobalMoments,
  kGlobalSums,

  kY,
  kDx,
  kDresidual,
  kDscale,
  kDbias,
  kSavedMeanOut,
  kSavedInvVarianceOut,
  kRunningMeanOut,
  kRunningVarianceOut,
  // One Partial per channel: float64 [C, 3].
  kShardOut,
};

inline constexpr int kNumInputs = kY;
inline constexpr int kNumOperands = kShardOut + 1;

// What a part of the data contributes to one statistic. Forward, `first` is
// the mean and `second` the sum of squares about it. Backward, they are the
// sums of dy and of dy times the normalized x.
struct Partial {
  double count;
  double first;
  double second;
};

NORMD_HOST_DEVICE constexpr int SizeOf(DType dtype) {
  switch (dtype) {
    case DType::kFloat64:
      return 8;
    case DType::kFloat32:
      return 4;
    case DType::kInt8:
      return 1;
    default:
      return 2;
  }
}

// Half to even, clamped to +-127, NaN to 0.
NORMD_HOST_DEVICE int8_t RoundToInt8(double value) {
  if (std::isnan(value)) return 0;
  return static_cast<int8_t>(std::rint(std::fmin(std::fmax(value, -127.0), 127.0)));
}

// Where each operand of a problem lies. An address must be a multiple of its
// element's size, and no output may overlap another operand.
class Buffers {
 public:
  Buffers& Set(Operand operand, const void* address) {
    // Inputs are never written; one array keeps the kernels' arguments simple.
    addresses_[operand] = const_cast<void*>(address);
    return *this;
  }
  void* operator[](Operand operand) const { return addresses_[operand]; }

 private:
  std::array<void*, kNumOperands> addresses_{};
};

// The names that the API uses, for messages.
const char* Name(DType dtype);
const char* Name(Kind kind);
const char* Name(Pass pass);
const char* Name(Operand operand);

}  // namespace normd

#endif  // NORMD_KERNELS_TYPES_H_
