// Describes and validates one normalization call. docs/semantics.md defines
// what each field means.

#ifndef NORMD_KERNELS_PROBLEM_H_
#define NORMD_KERNELS_PROBLEM_H_

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "normd/kernels/form.h"
#include "normd/kernels/tensor_spec.h"
#include "normd/kernels/types.h"

namespace normd {

struct Descriptor {
  Kind kind = Kind::kBatch;
  Layout layout = Layout::kChannelsFirst;
  int64_t groups = 0;  // kGroup only.
  Dims axes;           // kLayer and kRms only; empty means the last.
  double epsilon = 1e-5;
  // With no mode, the call is in training mode. A call with running statistics must set one.
  std::optional<Mode> mode;
  double momentum = 0.1;
  bool biased_running_variance = false;
  Activation activation = Activation::kNone;
  std::optional<double> activation_alpha;  // kLeakyRelu only; default 0.01.
  std::optional<DType> output_dtype;       // Default: that of x.
  std::optional<double> output_quant_scale;
  double scale_offset = 0;  // It is added to the scale, which the call must have.
};

struct ProblemSpec {
  Pass pass = Pass::kForward;
  Descriptor norm;
  // The index is an Operand, and the places of outputs stay empty.
  std::array<std::optional<TensorSpec>, kNumOperands> inputs;
  // An empty list asks for the pass's usual outputs.
  std::vector<Operand> outputs;
  // These are the strides of the outputs that have the shape of x. With none, those outputs are
  // dense, in the stride order of x.
  Dims output_strides;
  // The new running statistics get the types and strides of the old ones, and may then be given the
  // same addresses.
  bool running_in_place = false;
};

// What the ranks of a synchronized norm must have in common. Batch norm has only channels.
struct ShardExtents {
  int64_t samples = 0;
  int64_t channels = 0;
  int64_t groups = 0;

  // x must have the axes N and C.
  static ShardExtents Of(const Descriptor& norm, const Dims& x) {
    return {norm.kind == Kind::kBatch ? 0 : x[0],
            norm.layout == Layout::kChannelsLast ? x.back() : x[1], norm.groups};
  }
};

// A problem is a call that is known to be valid. It never changes, so threads may share it.
class Problem {
 public:
  // Fails with kInvalidArgument, naming the field at fault.
  static absl::StatusOr<Problem> Create(const ProblemSpec& spec);

  Pass pass() const { return form_.settings.pass; }
  Kind kind() const { return kind_; }
  // Whether the call reads or writes this operand.
  bool has(Operand operand) const { return ((present_ >> operand) & 1U) != 0; }
  // The call must have this operand. For an output, the spec says what to allocate.
  const TensorSpec& spec(Operand operand) const { return specs_[operand]; }
  int64_t elements() const { return form_.elements(); }
  const ShardExtents& shard_extents() const { return shard_extents_; }
  // Gives the memory of all operands together.
  int64_t bytes() const;

  // Tensors that no tuned path can read in place are repacked into the workspace. This gives the
  // same problem with a limit on those copies, past which it takes the slow general path.
  Problem WithRepackLimit(int64_t bytes) const;
  // Gives the same problem with another momentum, which must be from 0 to 1.
  Problem WithMomentum(double momentum) const;

  // Checks that every operand with any bytes has an aligned address.
  absl::Status CheckBuffers(const Buffers& buffers) const;

  // Checks the values of kLengths, for a caller that has them on the host. The kernels do not
  // refuse a bad length: they take its sample to be whole and full of NaN.
  absl::Status CheckLengths(std::span<const int64_t> lengths) const;

  // Checks the lengths, and that merged shards count at least the elements of x. It reads those
  // operands on the host, and passes over any that has no address.
  absl::Status CheckValues(const Buffers& buffers) const;

  const internal::Form& form() const { return form_; }

 private:
  Problem() = default;

  Kind kind_ = Kind::kBatch;
  uint32_t present_ = 0;
  ShardExtents shard_extents_;
  std::array<TensorSpec, kNumOperands> specs_;
  internal::Form form_{};
};

}  // namespace normd

#endif  // NORMD_KERNELS_PROBLEM_H_
