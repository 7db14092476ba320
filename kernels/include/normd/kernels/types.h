// The plain vocabulary of the kernel library. Device code includes this file,
// so it depends on nothing but the standard library.

#ifndef NORMD_KERNELS_TYPES_H_
#define NORMD_KERNELS_TYPES_H_

#include <array>
#include <cmath>
#include <cstdint>
#include <span>

#ifdef __CUDACC__
#define NORMD_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define NORMD_HOST_DEVICE inline
#endif

namespace normd {

inline constexpr int kMaxRank = 8;

enum class DType : uint8_t { kFloat32, kFloat16, kBFloat16, kFloat64, kInt8, kInt64 };
// The types of tensors that hold values. kInt64 is only for kLengths.
inline constexpr std::array kDTypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16,
                                       DType::kFloat64, DType::kInt8};

struct DTypeInfo {
  const char* name;
  int bytes;
  int fraction_bits;  // 0 for an integer.
};

// The one table of types. It is a function so that device code can read it.
NORMD_HOST_DEVICE constexpr DTypeInfo InfoOf(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return {"float32", 4, 23};
    case DType::kFloat16:
      return {"float16", 2, 10};
    case DType::kBFloat16:
      return {"bfloat16", 2, 7};
    case DType::kFloat64:
      return {"float64", 8, 52};
    case DType::kInt8:
      return {"int8", 1, 0};
    case DType::kInt64:
      return {"int64", 8, 0};
  }
  return {"", 1, 0};
}

NORMD_HOST_DEVICE constexpr int SizeOf(DType dtype) { return InfoOf(dtype).bytes; }

enum class Kind : uint8_t {
  kBatch,
  kBatchPerActivation,
  kGroup,
  kInstance,
  kLayer,
  kRms,
};
inline constexpr std::array kKinds = {Kind::kBatch, Kind::kBatchPerActivation,
                                      Kind::kGroup, Kind::kInstance,
                                      Kind::kLayer, Kind::kRms};

enum class Layout : uint8_t { kChannelsFirst, kChannelsLast };
enum class Mode : uint8_t { kTraining, kInference };
enum class Activation : uint8_t {
  kNone,
  kRelu,
  kLeakyRelu,
  kSilu,
  kGelu,
  kGeluTanh,
  kRelu6,
  kHardSwish
};
inline constexpr std::array kActivations = {
    Activation::kNone, Activation::kRelu,     Activation::kLeakyRelu, Activation::kSilu,
    Activation::kGelu, Activation::kGeluTanh, Activation::kRelu6,     Activation::kHardSwish};

enum class Pass : uint8_t {
  kForward,
  kBackward,
  // The two halves of a synchronized norm that come before an exchange.
  kMoments,
  kGradientSums,
};

// Every tensor that a pass may read or write. The enum is unscoped so that it can index
// arrays. Its numbers never change and say nothing else: ask IsInput and ShapeOf.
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
  // All ranks' kShardOut, merged by normd/kernels/shards.h.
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
  // One Partial for each statistic, in the row-major order of the saved pair: float64 [S, 3].
  kShardOut,

  // The statistics are those of x + kAddend. kSum gives that sum, and kDsum is its gradient.
  kAddend,
  kDsum,
  // How much of each sample's first spatial axis is real: dense int64 [N].
  kLengths,
  kSum,
  kDaddend,
  // The forward call's y, from which backward can take the slope of a ReLU and its like.
  kSavedY,
};

// The inputs that are numbered before the first output. InputOperands lists all inputs.
inline constexpr int kNumInputs = 11;
inline constexpr int kNumOperands = 27;

// What an operand has one value for.
enum class OperandShape : uint8_t {
  kLikeX,      // Each element of x.
  kParameter,  // Each channel, or whatever scale and bias broadcast over.
  kStatistic,  // Each statistic.
  kRunning,    // Each statistic or, in instance norm, each channel.
  kShard,      // Each statistic, as a Partial.
  kBroadcast,  // Each element of x, except along the axes where it has extent 1.
  kSample,     // Each sample.
};

std::span<const Operand> AllOperands();
std::span<const Operand> InputOperands();
std::span<const Operand> OutputOperands();
bool IsInput(Operand operand);
// Whether every pass that can take this input needs it.
bool IsRequired(Operand operand);
// Whether the pass can take this input, or give this output, for some kind.
bool Uses(Pass pass, Operand operand);
OperandShape ShapeOf(Operand operand);
// Whether the operand can have a value for each element of x.
bool IsElementwise(Operand operand);

// What a part of the data contributes to one statistic. Forward, `first` is
// the mean and `second` the sum of squares about it. Backward, they are the
// sums of dy and of dy times the normalized x.
struct Partial {
  double count;
  double first;
  double second;
};

// Half to even, clamped to +-127, NaN to 0.
NORMD_HOST_DEVICE int8_t RoundToInt8(double value) {
  if (std::isnan(value)) return 0;
  return static_cast<int8_t>(std::rint(std::fmin(std::fmax(value, -127.0), 127.0)));
}

// Where each operand of a problem lies. An address must be a multiple of its
// element's size. No output may overlap another operand, except as
// ProblemSpec::running_in_place allows.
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
const char* Name(Activation activation);
const char* Name(Pass pass);
const char* Name(Operand operand);

}  // namespace normd

#endif  // NORMD_KERNELS_TYPES_H_
