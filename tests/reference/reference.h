// What the kernels should compute, in plain float64 loops, and how far from it
// they may be. This shares no code with them: it takes only their vocabulary.

#ifndef TESTS_REFERENCE_REFERENCE_H_
#define TESTS_REFERENCE_REFERENCE_H_

#include <map>
#include <set>
#include <vector>

#include "normd/kernels/problem.h"

namespace normd::reference {

// Real values in row-major order.
struct Array {
  Dims shape;
  std::vector<double> values;
};

struct Expectation {
  Array array;
  // The error bound of each element, less the ulp of the output's type.
  std::vector<double> allowance;
};

using Inputs = std::map<Operand, Array>;

struct Result {
  std::map<Operand, Expectation> outputs;
  // The outputs that the call must give, and no others.
  std::set<Operand> promised;
  // Elements whose activation input is within its bound of 0.
  std::vector<int64_t> near_kink;
};

// Gives every output that the pass, forward or backward, could. `precise` asks
// for float64's bound. Parameter gradients take `spec`'s shapes for scale and
// bias, and are left out where those were not sent.
Result Compute(const ProblemSpec& spec, const Inputs& inputs, bool precise);

// The spacing of `dtype` at `value`.
double Ulp(DType dtype, double value);

}  // namespace normd::reference

#endif  // TESTS_REFERENCE_REFERENCE_H_
