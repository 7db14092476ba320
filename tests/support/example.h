// A problem together with its data, and the check of its outputs.

#ifndef TESTS_SUPPORT_EXAMPLE_H_
#define TESTS_SUPPORT_EXAMPLE_H_

#include <cstdint>
#include <functional>
#include <map>
#include <random>
#include <string>

#include "absl/status/status.h"
#include "normd/kernels/problem.h"
#include "tests/reference/reference.h"

namespace normd::test {

// A value for each row-major index.
using Filler = std::function<double(int64_t)>;

// Roughly normal, and quick enough for large tensors.
Filler Noise(uint64_t seed, double mean = 0, double deviation = 1);
Filler Uniform(uint64_t seed, double low, double high);

struct HostTensor {
  TensorSpec spec;
  std::string bytes;

  // Gaps between strided elements hold NaN, which no result may depend on.
  static HostTensor Make(const TensorSpec& spec, const Filler& fill);
  double Get(int64_t index) const;
  void Set(int64_t index, double value);
  reference::Array Values() const;
};

using Tensors = std::map<Operand, HostTensor>;

struct Example {
  ProblemSpec spec;
  Tensors inputs;

  Example& Set(Operand operand, const TensorSpec& tensor, const Filler& fill);
  Example& Set(Operand operand, const HostTensor& tensor);
  Example& Remove(Operand operand);
  // Adds a random scale and bias of the given shape.
  Example& Affine(const Dims& shape, DType dtype = DType::kFloat32);
  // Adds lengths, and makes NaN of the padding in x and in every input of its shape so far.
  Example& Pad(const std::vector<int64_t>& lengths);
  // Makes it a backward problem with a random dy, which is 0 wherever either
  // branch of the activation would be right.
  Example& Backward(uint64_t seed);
  Example& Backward(const TensorSpec& dy, const Filler& fill);
  // Sends the statistics that forward would have saved.
  Example& Saved();

  reference::Result Expected() const;
  std::string Describe() const;
};

// x alone; `shape` is N, C, spatial whatever the layout.
Example MakeExample(Kind kind, Layout layout, DType dtype, Dims shape, const Filler& fill,
                    int64_t groups = 0);

// Whether every output meets the error bound. NaN must be matched by NaN.
absl::Status Check(const reference::Result& expected, const Tensors& outputs);

// Whether two sets of outputs hold the same elements, bit for bit.
absl::Status CheckSameBits(const Tensors& a, const Tensors& b);

}  // namespace normd::test

#endif  // TESTS_SUPPORT_EXAMPLE_H_
