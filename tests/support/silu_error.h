#ifndef TESTS_SUPPORT_SILU_ERROR_H_
#define TESTS_SUPPORT_SILU_ERROR_H_

namespace normd::test {

// The largest error of the GPU's quick SiLU as a share of |z|, over every `step`-th finite float.
float LargestSiluError(unsigned step);

}  // namespace normd::test

#endif  // TESTS_SUPPORT_SILU_ERROR_H_
